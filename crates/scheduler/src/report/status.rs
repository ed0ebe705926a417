//! What runs when, and why, in brief.

use serde::{Deserialize, Serialize};
use types::{CpuSet, Cpus, GroupId, Speed};

use super::gain::Gain;
use super::protection::Protected;
use super::view::View;
use crate::groups::contention::Demand;
use crate::groups::group::Group;
use crate::groups::solo::Steadiness;
use crate::input::settings::Meter;
use crate::input::tuning::ALIKE;
use crate::input::turn::Turn;
use crate::protect::spread::misplaced;
use crate::scheduler::Scheduler;
use crate::search::layout;
use crate::search::planner::Planner;
use crate::timetable::table::{Purpose, Way};

const CALMING: &str = "CPUs are short, so waiting threads give theirs up, and no group is paused";

/// What the scheduler is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// No groups.
    Idle,
    /// The operator said `off`.
    Off,
    /// Watching for contention, and pausing nothing.
    Observing,
    /// Running groups alone.
    Evaluating,
    /// Trying partitions.
    Trying,
    /// Keeping to the best partition, which may be plain Linux.
    Enforcing,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupStatus {
    /// Its identity.
    pub id: GroupId,
    /// Its name.
    pub name: String,
    /// Its owner's uid.
    pub user: u32,
    /// Its weight.
    pub weight: f64,
    /// Whether we are pausing it now.
    pub paused: bool,
    /// Whether we are having its waiting threads give up their CPU.
    #[serde(default)]
    pub calm: bool,
    /// The CPUs that are its own meanwhile, if it has any.
    #[serde(default)]
    pub calm_cpus: Option<CpuSet>,
    /// Why it is never paused at present, if it is not.
    pub exempt: Option<String>,
    /// Whether that is because pausing it has failed.
    #[serde(default)]
    pub unpausable: bool,
    /// The meter that measures it, once it has been evaluated.
    pub meter: Option<String>,
    /// Where it may run.
    pub allowed_cpus: CpuSet,
    /// CPU time that it gets or waits for.
    pub demand_cpus: Option<Cpus>,
    /// CPU time that it uses alone.
    pub solo_cpus: Option<Cpus>,
    /// Its measured speed under the enforced partition.
    pub speed: Option<Speed>,
    /// All its finished pauses.
    pub paused_s: f64,
    /// The longest of them.
    pub longest_pause_s: f64,
    /// Its turn on the wall clock, while that is in force.
    #[serde(default)]
    pub turn: Option<Turn>,
    /// What the policies hold it to.
    #[serde(flatten)]
    pub protected: Protected,
}

/// The scheduler's state. `G` lets the daemon add what only it knows about a group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status<G = GroupStatus> {
    /// What it is doing.
    pub phase: Phase,
    /// Why the schedule is what it is.
    pub reason: String,
    /// The meter for groups that have none of their own.
    pub meter: String,
    /// Oldest first.
    pub groups: Vec<G>,
    /// The enforced partition. A group that is never paused is in every slot. A slot is empty if
    /// it holds only other users' groups.
    pub schedule: Vec<Vec<String>>,
    /// Each slot's part of the time.
    pub shares: Vec<f64>,
    /// Over plain Linux, since the present groups came. `None` unless there have been turns, and enough measurement.
    pub gain: Option<Gain>,
    /// Over running the same groups one after another. `None` for a single group.
    #[serde(default)]
    pub gain_over_serial: Option<Gain>,
    /// The groups that compete for CPUs and could take turns.
    pub contending: Vec<String>,
    /// The CPUs that we may use.
    pub machine_cpus: Cpus,
    /// CPU time of unregistered processes, and steal time.
    pub unregistered_cpus: Option<Cpus>,
    /// Time spent on evaluation and trials.
    pub exploring_s: f64,
    /// Cycles of a partition run as a trial.
    pub trial_rounds: u64,
    /// What else the user should know.
    pub notes: Vec<String>,
}

