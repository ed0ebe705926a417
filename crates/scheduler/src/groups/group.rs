//! One group's state: what it asks of the machine, and whether it may be paused.

use std::time::Duration;

use types::{CpuSet, Cpus, GroupId, Machine, Move, Reading, Team};

use super::solo::{Solo, Steadiness};
use crate::input::settings::{Meter, Settings};
use crate::input::spec::{Class, GroupSpec};
use crate::input::tuning::{
    BREATH, CHECK_EVERY, CROWD, LEAST_SAMPLES, MEMORY, NEARLY_ALL, OWN_SHARE, PATIENCE, SHOWN,
    SMOOTHING, WIDE, YOUTH,
};
use crate::input::turn::Turn;

pub(crate) const HELD: &str = "its owner has suspended it, or is signalling it";

/// A group whose pauses do not hold is left alone for this long.
const QUIET_TIME: Duration = Duration::from_secs(60);
/// The least that a planned pause stays under its limit.
const LEAST_MARGIN: Duration = Duration::from_millis(20);
/// A guest that loses its CPUs for seconds reports lock-ups.
const VM_PAUSE: Duration = Duration::from_millis(200);

/// The groups that may run at the same time: those of one tenant who must run alone, named after
/// the oldest of them. `None` is the commons, which holds all other groups.
pub(crate) type Tenancy = Option<GroupId>;

#[derive(Debug)]
pub(crate) struct Group {
    pub spec: GroupSpec,
    /// Its weight, against those of its user's other contenders.
    pub stake: f64,
    /// Its job has the same weight as its user's other contending jobs.
    pub is_unweighted: bool,
    /// The job that it is a gang of.
    pub job: Option<GroupId>,
    /// Its gangs take turns in its stead.
    pub is_split: bool,
    /// A cluster manager says that it spans nodes.
    pub is_spread: bool,
    /// The turn that the manager's list of jobs gives it.
    pub assigned: Option<Turn>,
    /// The turn on the wall clock that is in force.
    pub turn: Option<Turn>,
    pub allowed: CpuSet,
    pub moved: Option<Move>,
    /// Every CPU of its own that it has been leased lately, and when it last had any.
    placed: Option<(CpuSet, Duration)>,
    team: Team,
    /// It was found as a gang.
    pub is_gang: bool,
    /// Whether it has threads that may wait for each other. `None` until they have been looked at.
    has_team: Option<bool>,
    /// Of all its samples: those of code that only waits, and all.
    samples: [f64; 2],
    /// The part of the time for which its team wanted CPUs, when it was last sampled calmed.
    pub awake: Option<f64>,
    /// No gate can pause it.
    pub is_ungated: bool,
    /// Windows alone in a row in which it still waited for CPUs.
    pub cramped: u32,
    pub solo: Solo,
    /// CPU time that it gets under plain Linux.
    pub usage: Cpus,
    /// CPU time that it would take: what it gets, and what it waits for.
    pub demand: Option<Cpus>,
    /// Windows for which it is still taken to report its own progress, should its file stay empty.
    counting: u32,
    /// Measured windows in a row that did not look like the ones before.
    pub surprises: u32,
    /// When it was registered, until its first reading.
    pub arrived: Option<Duration>,
    pub grace_until: Duration,
    pub held: bool,
    /// It runs on none of the CPUs that the contenders have.
    pub apart: bool,
    pub world: Tenancy,
    /// It is a suspect, and is kept from the others for that.
    pub penalised: bool,
    /// What its busiest process runs.
    pub program: Option<u64>,
    pub paused_since: Option<Duration>,
    pub paused_total: Duration,
    pub longest_pause: Duration,
    gpu: bool,
    vm: bool,
    migrating: Option<bool>,
    failed_pauses: u32,
    unpausable: Option<(Duration, String)>,
}

