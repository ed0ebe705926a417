//! Takes in gangs, and keeps what is known of a job in step with the gangs that stand in for it.

use std::time::Duration;

use types::GroupId;

use super::knowledge::Knowledge;
use crate::groups::group::Group;
use crate::input::event::Gang;

/// A gang has shown that it is busy, so it gets no grace period, and its program's record holds at once.
pub(crate) fn discover(known: &mut Knowledge, now: Duration, id: GroupId, gang: Gang) {
    let Gang { spec, job, cpus, allowed, program } = gang;
    let allowed = if allowed.is_empty() { known.snapshot.machine.cpus.clone() } else { allowed };
    let mut group = Group::new(spec, allowed, now);
    group.job = job.filter(|job| known.snapshot.groups.contains_key(job));
    group.held = group.job.is_some_and(|job| known.snapshot.groups[&job].held);
    (group.arrived, group.demand, group.program) = (Some(now), Some(cpus), program);
    known.account.arrive(now, id, &group);
    group.is_gang = true;
    let job = group.job;
    known.snapshot.groups.insert(id, group);
    job.into_iter().for_each(|job| follow_split(known, now, job));
}

/// Call when a job has gained or lost a gang. What was known of it held for other processes.
pub(crate) fn follow_split(known: &mut Knowledge, now: Duration, job: GroupId) {
    let is_split = known.snapshot.groups.values().any(|group| group.job == Some(job));
    let changed = |group: &&mut Group| group.is_split != is_split;
    let Some(group) = known.snapshot.groups.get_mut(&job).filter(changed) else { return };
    (group.is_split, group.demand, group.arrived) = (is_split, None, Some(now));
    group.usage = Default::default();
    known.account.begin_phase(job);
    known.reset(job);
}
