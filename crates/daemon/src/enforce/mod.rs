//! Applies plans. Nothing else does, and nothing else talks to the guardian, so no group is ever
//! paused without a guardian that would resume it if this daemon died or hung.

pub mod guardian;
pub mod pauses;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use host::Host;
use scheduler::Event;
use types::{CpuSet, GroupId, Plan};

use guardian::{Guardian, LOOSE, TIGHT};
use pauses::Pauses;

/// The wait after a guardian has failed to start.
const GUARDIAN_RETRY: Duration = Duration::from_secs(1);
/// The shim waits this much longer than the guardian, which can also undo everything else.
const LEASE_MARGIN: Duration = Duration::from_millis(200);
const REMEMBERED_SWITCHES: usize = 1000;
/// Pauses that have held once are checked again in measured windows, about this many in each.
const MOST_RECHECKS: usize = 16;

/// What came of applying a plan.
pub struct Applied {
    /// It asked for something, and there was no guardian, so every group was left free.
    unapplied: bool,
    /// The groups that could not be paused, and why.
    pub faults: Vec<(GroupId, String)>,
}

impl Applied {
    /// What the scheduler must be told.
    pub fn events(self) -> impl Iterator<Item = Event> {
        let faults = self.faults.into_iter().map(|(id, reason)| Event::Unpausable(id, reason));
        faults.chain(self.unapplied.then_some(Event::Unapplied))
    }
}

/// How long the guardian is to wait for the next heartbeat, before it kills the daemon. `window` is
/// the time until the next switch. `room` is how much longer the most urgent paused group may stay
/// so, and `None` if no group is paused.
///
/// With nobody paused, a hung daemon harms no job, so it gets the long allowance. Otherwise it is
/// spared until a pause limit has been passed by `TIGHT`: being late for a switch is no reason to
/// kill it. The next heartbeat comes with that switch, so the time is never shorter than `window`.
fn patience(window: Duration, room: Option<Duration>) -> Duration {
    match room {
        None => window + LOOSE,
        Some(room) => room.min(LOOSE).max(window) + TIGHT,
    }
}

pub struct Enforcer {
    /// The runtime directory, which the guardian restores.
    dir: PathBuf,
    guardian: Option<Guardian>,
    /// No guardian is started before this.
    next_guardian: Instant,
    /// What the host has paused.
    paused: BTreeSet<GroupId>,
    /// Those of them that have been paused since this window began, with no break.
    waiting: BTreeSet<GroupId>,
    /// Those of them whose pause has not been checked yet.
    unconfirmed: BTreeSet<GroupId>,
    history: BTreeMap<GroupId, Pauses>,
    /// Of the latest switches, newest first.
    lateness: VecDeque<Duration>,
}

impl Enforcer {
    pub fn start(dir: &Path, host: &mut Host) -> anyhow::Result<Self> {
        let guardian = Guardian::spawn(dir).context("cannot start the guardian")?;
        host.groups.set_guardian(guardian.pid() as i32);
        let (paused, waiting, unconfirmed, history, lateness) = Default::default();
        Ok(Self {
            dir: dir.into(),
            guardian: Some(guardian),
            next_guardian: Instant::now(),
            paused,
            waiting,
            unconfirmed,
            history,
            lateness,
        })
    }

    /// Applies a plan whose window ends at `due`. `limit` gives a group's pause limit.
    pub fn enforce(
        &mut self,
        host: &mut Host,
        plan: &Plan,
        due: Instant,
        limit: impl Fn(GroupId) -> Option<Duration>,
    ) -> Applied {
        let window = due.saturating_duration_since(Instant::now());
        let room = |id: &GroupId| {
            Some(
                limit(*id)?
                    .saturating_sub(self.history.get(id).map_or(Duration::ZERO, Pauses::so_far)),
            )
        };
        let after = patience(window, plan.paused.iter().filter_map(room).min());
        // Should the switch itself hang, the groups that it was to resume would stay paused. So
        // until it is complete, their limits count too.
        let resuming = self.paused.difference(&plan.paused).filter_map(room);
        let during = resuming.map(|room| room + TIGHT).fold(after, Duration::min);
        if !self.beat(host, during) {
            let unapplied =
                !(plan.paused.is_empty() && plan.shares.is_empty() && plan.moves.is_empty());
            return Applied { unapplied, faults: self.apply(host, &Plan::default()) };
        }
        host.gates.set_lease(after + LEASE_MARGIN);
        let faults = self.apply(host, plan);
        // Every pause may have failed.
        let after = if self.paused.is_empty() { patience(window, None) } else { after };
        if after > during {
            self.beat(host, after);
        }
        Applied { unapplied: false, faults }
    }

