//! What each group has done since it came: how long it ran at each load, and how fast it was measured
//! to be there. The gain is worked out from this, so it is kept after the group has left.
//!
//! A group's speed falls as its load to the power of minus its *exponent*. That is 1 for busy threads
//! that only get their share of the CPUs, and less for those that sleep. What is above 1 is its *spin*.

use std::collections::BTreeMap;
use std::time::Duration;

use types::{CpuSet, Cpus, GroupId, Plan, Speed};

use super::Average;
use crate::groups::contention::Demand;
use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;
use crate::input::event::ProgramRecord;
use crate::input::tuning::{METER_BIAS, NOISE, ONSET, PATIENCE, PRIOR_SPIN, SWING, WIDE, alike};

/// Bounds on memory: the groups that are kept after they have left, and one group's phases.
const MOST_ENDED: usize = 256;
const MOST_PHASES: usize = 12;
/// Loads are told apart in steps of this much in their logarithm.
const STEP: f64 = 1.0 / 32.0;

/// A stretch of a group's life in which it behaved alike.
#[derive(Debug)]
pub(crate) struct JobPhase {
    /// The CPUs that it wanted.
    pub width: f64,
    pub allowed: CpuSet,
    /// By step of load: the seconds that it ran, and its measured speed.
    seconds: BTreeMap<u16, f64>,
    speeds: BTreeMap<u16, Average>,
}

impl JobPhase {
    pub fn is_like(&self, width: f64) -> bool {
        alike(self.width, width) && (self.width > WIDE) == (width > WIDE)
    }

    pub fn seconds(&self) -> f64 {
        self.seconds.values().sum()
    }

    /// The seconds that it would have needed alone, if this is its exponent.
    pub fn work(&self, exponent: f64) -> f64 {
        let each = self.seconds.iter();
        each.map(|(step, seconds)| seconds * (-exponent * f64::from(*step) * STEP).exp()).sum()
    }

    /// The exponent that fits its measured speeds best. `None` if it has not been measured in a crowd.
    pub fn exponent(&self) -> Option<Exponent> {
        let (mut sum, mut squares, mut loads, mut variance) = (0.0, 0.0, 0.0, 0.0);
        for (step, speed) in &self.speeds {
            let (ln_load, windows) = (f64::from(*step) * STEP, speed.weight);
            // A few windows can be bad by luck, and that would overstate the gain. So what is usual
            // counts as one more, both for a low mean and for the swing.
            let (usual, swing) = match self.width > WIDE {
                true => ((-(1.0 + PRIOR_SPIN) * ln_load).exp(), SWING),
                false => (0.0, NOISE),
            };
            let mean = speed.mean.max((speed.mean * windows + usual) / (windows + 1.0)).max(1e-3);
            let swing =
                (speed.variance + (swing * mean.max(usual)).powi(2) / windows).sqrt() / mean;
            sum -= speed.weight * ln_load * mean.ln();
            squares += speed.weight * ln_load * ln_load;
            loads += speed.weight * ln_load;
            variance += speed.weight * (ln_load * swing).powi(2);
        }
        let value = (sum / squares).max(0.0);
        let bias = METER_BIAS * (value - 1.0).clamp(0.0, 1.0) * loads / squares;
        (squares > 0.0).then(|| Exponent { value, error: variance.sqrt() / squares, bias })
    }

    /// A little spin is an error of measurement. That it has none takes more proof than one good spell.
    fn spin(&self) -> Option<f64> {
        let spin = self.exponent().filter(|_| self.width > WIDE)?.value - 1.0;
        if spin > ONSET { Some(spin) } else { (self.windows() >= PATIENCE.into()).then_some(0.0) }
    }

    /// The windows in which it was measured in a crowd.
    pub fn windows(&self) -> f64 {
        self.speeds.values().map(|speed| speed.weight).sum()
    }

    /// The seconds that it ran with less CPU than it wanted.
    pub fn crowded(&self) -> f64 {
        self.seconds.range(1..).map(|(_, seconds)| seconds).sum()
    }
}

pub(crate) struct Exponent {
    pub value: f64,
    /// The standard error of that, and how much higher it may be for the meter's bias.
    pub error: f64,
    pub bias: f64,
}

/// The command that a group came from: a list of jobs, or else its job alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Command {
    List(u64),
    Single(GroupId),
}

impl Command {
    pub fn of(id: GroupId, group: &Group) -> Self {
        let single = Self::Single(group.job.unwrap_or(id));
        group.spec.listing.map_or(single, |listing| Self::List(listing.list))
    }
}