impl<G> Status<G> {
    /// The same status with other records of its groups.
    pub fn map_groups<H>(self, convert: impl FnOnce(Vec<G>) -> Vec<H>) -> Status<H> {
        Status {
            groups: convert(self.groups),
            phase: self.phase,
            reason: self.reason,
            meter: self.meter,
            schedule: self.schedule,
            shares: self.shares,
            gain: self.gain,
            gain_over_serial: self.gain_over_serial,
            contending: self.contending,
            machine_cpus: self.machine_cpus,
            unregistered_cpus: self.unregistered_cpus,
            exploring_s: self.exploring_s,
            trial_rounds: self.trial_rounds,
            notes: self.notes,
        }
    }
}

fn word(meter: Meter) -> String {
    format!("{meter:?}").to_lowercase()
}

impl Scheduler {
    /// What it is doing.
    pub fn phase(&self) -> Phase {
        let studying = self.planner.search.open && self.known.snapshot.settings.schedule.is_empty();
        match self.dispatcher.window.purpose {
            _ if !self.enabled => Phase::Off,
            _ if self.known.snapshot.groups.is_empty() => Phase::Idle,
            _ if self.planner.search.contenders.is_empty()
                && (self.known.snapshot.isolates() || self.shuffles() || self.takes_turns()) =>
            {
                Phase::Enforcing
            }
            _ if self.planner.search.contenders.is_empty()
                && !self.planner.giving_way.is_empty() =>
            {
                Phase::Enforcing
            }
            _ if self.planner.search.contenders.is_empty() => Phase::Observing,
            Purpose::Evaluate => Phase::Evaluating,
            _ if studying || self.planner.survey.is_on() => Phase::Trying,
            _ => Phase::Enforcing,
        }
    }
}