impl Group {
    pub fn new(spec: GroupSpec, allowed: CpuSet, grace_until: Duration) -> Self {
        Self {
            spec,
            stake: 1.0,
            is_unweighted: true,
            job: None,
            is_split: false,
            is_spread: false,
            assigned: None,
            turn: None,
            allowed,
            moved: None,
            placed: None,
            team: Team::default(),
            is_gang: false,
            has_team: None,
            samples: [0.0; 2],
            awake: None,
            is_ungated: false,
            cramped: 0,
            solo: Solo::default(),
            usage: Cpus(0.0),
            demand: None,
            counting: 0,
            surprises: 0,
            arrived: None,
            grace_until,
            held: false,
            apart: false,
            world: None,
            penalised: false,
            program: None,
            paused_since: None,
            paused_total: Duration::ZERO,
            longest_pause: Duration::ZERO,
            gpu: false,
            vm: false,
            migrating: None,
            failed_pauses: 0,
            unpausable: None,
        }
    }

    /// Takes in what any reading, however short its window, says about what the group is.
    pub fn identify(&mut self, reading: &Reading) {
        self.gpu = reading.gpu.unwrap_or(self.gpu);
        self.vm = reading.vm.unwrap_or(self.vm);
        self.migrating = reading.migrating;
        self.program = reading.program.or(self.program);
        self.is_ungated = reading.gated == Some(false) || self.is_ungated && reading.team.is_none();
        let is_ours =
            |set: &CpuSet| self.placed.as_ref().is_some_and(|(ours, _)| set.is_within(ours));
        if let Some(allowed) =
            reading.allowed.as_ref().filter(|set| !set.is_empty() && !is_ours(set))
        {
            self.allowed.clone_from(allowed);
        }
        if let Some(team) = reading.team {
            (self.team, self.has_team) = (team, Some(team.threads > 1 || self.is_gang));
        }
        if let Some(profile) = &reading.profile {
            let [waiting, all] = self.samples.map(|old| old * (1.0 - 1.0 / f64::from(MEMORY)));
            self.samples = [waiting + profile.waiting(), all + profile.samples()];
        }
    }

    /// Takes in the CPUs that it is leased from now on. Its threads take a moment to leave the old ones.
    pub fn note_place(&mut self, now: Duration, cpus: Option<&CpuSet>) {
        self.placed.take_if(|(_, last)| cpus.is_none() && now > *last + CHECK_EVERY);
        if let Some(cpus) = cpus {
            let (ours, last) = self.placed.get_or_insert_default();
            ours.extend(cpus.iter());
            *last = now;
        }
    }

    pub fn is_calmable(&self) -> bool {
        self.team.is_calmable && self.team.threads > 1
    }

    pub fn team_size(&self) -> f64 {
        self.team.threads.into()
    }

    /// Whether samples have shown what code it runs.
    pub fn is_sampled(&self) -> bool {
        self.samples[1] >= LEAST_SAMPLES && !self.is_opaque()
    }

    /// Whether it has been seen in code that only waits.
    pub fn shows_waiting(&self) -> bool {
        let [waiting, all] = self.samples;
        all >= LEAST_SAMPLES && waiting >= (SHOWN * all).max(PATIENCE.into())
    }

    /// Whether it has several busy threads that may wait for each other. Those of a build or a pipeline
    /// are separate programs, which sleep.
    pub fn may_spin(&self) -> bool {
        self.is_wide() && (self.has_team != Some(false) || self.shows_waiting())
    }

    /// The part of its CPU time that it spends on its own code when alone. Until that is measured, it is taken
    /// to spin for as long as it sleeps when calmed. So one that never sleeps is not expected to gain by that.
    pub fn own_share(&self) -> f64 {
        let guess = self.awake.map_or(OWN_SHARE, |awake| awake.clamp(OWN_SHARE * OWN_SHARE, 1.0));
        self.solo.own_share().unwrap_or(guess)
    }

