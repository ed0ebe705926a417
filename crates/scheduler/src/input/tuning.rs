//! The constants that steer the search. `docs/architecture.md` gives the reason for each. What an operator
//! may want to change is a setting instead.

use std::time::Duration;

/// CPUs are contended once demand passes them by this many CPUs.
pub(crate) const ONSET: f64 = 0.15;
/// The time constant, in seconds, of the averages of usage and demand.
pub(crate) const SMOOTHING: f64 = 0.3;
/// More busy threads than this for each CPU are a crowd.
pub(crate) const CROWD: f64 = 4.0;
/// A group that wants more CPUs than this has threads that may wait for each other.
pub(crate) const WIDE: f64 = 1.25;
/// This part of something counts as all of it.
pub(crate) const NEARLY_ALL: f64 = 0.9;
/// Two figures are alike if they are within this factor, or within this many CPUs.
pub(crate) const ALIKE: f64 = 1.5;
pub(crate) const ALIKE_CPUS: f64 = 0.3;
/// A profile with more than this part of new code is of another phase.
pub(crate) const NOVELTY: f64 = 0.4;
/// What has happened this many times in a row is no accident.
pub(crate) const PATIENCE: u32 = 4;
/// The windows that an average remembers, and the fewest that a decision rests on.
pub(crate) const MEMORY: u32 = 16;
pub(crate) const LEAST_WINDOWS: u32 = 2;
/// A profile with fewer samples says nothing.
pub(crate) const LEAST_SAMPLES: f64 = 20.0;
/// No window of one group is taken to be more exact than this part.
pub(crate) const NOISE: f64 = 0.04;
/// The part by which a prediction is taken to be wrong, until predictions have been checked.
pub(crate) const MODEL_ERROR: f64 = 0.08;
/// A difference of this many standard errors is real.
pub(crate) const SURE: f64 = 2.0;
/// The spin of a wide group that has not been measured in company.
pub(crate) const PRIOR_SPIN: f64 = 1.0;
/// A group has shown that it spins once this part of its samples were of code that only waits.
pub(crate) const SHOWN: f64 = 0.02;
/// The part of its CPU time that a team spends on its own code when alone, until that is measured. The rest
/// is the most by which that can be wrong.
pub(crate) const OWN_SHARE: f64 = 0.78;
/// A calmed team's speed over its share of the CPUs, until that is measured.
pub(crate) const CALM_SPEED: f64 = 1.05;
/// The part by which a wide group's speed in a crowd swings between windows, until its own show better.
pub(crate) const SWING: f64 = 0.4;
/// The part by which the meter may overrate a group that spins, however many windows it has.
pub(crate) const METER_BIAS: f64 = 0.2;
/// Seconds that trials may lose before anything has been gained.
pub(crate) const ADVANCE: f64 = 0.25;
/// The part of the likely gain that trials may lose.
pub(crate) const GAIN_SHARE: f64 = 0.25;
/// With up to this many groups, one whose meter sees caches is evaluated truly alone.
pub(crate) const FEW: usize = 10;
/// Trials that one search may run for each group.
pub(crate) const ROUNDS_PER_GROUP: usize = 3;
/// One slot of the enforced partition is measured in this time.
pub(crate) const CHECK_EVERY: Duration = Duration::from_secs(1);
/// For this long a group is new.
pub(crate) const YOUTH: Duration = Duration::from_secs(3);
/// A turn this short is mostly the switch. A group that gives way runs for this long between two pauses.
pub(crate) const BREATH: Duration = Duration::from_millis(10);
/// Threads take this long to follow a change of their lease.
pub(crate) const SETTLING: Duration = Duration::from_millis(40);
/// No window is planned shorter than this.
pub(crate) const SHORTEST: Duration = Duration::from_millis(5);
/// The most that one user's groups together may lose for another user's sake, or for that of weights.
pub(crate) const USER_LOSS: f64 = 0.1;

/// Whether two amounts of CPU time a second are alike.
pub(crate) fn alike(a: f64, b: f64) -> bool {
    a.max(b) <= ALIKE * a.min(b) || (a - b).abs() < ALIKE_CPUS
}
