//! What turns on the wall clock rest on: this node's clock, and the word of a cluster manager's agent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use api::protocol::{Assignment, TurnsReport};
use scheduler::{Clock, Event, Turn};
use types::GroupId;

use super::registry::Registry;

/// The wall clock has been stepped, if it has moved this far against the monotonic one.
const STEP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Cluster {
    /// The agent's last word, and when it came.
    heard: Option<(Instant, Assignment)>,
    /// What the scheduler has been told.
    turns: BTreeMap<GroupId, Option<Turn>>,
    clock: Option<(Instant, Clock)>,
    steps: u64,
    /// We may not ask the kernel about the clock.
    is_denied: bool,
}

/// How well a skew serves for turns.
fn grade(clock: Clock) -> Option<bool> {
    clock.skew.map(|skew| skew <= Clock::MOST_SKEW)
}

impl Cluster {
    pub fn hear(&mut self, assignment: Assignment) {
        self.heard = Some((Instant::now(), assignment));
    }

    fn has_lapsed(&self) -> bool {
        self.heard.as_ref().is_some_and(|(at, heard)| at.elapsed() > heard.lease)
    }

    /// What the scheduler must be told of the groups' turns, if they have changed.
    pub fn follow_turns(&mut self, registry: &Registry) -> Option<Event> {
        let (given, lapsed) = (&self.heard.as_ref()?.1.turns, self.has_lapsed());
        let turn = |(name, turn): (&String, &Option<Turn>)| {
            Some((registry.find(name)?.0, turn.filter(|_| !lapsed)))
        };
        let turns: BTreeMap<_, _> = given.iter().filter_map(turn).collect();
        (turns != std::mem::replace(&mut self.turns, turns.clone())).then_some(Event::Turns(turns))
    }

    /// What it must be told of the clock, if that has been stepped, or has gained or lost its synchronisation.
    pub fn follow_clock(&mut self, registry: &Registry, is_trusted: bool) -> Option<Event> {
        if self.turns.is_empty() && registry.groups.values().all(|group| group.spec.turn.is_none())
        {
            self.clock = None;
            return None;
        }
        let mut clock = Clock::default();
        let error = host::clock_error();
        self.is_denied = error.is_err();
        let error = error.unwrap_or_else(|_| self.heard.as_ref()?.1.clock_error);
        // Two clocks can err in opposite directions.
        clock.skew = error.map(|error| error * 2).or(is_trusted.then_some(Duration::ZERO));
        let now = Instant::now();
        clock.wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // We may have lost the CPU between the two readings.
        if now.elapsed() > STEP / 4 {
            return None;
        }
        let before = self.clock.replace((now, clock));
        let stepped =
            before.is_some_and(|(at, old)| clock.wall.abs_diff(old.wall + (now - at)) > STEP);
        self.steps += u64::from(stepped);
        (stepped || before.is_none_or(|(_, old)| grade(old) != grade(clock)))
            .then_some(Event::Clock(clock))
    }

    /// `None` if no group spans nodes.
    pub fn report(&self) -> Option<TurnsReport> {
        let (_, clock) = self.clock?;
        let of_clock = match (clock.skew, grade(clock)) {
            (Some(skew), Some(false)) => Some(format!("clocks may be {skew:?} apart, so jobs that span nodes are not paused; check the time service")),
            (None, _) if self.turns.is_empty() && self.is_denied => Some("the service may not ask whether the clock is synchronised; if `timedatectl` says that it is, set trust_clock".into()),
            (None, _) if self.turns.is_empty() => Some("the clock is not synchronised, so turns may not line up with other nodes'; run a time service".into()),
            (None, _) => Some("the clock is not synchronised, so the cluster's jobs get no turns; run a time service, or set trust_clock".into()),
            _ => None,
        };
        let of_agent = match &self.heard {
            _ if self.turns.is_empty() => None,
            _ if self.has_lapsed() => Some("its agent is silent"),
            heard => heard.as_ref().and_then(|(_, heard)| heard.trouble.as_deref()),
        };
        let of_agent = of_agent.map(|cause| format!("the cluster's jobs get no turns: {cause}"));
        Some(TurnsReport {
            skew_s: clock.skew.map(|skew| skew.as_secs_f64()),
            clock_steps: self.steps,
            clock_doubt: of_clock,
            view_doubt: of_agent,
        })
    }
}