    /// Takes in any window in which it ran. `plain` says that no group was paused, `apart` that it
    /// may have been kept from a group that it waits for, and `crowding` is the number of groups
    /// that ran for each CPU.
    pub fn observe(
        &mut self,
        reading: &Reading,
        seconds: f64,
        plain: bool,
        apart: bool,
        crowding: f64,
    ) {
        self.counting = match reading.progress {
            // A job that rewrites its progress file leaves it empty for a moment, now and then.
            Some(_) => MEMORY / 2,
            None => self.counting.saturating_sub(1),
        };
        let blend = match self.demand {
            Some(_) => 1.0 - (-seconds / SMOOTHING).exp(),
            None => 1.0,
        };
        let towards = |old: Cpus, time: Duration| {
            Cpus(old.0 + blend * (time.as_secs_f64() / seconds - old.0))
        };
        if plain {
            self.usage = towards(self.usage, reading.cpu);
        }
        // In a crowd, CPU time alone understates demand.
        let more = self.demand.is_none_or(|demand| reading.cpu.as_secs_f64() > demand.0 * seconds);
        // The kernel reports a wait only when it ends, which in a crowd can take many windows.
        let counted = reading.runnable.filter(|_| crowding > CROWD);
        let telling = (reading.wait.is_some() || counted.is_some()) && (plain || !apart);
        if telling || (more && !apart && crowding <= CROWD) {
            // A calmed team sleeps, and would spin on a CPU for each thread if it had them.
            // One that was starved has waits that have not been reported yet.
            let wanting = if self.is_calmable() { u32::MAX } else { reading.runnable.unwrap_or(0) };
            let team =
                if apart { 0.0 } else { f64::from(self.team.threads.min(wanting)) * seconds };
            let timed = || {
                (reading.cpu + reading.wait.unwrap_or_default()).max(Duration::from_secs_f64(team))
            };
            let wanted =
                counted.map_or_else(timed, |threads| Duration::from_secs_f64(seconds) * threads);
            let blended = towards(self.demand.unwrap_or_default(), wanted);
            // Many programs are wide for a moment as they start, and turns would then waste CPUs.
            let is_narrow = crowding <= CROWD
                && wanted.as_secs_f64() <= WIDE * seconds
                && self.solo.cpus().is_none();
            let blended = if is_narrow { Cpus(blended.0.min(WIDE)) } else { blended };
            // A count is exact, and one of runnable threads comes seldom, so a rise is believed at once.
            self.demand = Some(Cpus(blended.0.max(counted.map_or(team / seconds, f64::from))));
        }
    }

    /// What it uses alone, or until that is known, what it asks for of the CPUs that it may use.
    pub fn cpus(&self) -> Cpus {
        let asked = self.demand.unwrap_or_default().0.min(self.allowed.len() as f64);
        // The kernel brings CPU time up to date only at each tick, so a few short windows say little.
        let alone = self
            .solo
            .cpus()
            .filter(|_| self.solo.seconds() >= f64::from(MEMORY / 2) * BREATH.as_secs_f64());
        Cpus(alone.map_or(asked, |alone| alone.0).max(1e-3))
    }

    /// The greater of what it uses alone and what it has lately asked for, in CPUs.
    pub fn wants(&self) -> f64 {
        self.demand.unwrap_or_default().0.max(self.cpus().0).min(self.allowed.len() as f64)
    }

    pub fn is_wide(&self) -> bool {
        self.cpus().0 > WIDE
    }

    pub fn is_young(&self, now: Duration) -> bool {
        now < self.grace_until + YOUTH
    }

    /// Work per second when alone, in its meter's unit.
    pub fn output_alone(&self, settings: &Settings) -> f64 {
        self.solo.output(self.meter(settings)).unwrap_or(self.cpus().0)
    }

    pub fn meter(&self, settings: &Settings) -> Meter {
        match self.solo.meter(settings.meter) {
            Meter::Profile if self.is_opaque() => Meter::Proc,
            meter => meter,
        }
    }

    /// Whether it is a guest that samples cannot see into. Under KVM a timer's interrupt first
    /// makes the guest exit, so the sample shows the host's kernel, whatever the guest was doing.
    pub fn is_opaque(&self) -> bool {
        self.vm && self.solo.is_all_kernel()
    }

    /// Whether it is a virtual machine that could migrate unnoticed.
    pub fn hides_migration(&self) -> bool {
        self.vm && self.migrating.is_none()
    }