    /// Resumes every group and lifts every limit, for a daemon that is ending.
    pub fn stand_down(&mut self, host: &mut Host) {
        self.apply(host, &Plan::default());
        self.beat(host, LOOSE);
    }

    /// Call only once the undo log is clear.
    pub fn dismiss_guardian(&mut self) {
        self.guardian.take().into_iter().for_each(Guardian::dismiss);
    }

    fn apply(&mut self, host: &mut Host, plan: &Plan) -> Vec<(GroupId, String)> {
        host.groups.follow_forks();
        let faults = host.apply(plan);
        let owned = plan.shares.values().flat_map(|share| &share.own_cpus);
        host::keep_off(&owned.flat_map(CpuSet::iter).collect());
        let mut paused = plan.paused.clone();
        paused.retain(|id| faults.iter().all(|(faulty, _)| faulty != id));
        for id in paused.symmetric_difference(&self.paused) {
            self.history.entry(*id).or_default().note(paused.contains(id));
        }
        self.unconfirmed.extend(paused.difference(&self.paused));
        self.unconfirmed.retain(|id| paused.contains(id));
        self.waiting.retain(|id| paused.contains(id));
        self.paused = paused;
        faults
    }

    /// Sends a heartbeat, to a new guardian if the old one has gone. Returns whether one took it.
    fn beat(&mut self, host: &mut Host, within: Duration) -> bool {
        host.gates.set_lease(within + LEASE_MARGIN);
        if self.guardian.as_mut().is_some_and(|guardian| guardian.beat(within)) {
            return true;
        }
        self.dismiss_guardian();
        if Instant::now() < self.next_guardian {
            return false;
        }
        match Guardian::spawn(&self.dir) {
            Ok(guardian) => {
                tracing::warn!("the guardian had gone, and has been replaced");
                host.groups.set_guardian(guardian.pid() as i32);
                self.guardian.insert(guardian).beat(within)
            }
            Err(error) => {
                self.next_guardian = Instant::now() + GUARDIAN_RETRY;
                tracing::error!("pausing nothing, for want of a guardian: {error:#}");
                false
            }
        }
    }

    pub fn forget(&mut self, id: GroupId) {
        self.history.remove(&id);
        for set in [&mut self.paused, &mut self.waiting, &mut self.unconfirmed] {
            set.remove(&id);
        }
    }

    /// Call once a new window's plan has been applied. `late` is by how much, if that was a switch.
    pub fn begin_window(&mut self, late: Option<Duration>) {
        self.waiting.clone_from(&self.paused);
        late.into_iter().for_each(|late| self.lateness.push_front(late));
        self.lateness.truncate(REMEMBERED_SWITCHES);
    }

    /// Checks that pauses have held: each new one, and in a measured window some of the others.
    pub fn confirm(&mut self, host: &mut Host, plan: &Plan) -> BTreeMap<GroupId, bool> {
        let stride = self.waiting.len().div_ceil(MOST_RECHECKS).max(1) as u64;
        let is_due = |id: &&GroupId| {
            self.unconfirmed.contains(id)
                || plan.measure && (id.0 + plan.window).is_multiple_of(stride)
        };
        let due = self.waiting.iter().filter(is_due);
        let held: BTreeMap<GroupId, bool> =
            due.filter_map(|&id| Some((id, host.groups.confirm(id)?))).collect();
        self.unconfirmed.retain(|id| !held.contains_key(id));
        held
    }

    pub fn paused(&self) -> &BTreeSet<GroupId> {
        &self.paused
    }

    /// The groups that have not run in this window.
    pub fn waiting(&self) -> &BTreeSet<GroupId> {
        &self.waiting
    }

    pub fn history(&self, id: GroupId) -> Option<&Pauses> {
        self.history.get(&id)
    }

    pub fn guardian_pid(&self) -> Option<u32> {
        self.guardian.as_ref().map(Guardian::pid)
    }

    /// How late the latest switches came, at the 99th percentile.
    pub fn lateness(&self) -> Option<Duration> {
        let mut all: Vec<Duration> = self.lateness.iter().copied().collect();
        all.sort();
        all.get(all.len() * 99 / 100).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guardian_waits_for_a_pause_limit_and_not_for_a_switch() {
        let ms = Duration::from_millis;
        let rooms = [None, Some(ms(2000)), Some(ms(0)), Some(ms(600_000))];
        let waits = rooms.map(|room| patience(ms(300), room).as_millis());
        assert_eq!(waits, [30_300, 2700, 1000, 30_700]);
    }
}