impl View<'_> {
    /// What runs when.
    pub fn status(&self) -> Status {
        let (known, search) = (&self.scheduler.known, &self.scheduler.planner.search);
        let mut slots = search.incumbent.clone();
        slots.resize(slots.len().max(known.snapshot.groups.len().min(1)), Vec::new());
        let giving_way = &self.scheduler.planner.giving_way;
        for slot in &mut slots {
            let free = known.snapshot.groups.keys().filter(|id| !giving_way.contains(id));
            slot.extend(free.filter(|id| search.contenders.binary_search(id).is_err()));
            slot.sort();
        }
        let mut lengths: Vec<f64> = match slots.len() {
            0 | 1 => vec![1.0; slots.len()],
            _ => {
                let fair = search.standing(known).map(|(ours, _)| ours.shares);
                let cycle = known.snapshot.settings.gamma.as_secs_f64() * slots.len() as f64;
                layout::shares(known, &search.incumbent, fair)
                    .iter()
                    .map(|share| share * cycle)
                    .collect()
            }
        };
        self.add_worlds(&mut slots, &mut lengths);
        if !giving_way.is_empty() {
            slots.push(giving_way.iter().copied().collect());
            lengths.push(0.0);
        }
        let shares: Vec<f64> = lengths.iter().map(|l| l / lengths.iter().sum::<f64>()).collect();
        let speed = |id: &GroupId| {
            let at = search.incumbent.iter().position(|slot| slot.contains(id))?;
            let estimate = known.estimate(&search.incumbent[at])?;
            let own = estimate.speeds[search.incumbent[at].binary_search(id).ok()?];
            (estimate.windows > 0 && !estimate.assumed).then(|| Speed(own.0 * shares[at]))
        };
        let groups = self.groups().map(|(id, group)| self.describe(*id, group, speed(id)));
        let gains = self.gains(None);
        Status {
            phase: self.scheduler.phase(),
            reason: self.reason(),
            meter: word(match known.snapshot.settings.meter {
                Meter::Auto if known.snapshot.machine.profiles => Meter::Profile,
                Meter::Auto => Meter::Proc,
                chosen => chosen,
            }),
            groups: groups.collect(),
            schedule: self.names(&slots),
            shares,
            gain: gains.over_linux,
            gain_over_serial: gains.over_serial,
            contending: self
                .scheduler
                .planner
                .contending
                .iter()
                .filter_map(|id| self.name(id))
                .collect(),
            machine_cpus: self.scheduler.policies.machine.capacity,
            unregistered_cpus: known.outside.load,
            exploring_s: search.budget.spent.as_secs_f64(),
            trial_rounds: search.rounds,
            notes: self.notes(),
        }
    }

    /// Keeping tenants apart overrules most reasons not to pause a group.
    pub(super) fn exemption<'a>(&self, group: &'a Group) -> Option<&'a str> {
        match self.scheduler.known.snapshot.isolates() {
            true => group.escape(self.scheduler.now),
            false => group.exemption(self.scheduler.now, &self.scheduler.known.snapshot.settings),
        }
    }

    fn describe(&self, id: GroupId, group: &Group, speed: Option<Speed>) -> GroupStatus {
        let lease = self.scheduler.plan().leases.get(&id).cloned().unwrap_or_default();
        GroupStatus {
            calm: lease.calm,
            calm_cpus: lease.cpus.filter(|_| lease.calm),
            id,
            name: group.spec.name.clone(),
            user: group.spec.user,
            weight: group.spec.weight,
            paused: group.paused_since.is_some(),
            exempt: self.exemption(group).map(str::to_owned),
            unpausable: group.failure(self.scheduler.now).is_some(),
            meter: group
                .is_evaluated()
                .then(|| word(group.meter(&self.scheduler.known.snapshot.settings))),
            allowed_cpus: group.allowed.clone(),
            demand_cpus: group.demand,
            solo_cpus: group.solo.cpus(),
            speed,
            paused_s: group.paused_total.as_secs_f64(),
            longest_pause_s: group.longest_pause.as_secs_f64(),
            turn: group.turn,
            protected: self.protected(id),
        }
    }

    /// Whether groups run at once and some are calmed, as the standing choice.
    pub(super) fn is_calming(&self) -> bool {
        let (known, search) = (&self.scheduler.known, &self.scheduler.planner.search);
        match &search.incumbent[..] {
            [] => self.scheduler.plan().leases.values().any(|lease| lease.calm),
            [all] => known.way(all) == Way::Calm,
            _ => false,
        }
    }

    /// Whether the turns rest on an assumption, for want of a meter.
    pub(super) fn is_assumed(&self) -> bool {
        let known = &self.scheduler.known;
        let mut spinning = self
            .scheduler
            .planner
            .search
            .contenders
            .iter()
            .filter(|id| known.spin(id) > 0.0)
            .peekable();
        spinning.peek().is_some() && spinning.all(|id| known.is_blind_to(id))
    }

    pub(super) fn reason(&self) -> String {
        let settings = &self.scheduler.known.snapshot.settings;
        let text = match self.scheduler.phase() {
            Phase::Idle => "no groups are registered",
            Phase::Off => "plain Linux is kept: switched off",
            Phase::Observing if !self.scheduler.planner.contending.is_empty() => {
                "plain Linux is kept: these groups contend, but this is a dry run"
            }
            Phase::Observing if self.is_calming() => CALMING,
            Phase::Observing => "plain Linux is kept: no two groups that may be paused contend",
            _ if self.scheduler.shuffles() => "slots and places are drawn at random",
            Phase::Enforcing if self.scheduler.known.snapshot.isolates() => {
                "tenants that distrust each other take turns"
            }
            Phase::Enforcing if self.scheduler.takes_turns() => {
                "jobs that span nodes take turns on the wall clock, and local groups have the rest"
            }
            Phase::Enforcing if self.scheduler.planner.search.contenders.is_empty() => {
                "urgent work goes first, and what would slow it waits"
            }
            _ if !settings.schedule.is_empty() => "the schedule was given by the operator",
            _ if Planner::is_fifo(
                &self.scheduler.known.snapshot,
                &self.scheduler.planner.search.contenders,
            ) =>
            {
                "the oldest groups run, as many as fit, and the others wait"
            }
            Phase::Evaluating => "the groups contend, so each is being measured alone",
            Phase::Trying | Phase::Enforcing if self.is_calming() => CALMING,
            Phase::Trying => "the groups contend, so partitions are being tried",
            Phase::Enforcing if self.scheduler.planner.search.incumbent.len() == 1 => {
                "plain Linux is kept: no partition beat it by more than the noise and min_gain"
            }
            Phase::Enforcing if self.is_assumed() => {
                "groups that fill their CPUs take turns, which costs little; the gain is unmeasured"
            }
            Phase::Enforcing
                if self
                    .scheduler
                    .known
                    .records(Way::Calm)
                    .windows(&self.scheduler.planner.search.contenders)
                    > 0 =>
            {
                "this partition scored best, with calm waits among those tried"
            }
            Phase::Enforcing => {
                match self
                    .scheduler
                    .known
                    .measurements
                    .windows(&self.scheduler.planner.search.contenders)
                {
                    0 => "this partition is expected to do most, from what is known of its groups",
                    _ => "this partition scored best, with plain Linux among those tried",
                }
            }
        };
        text.to_owned()
    }

    fn notes(&self) -> Vec<String> {
        let known = &self.scheduler.known;
        let mut notes = self.protection_notes();
        if known.snapshot.settings.dry_run {
            notes.push(
                "a dry run sees who waits for a CPU, but cannot know speeds, the best partition \
                 or the gain: those need each group to run alone"
                    .to_owned(),
            );
        }
        if let Some((id, to)) = misplaced(
            &known.snapshot.machine,
            &known.snapshot.groups,
            known.outside.load.unwrap_or_default(),
        ) && let Some(name) = self.name(&id)
        {
            notes.push(format!(
                "{name} is pinned to CPUs {} with others, while CPUs {} are free; --spread moves it",
                to.from,
                to.to
            ));
        }
        let groups = &known.snapshot.groups;
        let demands = groups.values().map(|it| (&it.allowed, it.demand.unwrap_or_default()));
        let contended = Demand::new(&known.snapshot.machine, demands).contended(false);
        let is_stuck = |it: &Group| {
            it.is_ungated && it.may_spin() && !it.is_calmable() && it.allowed.shared(&contended) > 0
        };
        if let Some((_, stuck)) =
            self.groups().find(|(_, it)| is_stuck(it)).filter(|_| groups.len() > 1)
        {
            notes.push(format!(
                "{} cannot be calmed, and no cgroup can hold it here; if it spins, `--gate signal` would gain by \
                 giving turns, but a stop can cut a system call short",
                stuck.spec.name
            ));
        }
        for (_, group) in self.groups() {
            let name = &group.spec.name;
            if let Some(moved) = &group.moved {
                notes.push(format!("{name} was moved from CPUs {} to {}", moved.from, moved.to));
            }
            let (wanted, room) = (group.demand.unwrap_or_default().0, group.allowed.len() as f64);
            if wanted > ALIKE * room && !group.is_calmable() {
                notes.push(format!(
                    "{name} has {wanted:.1} busy threads for {room} CPUs, and turns cannot part them; \
                     if they spin, give it fewer threads"
                ));
            }
            if group.solo.is_coarse() {
                notes.push(format!(
                    "{name}'s progress file is not used: it must rise 20 times a second or more"
                ));
            }
            if group.is_opaque() && group.meter(&known.snapshot.settings) == Meter::Proc {
                notes.push(format!(
                    "the meter is blind to {name}: its samples show only the VM-exit path, so it \
                     takes turns if it fills its CPUs; a progress file would measure it"
                ));
            }
            if group.hides_migration() {
                notes.push(format!(
                    "a migration of {name} would not be seen; start QEMU with -name \
                     debug-threads=on, or register its QMP socket with --qemu"
                ));
            }
            notes.extend(match group.solo.steadiness {
                Steadiness::Tied => {
                    Some(format!("{name} stalls when alone: it waits on another group"))
                }
                Steadiness::Unsteady => Some(format!(
                    "{name} differs from one window to the next, so only its CPU time is used"
                )),
                Steadiness::Pending | Steadiness::Firm => None,
            });
        }
        notes
    }
}