    /// Whether it reports its own progress.
    pub fn counts(&self) -> bool {
        self.counting > 0 && !self.solo.is_coarse()
    }

    pub fn is_evaluated(&self) -> bool {
        self.solo.steadiness != Steadiness::Pending
    }

    /// `outside` is the load that is no group's, which takes its part of them.
    pub fn fills_its_cpus(&self, machine: &Machine, outside: Cpus) -> bool {
        let room = (machine.capacity.0 - outside.0).min(self.allowed.len() as f64);
        self.is_wide() && self.cpus().0 >= NEARLY_ALL * room
    }

    /// The longest that it may ever be paused at a stretch.
    pub fn pause_limit(&self, settings: &Settings) -> Duration {
        let default = if self.vm { VM_PAUSE } else { Duration::MAX };
        self.spec.max_pause.unwrap_or(default).min(settings.max_pause)
    }

    /// The longest that a pause may be planned for. A switch always comes a little after its time,
    /// so a pause that was planned right up to the limit would pass it. A margin is therefore kept
    /// back: a tenth of the limit and at least 20 ms, or more if switches have lately been slow.
    /// With a limit of 2 s, the budget is 1.8 s, and falls to 1.4 s after a switch 0.3 s late.
    pub fn pause_budget(&self, settings: &Settings, lateness: Duration) -> Duration {
        let limit = self.pause_limit(settings);
        let usual_margin = (limit / 10).max(LEAST_MARGIN);
        // One very late switch must still leave half the limit to plan with.
        let margin_when_slow = (lateness * 2).min(limit / 2);
        limit - usual_margin.max(margin_when_slow)
    }

    pub fn set_paused(&mut self, now: Duration, paused: bool) {
        if paused {
            self.paused_since.get_or_insert(now);
        } else if let Some(since) = self.paused_since.take() {
            self.paused_total += now.saturating_sub(since);
            self.longest_pause = self.longest_pause.max(now.saturating_sub(since));
        }
    }

    pub fn note_pause(&mut self, now: Duration, held: bool) {
        self.failed_pauses = if held { 0 } else { self.failed_pauses + 1 };
        if self.failed_pauses >= PATIENCE - 1 {
            self.give_up(now, "it does not stay paused; something else may be resuming it".into());
        }
    }

    pub fn give_up(&mut self, now: Duration, reason: String) {
        self.unpausable = Some((now + QUIET_TIME, format!("not pausable: {reason}")));
    }

    /// Why pausing it has failed, while it is left alone for that.
    pub fn failure(&self, now: Duration) -> Option<&str> {
        self.unpausable.as_ref().filter(|(until, _)| now < *until).map(|(_, reason)| &**reason)
    }

    /// Why it is not paused even to keep tenants apart, if it is not.
    pub fn escape(&self, now: Duration) -> Option<&str> {
        match self.failure(now) {
            _ if self.spec.never_pause => Some("registered as never to be paused"),
            _ if self.turn.is_none()
                && (self.spec.spans_nodes || self.is_spread || self.spec.turn.is_some()) =>
            {
                Some("it spans several nodes, and its ranks on the others would wait")
            }
            _ if self.spec.class == Class::Latency => Some("it is latency-critical"),
            _ if self.migrating == Some(true) => Some("it is migrating, or may be"),
            failure => failure,
        }
    }

    /// Why the search must not pause it now, if it must not.
    pub fn exemption(&self, now: Duration, settings: &Settings) -> Option<&str> {
        let by_default = settings.schedule.is_empty();
        match self.escape(now) {
            Some(reason) => Some(reason),
            _ if self.apart => Some("it has cores of its own"),
            _ if self.held => Some(HELD),
            _ if self.is_split => Some("its gangs take turns instead"),
            _ if self.is_ungated => Some("no gate that stops nothing can hold it here"),
            _ if now < self.grace_until => Some("it has just started"),
            _ if by_default && self.gpu && !settings.pause_gpu => Some("it holds a GPU"),
            _ if by_default && self.demand.unwrap_or_default().0 < settings.min_cpus => {
                Some("it uses next to no CPU")
            }
            _ => None,
        }
    }
}