#[derive(Debug)]
pub(crate) struct Lifetime {
    pub name: String,
    pub user: u32,
    pub command: Command,
    /// The job that it is a gang of.
    pub job: Option<GroupId>,
    pub arrived: Duration,
    pub left: Option<Duration>,
    pub phases: Vec<JobPhase>,
    /// The seconds of the whole machine that it has had.
    pub served: f64,
    /// When its speed in a crowd was last measured.
    pub measured_at: Option<Duration>,
    /// The seconds for which it has been paused.
    pub paused: f64,
    /// A settled plan has paused it.
    pub settled_on_turns: bool,
    /// It has run calmed, so its time says nothing of how long it would have needed otherwise.
    pub was_calmed: bool,
    /// Its own code's CPU time when calmed, over its share of the CPUs, and its width then.
    pub calmed: Option<(Average, f64)>,
    /// Its load when it last ran, in steps.
    step: u16,
    /// Speeds that count only if it turns out not to have changed, with their steps.
    doubted: Vec<(u16, Speed)>,
    /// It has changed, so its next seconds belong to a new phase.
    changed: bool,
}

impl Lifetime {
    /// The seconds that it has run.
    pub fn seconds(&self) -> f64 {
        self.phases.iter().map(JobPhase::seconds).sum()
    }

    fn run(&mut self, group: &Group, width: f64, seconds: f64) {
        let goes_on = self.phases.last().is_some_and(|last| last.is_like(width));
        if std::mem::take(&mut self.changed) || !goes_on {
            if self.phases.len() == MOST_PHASES {
                self.fold_shortest();
            }
            let (seconds, speeds) = Default::default();
            self.phases.push(JobPhase { width, allowed: group.allowed.clone(), seconds, speeds });
        }
        let Some(phase) = self.phases.last_mut() else { return };
        *phase.seconds.entry(self.step).or_default() += seconds;
        phase.width += (width - phase.width) * seconds / phase.seconds();
        phase.allowed.clone_from(&group.allowed);
    }

    /// Gives the shortest phase's time to the one that is most like it in width.
    fn fold_shortest(&mut self) {
        self.phases
            .iter()
            .map(JobPhase::seconds)
            .zip(0..)
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .inspect(|(_, at)| {
                let gone = self.phases.remove(*at);
                let gap = |phase: &JobPhase| (phase.width - gone.width).abs();
                if let Some(heir) = self.phases.iter_mut().min_by(|a, b| gap(a).total_cmp(&gap(b)))
                {
                    gone.seconds
                        .iter()
                        .for_each(|(step, time)| *heir.seconds.entry(*step).or_default() += time);
                }
            });
    }
}

#[derive(Debug, Default)]
pub(crate) struct Account {
    pub lives: BTreeMap<GroupId, Lifetime>,
    /// Up to when it has been written.
    pub until: Duration,
    /// When the last of the groups ended that there was no room to keep.
    pub gap: Option<Duration>,
}

impl Account {
    pub fn arrive(&mut self, now: Duration, id: GroupId, group: &Group) {
        if self.lives.get(&id).is_some_and(|life| life.left.is_none()) {
            return;
        }
        let life = Lifetime {
            name: group.spec.name.clone(),
            user: group.spec.user,
            command: Command::of(id, group),
            job: group.job,
            arrived: now,
            left: None,
            phases: Vec::new(),
            served: 0.0,
            measured_at: None,
            paused: 0.0,
            settled_on_turns: false,
            was_calmed: false,
            calmed: None,
            step: 0,
            doubted: Vec::new(),
            changed: false,
        };
        self.lives.insert(id, life);
    }

    pub fn leave(&mut self, now: Duration, id: GroupId) {
        self.lives.entry(id).and_modify(|life| _ = life.left.get_or_insert(now));
        let ended = || self.lives.iter().filter(|(_, life)| life.left.is_some());
        if ended().count() > MOST_ENDED {
            // First those that never met a present group, and then those that did least.
            let present = self.lives.values().filter(|life| life.left.is_none());
            let since = present.map(|life| life.arrived).min().unwrap_or(now);
            let worth = |life: &Lifetime| if life.left < Some(since) { 0.0 } else { life.served };
            let least = ended().min_by(|a, b| worth(a.1).total_cmp(&worth(b.1))).map(|(id, _)| *id);
            self.gap = self.gap.max(least.and_then(|id| self.lives.remove(&id)?.left));
        }
    }

