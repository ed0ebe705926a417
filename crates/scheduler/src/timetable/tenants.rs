//! Keeps tenants apart in time. Each tenant that needs it is a world, and all other groups are the
//! commons, among which the contenders are. One world runs at a time, so no partition that the search
//! can propose puts two together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use types::GroupId;

use super::table::{SLIVER, Timetable, Window};
use crate::groups::group::{Group, Tenancy};
use crate::groups::snapshot::Snapshot;
use crate::input::spec::{GroupSpec, Secure};
use crate::input::tuning::SHORTEST;

const MOST_SANITISING: f64 = 0.02;
/// Slots are lengthened until sanitising takes this part of the time.
const SANITISING: f64 = 0.8 * MOST_SANITISING;
/// A world that wants next to no CPU gets this part of a slot.
const IDLE_SLOT: f64 = 0.1;

/// Puts each group in its world. `has_room` says that a group has cores and cache ways of its own.
pub(crate) fn divide(snapshot: &mut Snapshot, active: bool, has_room: impl Fn(GroupId) -> bool) {
    let mut tenants: BTreeMap<String, GroupId> = BTreeMap::new();
    for (id, group) in &mut snapshot.groups {
        let secure = group.spec.needs_time(has_room(*id));
        let first = |tenant: &String| *tenants.entry(tenant.clone()).or_insert(*id);
        group.world = match group.penalised {
            true if group.spec.may_pause() => Some(*id),
            _ => secure.then(|| group.spec.tenant.as_ref().map_or(*id, first)),
        };
    }
    for group in snapshot.groups.values_mut().filter(|group| group.world.is_none()) {
        group.world = group.spec.tenant.as_ref().and_then(|tenant| tenants.get(tenant).copied());
    }
    let mut worlds = snapshot.groups.values().map(|group| group.world);
    let first = worlds.next();
    if !active || worlds.all(|world| Some(world) == first) {
        snapshot.groups.values_mut().for_each(|group| group.world = None);
    }
}

/// Refuses to have both a group that must run alone, and one that may not be paused.
pub(crate) fn admit(
    now: Duration,
    snapshot: &Snapshot,
    id: GroupId,
    spec: &GroupSpec,
    splits: bool,
) -> Result<(), String> {
    if spec.secure != Secure::Off && snapshot.settings.dry_run {
        return Err("a dry run keeps nobody apart; start the daemon without it".into());
    }
    let others = snapshot.groups.iter().filter(|(other, _)| **other != id).map(|(_, group)| group);
    let all = || others.clone().map(|group| &group.spec).chain([spec]);
    let is_news = snapshot.groups.get(&id).is_none_or(|group| !group.spec.needs_time(splits));
    let stray = others.clone().find_map(|group| Some((&group.spec.name, group.escape(now)?)));
    let secure = all().find(|spec| spec.needs_time(splits));
    match secure.zip(all().find(|spec| !spec.may_pause())) {
        Some((secure, fixed)) if [&secure.name, &fixed.name].contains(&&spec.name) => Err(format!(
            "{} must run alone at times, for which every group must be pausable, and {} is never \
             to be paused; unregister one, or use --secure full where resctrl can split the cache",
            secure.name, fixed.name
        )),
        _ => stray.filter(|_| is_news && spec.needs_time(splits)).map_or(Ok(()), |(name, why)| {
            Err(format!(
                "{} must run alone at times, and {name} cannot be paused now ({why}); \
                 try again later, or unregister {name}",
                spec.name
            ))
        }),
    }
}

/// The members of each world. It is empty while nobody is kept apart.
pub(crate) fn worlds(snapshot: &Snapshot) -> BTreeMap<Tenancy, Vec<GroupId>> {
    let mut worlds: BTreeMap<Tenancy, Vec<GroupId>> = BTreeMap::new();
    if snapshot.isolates() {
        snapshot
            .groups
            .iter()
            .for_each(|(id, group)| worlds.entry(group.world).or_default().push(*id));
    }
    worlds
}

