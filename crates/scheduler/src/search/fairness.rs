//! Fairness among users. Weights and the number of groups divide only a user's own part of the
//! time, so neither gains anything from another user.

use std::collections::BTreeMap;

use types::GroupId;

use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;

/// Slot lengths are fitted in this many steps.
pub(crate) const STEPS: usize = 24;
/// No slot grows or shrinks by more than this factor: some divisions of time cannot be had.
const MOST_STRETCH: f64 = 32.0;

/// Sets each of these groups' stakes to its weight over the mean weight of its user's groups. The gangs
/// of a job divide its weight.
pub(crate) fn weigh(snapshot: &mut Snapshot, contenders: &[GroupId]) {
    let members = || contenders.iter().filter_map(|id| snapshot.groups.get(id));
    let mut gangs: BTreeMap<GroupId, f64> = BTreeMap::new();
    members().filter_map(|group| group.job).for_each(|job| *gangs.entry(job).or_default() += 1.0);
    let part = |group: &Group| 1.0 / group.job.and_then(|job| gangs.get(&job)).unwrap_or(&1.0);
    // For each user: the sum of the weights, the number of groups, and the number of jobs.
    let mut totals: BTreeMap<u32, [f64; 3]> = BTreeMap::new();
    for group in members() {
        let [weight, groups, jobs] = totals.entry(group.spec.user).or_default();
        *weight += group.spec.weight * part(group);
        (*groups, *jobs) = (*groups + 1.0, *jobs + part(group));
    }
    for group in snapshot.groups.values_mut() {
        let own = group.spec.weight;
        let [weight, groups, jobs] =
            totals.get(&group.spec.user).copied().unwrap_or([own, 1.0, 1.0]);
        group.stake = own * part(group) * groups / weight;
        group.is_unweighted = (own * jobs / weight - 1.0).abs() < 1e-6;
    }
}

/// Whether these groups are one user's, who has put none of them before another.
pub(crate) fn are_equals(snapshot: &Snapshot, groups: &[GroupId]) -> bool {
    let mut members = groups.iter().map(|id| &snapshot.groups[id]);
    let user = members.clone().next().map(|group| group.spec.user);
    members.all(|group| group.is_unweighted && Some(group.spec.user) == user)
}

/// Lengthens slots until all users who could fill the machine have equal parts of its time, and
/// the others have parts in proportion to what they could fill. A slot's time is charged to its
/// members by their size.
pub(crate) fn divide(snapshot: &Snapshot, slots: &[Vec<GroupId>], lengths: &mut [f64]) {
    let user = |id: &GroupId| snapshot.groups[id].spec.user;
    let mut users = slots.iter().flatten().map(user);
    let first = users.next();
    if !snapshot.settings.schedule.is_empty() || users.all(|user| Some(user) == first) {
        return;
    }
    let mut due: BTreeMap<u32, f64> = BTreeMap::new();
    let mut parts: Vec<BTreeMap<u32, f64>> = vec![BTreeMap::new(); slots.len()];
    for (slot, parts) in slots.iter().zip(&mut parts) {
        let size = snapshot.cpus(slot).0;
        for id in slot {
            let cpus = snapshot.groups[id].cpus().0;
            *parts.entry(user(id)).or_default() += cpus / size;
            let due = due.entry(user(id)).or_default();
            *due = (*due + cpus).min(snapshot.machine.capacity.0);
        }
    }
    let all_due: f64 = due.values().sum();
    let mut stretches = vec![1.0; slots.len()];
    for _ in 0..STEPS {
        let mut got: BTreeMap<u32, f64> = BTreeMap::new();
        for ((parts, length), stretch) in parts.iter().zip(&*lengths).zip(&stretches) {
            parts
                .iter()
                .for_each(|(u, part)| *got.entry(*u).or_default() += part * length * stretch);
        }
        let scale = got.values().sum::<f64>() / all_due;
        for (parts, stretch) in parts.iter().zip(&mut stretches) {
            let want: f64 = parts.iter().map(|(u, part)| part * scale * due[u] / got[u]).sum();
            *stretch = (*stretch * want).clamp(1.0 / MOST_STRETCH, MOST_STRETCH);
        }
    }
    let least = stretches.iter().copied().fold(f64::INFINITY, f64::min);
    lengths.iter_mut().zip(stretches).for_each(|(length, stretch)| *length *= stretch / least);
}