    /// Takes in that this plan has been in force since the last call. `settled` says that it is no trial.
    pub fn pass(&mut self, now: Duration, snapshot: &Snapshot, plan: &Plan, settled: bool) {
        let seconds = now.saturating_sub(std::mem::replace(&mut self.until, now)).as_secs_f64();
        if seconds == 0.0 {
            return;
        }
        // A group that has not been read yet is taken for one busy thread, unless its gangs do its work.
        let width = |group: &Group| {
            let is_unread = group.demand.is_none() && !group.is_split;
            if is_unread { 1.0 } else { group.cpus().0 }.min(snapshot.machine.capacity.0)
        };
        let running = || snapshot.groups.iter().filter(|(id, _)| !plan.paused.contains(id));
        let sharing = running().filter(|(_, group)| !group.apart);
        let demand = Demand::new(
            &snapshot.machine,
            sharing.map(|(_, group)| (&group.allowed, Cpus(width(group)))),
        );
        for (id, group) in running() {
            let Some(life) = self.lives.get_mut(id) else { continue };
            let load = if group.apart { 1.0 } else { demand.load(&group.allowed) };
            life.was_calmed |= plan.leases.get(id).is_some_and(|lease| lease.calm);
            life.step = (load.ln() / STEP).round() as u16;
            life.served += seconds * width(group) / load / snapshot.machine.capacity.0;
            life.run(group, width(group), seconds);
        }
        for (id, life) in self.lives.iter_mut().filter(|(_, life)| life.left.is_none()) {
            let paused = plan.paused.contains(id);
            life.settled_on_turns |= paused && settled;
            life.paused += if paused { seconds } else { 0.0 };
        }
    }

    /// Takes in a group's measured speed in the window that has just been passed. It counts once it has
    /// been confirmed.
    pub fn measure(&mut self, now: Duration, id: GroupId, speed: Speed) {
        // Just above full load, a small error in the speed would be a large one in the exponent.
        let crowded = |life: &&mut Lifetime| f64::from(life.step) * STEP > ONSET;
        if let Some(life) = self.lives.get_mut(&id).filter(crowded) {
            life.doubted.push((life.step, speed));
            life.measured_at = Some(now);
        }
    }

    /// Takes in the CPUs that a calmed group has spent on its own code, in the window that has just been passed.
    pub fn measure_calm(&mut self, id: GroupId, own: f64, width: f64) {
        if let Some(life) = self.lives.get_mut(&id) {
            let share = width / (f64::from(life.step) * STEP).exp();
            let (mean, last) = life.calmed.get_or_insert_default();
            mean.add(own / share, f64::INFINITY);
            *last = width;
        }
    }

    /// Takes in that a group is as it was.
    pub fn confirm(&mut self, id: GroupId) {
        let Some(life) = self.lives.get_mut(&id) else { return };
        let Some(phase) = life.phases.last_mut() else { return };
        for (step, speed) in life.doubted.drain(..) {
            phase.speeds.entry(step).or_default().add(speed.0, f64::INFINITY);
        }
    }

    /// Takes in that it has changed, and perhaps had when it was last measured.
    pub fn begin_phase(&mut self, id: GroupId) {
        self.lives.entry(id).and_modify(|life| (life.changed, life.doubted) = (true, Vec::new()));
    }

    /// The spin that a group showed when it was last wide and in a crowd.
    pub fn spin(&self, id: &GroupId) -> Option<f64> {
        self.lives.get(id)?.phases.iter().rev().find_map(JobPhase::spin)
    }

    /// Whether its speed in a crowd has been measured since it last changed.
    pub fn is_measured(&self, id: &GroupId) -> bool {
        let life = self.lives.get(id).filter(|life| !life.changed);
        life.and_then(|life| life.phases.last()?.spin()).is_some()
    }

    /// What its longest measured phase, and its time when calmed, say about its program.
    pub fn record(&self, id: &GroupId, group: &Group) -> Option<ProgramRecord> {
        let life = self.lives.get(id)?;
        let longest = |counts: fn(&JobPhase) -> bool| {
            life.phases
                .iter()
                .filter(|phase| counts(phase))
                .max_by(|a, b| a.seconds().total_cmp(&b.seconds()))
        };
        // One that is seen to wait is given turns without being measured in a crowd.
        let waits = || longest(|phase| phase.width > WIDE).filter(|_| group.shows_waiting());
        let phase = longest(|phase| phase.spin().is_some()).or_else(waits);
        Some(ProgramRecord {
            user: group.spec.user,
            program: group.program?,
            cpus: Cpus(phase.map(|phase| phase.width).or(life.calmed.map(|(_, width)| width))?),
            spin: phase.and_then(JobPhase::spin).unwrap_or(PRIOR_SPIN),
            calm: life.calmed.map(|(own, _)| own.mean / group.own_share()),
        })
    }
}