/// The secure worlds that get no turn, each with a group of another world that cannot be paused.
pub(crate) fn blocked(now: Duration, snapshot: &Snapshot) -> BTreeMap<Tenancy, GroupId> {
    let secure = snapshot
        .groups
        .values()
        .filter(|group| group.world.is_some() && group.spec.secure != Secure::Off);
    let unheld: Vec<_> =
        snapshot.groups.iter().filter(|(_, group)| group.escape(now).is_some()).collect();
    let obstacle =
        |world: Tenancy| Some((world, *unheld.iter().find(|(_, group)| group.world != world)?.0));
    secure.filter_map(|group| obstacle(group.world)).collect()
}

/// A world's turn: a slot for each of its groups that is busy.
pub(crate) fn turn(snapshot: &Snapshot, members: &[GroupId]) -> Duration {
    let busy = |id: &&GroupId| {
        snapshot.groups[id].demand.is_none_or(|cpus| cpus.0 >= snapshot.settings.min_cpus)
    };
    let slots = (members.iter().filter(busy).count() as f64).max(IDLE_SLOT);
    snapshot.settings.gamma.mul_f64(slots).max(SHORTEST * 2)
}

/// Adds the other worlds' turns to a cycle of the commons. `sanitising` is what each of them costs.
pub(crate) fn surround(
    now: Duration,
    snapshot: &Snapshot,
    contenders: &[GroupId],
    mut cycle: Timetable,
    sanitising: Duration,
) -> Timetable {
    let mut worlds = worlds(snapshot);
    if worlds.is_empty() {
        return cycle;
    }
    let commons = worlds.remove(&None).unwrap_or_default();
    let blocked = blocked(now, snapshot);
    worlds.retain(|world, _| !blocked.contains_key(world));
    cycle.retain(|_| !commons.is_empty() || worlds.is_empty());
    if let [only] = cycle.make_contiguous() {
        only.length = only.length.min(turn(snapshot, &commons));
    }
    let beside: Vec<GroupId> =
        commons.into_iter().filter(|id| contenders.binary_search(id).is_err()).collect();
    cycle.iter_mut().for_each(|window| window.beside.clone_from(&beside));
    let least = sanitising.div_f64(SANITISING) * worlds.len() as u32;
    for (world, beside) in worlds {
        cycle.push_back(Window {
            length: turn(snapshot, &beside),
            world,
            beside,
            ..Window::default()
        });
    }
    let stretch = least.div_duration_f64(cycle.iter().map(|window| window.length).sum()).max(1.0);
    cycle.iter_mut().for_each(|window| window.length = window.length.mul_f64(stretch));
    cycle
}

/// Whether sanitising takes more of this cycle than it should.
pub(crate) fn is_cramped(cycle: &Timetable, sanitising: Duration) -> bool {
    let handovers = cycle.iter().filter(|window| window.world.is_some()).count() as u32;
    sanitising * handovers
        > cycle.iter().map(|window| window.length).sum::<Duration>().mul_f64(MOST_SANITISING)
}

/// Whom to pause so that one world runs alone, and when the first of those pauses must end. If a
/// pause has reached its limit, that group's world runs instead of the one that was `planned`. A
/// world that is [`blocked`] waits, past any limit.
pub(crate) fn rule(
    now: Duration,
    snapshot: &Snapshot,
    planned: Tenancy,
) -> (Tenancy, BTreeSet<GroupId>, Duration) {
    let blocked = blocked(now, snapshot);
    let waits = |group: &Group| blocked.contains_key(&group.world);
    let deadline = |group: &Group| {
        if waits(group) { Duration::MAX } else { snapshot.pause_deadline(now, group) }
    };
    let outside = |world: Tenancy| {
        let pausable = snapshot.groups.iter().filter(move |(_, group)| group.escape(now).is_none());
        pausable.filter(move |(_, group)| group.world != world || waits(group))
    };
    let planned = blocked.get(&planned).map_or(planned, |obstacle| snapshot.groups[obstacle].world);
    let gone = snapshot.groups.values().all(|group| group.world != planned);
    let urgent = outside(planned).map(|(_, group)| (deadline(group), group.world)).min();
    let overdue = urgent.filter(|(due, _)| gone || *due <= now + SLIVER);
    let world = overdue.map_or(planned.filter(|_| !gone), |(_, world)| world);
    let until = outside(world).map(|(_, group)| deadline(group)).min().unwrap_or(Duration::MAX);
    (world, outside(world).map(|(id, _)| *id).collect(), until.max(now + SLIVER))
}
