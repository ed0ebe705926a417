//! Which of one user's slots go first. Order only moves time among slots that are wholly one user's,
//! so it never makes another user wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use types::GroupId;

use super::{Partition, tidy};
use crate::estimate::account::Command;
use crate::estimate::knowledge::Knowledge;
use crate::groups::snapshot::Snapshot;
use crate::groups::solo::Steadiness;
use crate::input::settings::{Order, SearchMode};
use crate::input::tuning::{CHECK_EVERY, YOUTH};

/// The partition for `--order fifo`: each group, oldest first, joins the first slot that has
/// room. One that stalls alone waits for another group, so it joins the first slot whatever is there.
pub(crate) fn first_fit(snapshot: &Snapshot, contenders: &[GroupId]) -> Partition {
    let is_tied = |id: &GroupId| snapshot.groups[id].solo.steadiness == Steadiness::Tied;
    let mut slots = Partition::new();
    for id in contenders {
        let fits = |slot: &&mut Vec<GroupId>| {
            let busy = slot.iter().chain([id]).filter(|id| !is_tied(id));
            is_tied(id) || snapshot.fits(&Vec::from_iter(busy.copied()))
        };
        match slots.iter_mut().find(fits) {
            Some(slot) => slot.push(*id),
            None => slots.push(vec![*id]),
        }
    }
    tidy(slots)
}

/// What all of a slot's members have in common, if they do.
fn common<T: PartialEq>(slot: &[GroupId], of: impl Fn(&GroupId) -> T) -> Option<T> {
    let first = of(slot.first()?);
    slot.iter().all(|id| of(id) == first).then_some(first)
}

/// Changes the slots' fair `shares` of time. Each keeps enough for its groups to be no more than
/// `max_slowdown` times slower than with their shares of the CPUs under plain Linux.
pub(crate) fn apply(known: &Knowledge, slots: &Partition, shares: &mut [f64]) {
    let (groups, settings) = (&known.snapshot.groups, &known.snapshot.settings);
    let load = |slot: &[GroupId]| known.snapshot.load(slot).max(1.0);
    let crowd = load(&slots.concat());
    let least = |(slot, fair): (&Vec<GroupId>, &f64)| {
        fair.min(fair.max(load(slot) / crowd) / settings.max_slowdown)
    };
    let least: Vec<f64> = slots.iter().zip(&*shares).map(least).collect();
    // Only the rest is moved.
    shares.iter_mut().zip(&least).for_each(|(share, least)| *share -= least);
    let mut users: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
    for (at, slot) in slots.iter().enumerate() {
        common(slot, |id| groups[id].spec.user)
            .inspect(|user| users.entry(*user).or_default().push(at));
    }
    for theirs in users.into_values() {
        let members: Vec<GroupId> = theirs.iter().flat_map(|at| &slots[*at]).copied().collect();
        if settings.order == Order::Fifo {
            let age = |id: &GroupId| groups[id].job.unwrap_or(*id);
            queue(&theirs, |at| slots[at].iter().map(age).min(), shares);
        } else if is_ordered(&known.snapshot, &members) {
            let mut commands: BTreeMap<Command, Vec<usize>> = BTreeMap::new();
            for &at in &theirs {
                let command = common(&slots[at], |id| Command::of(*id, &groups[id]));
                command.inspect(|command| commands.entry(*command).or_default().push(at));
            }
            for listed in commands.values() {
                let place = |id: &GroupId| groups[id].spec.listing.map(|listing| listing.place);
                queue(listed, |at| slots[at].iter().map(place).min(), shares);
            }
            favour(&newcomers(known, &members), slots, &theirs, shares);
        }
    }
    shares.iter_mut().zip(least).for_each(|(share, least)| *share += least);
}

/// Gives all these slots' time to those of the lowest `rank`. The gangs of one job have the same rank, so
/// none waits for another to end: one of them may never do so before the other has.
fn queue<T: Ord>(slots: &[usize], rank: impl Fn(usize) -> T, shares: &mut [f64]) {
    let first = slots.iter().map(|at| rank(*at)).min();
    let goes = |at: &&usize| Some(rank(**at)) == first;
    let all: f64 = slots.iter().map(|at| shares[*at]).sum();
    let part = |share: f64| share.max(f64::EPSILON);
    let theirs: f64 = slots.iter().filter(goes).map(|at| part(shares[*at])).sum();
    for at in slots {
        shares[*at] = if goes(&at) { all * part(shares[*at]) / theirs } else { 0.0 };
    }
}

/// Those of one user's `groups` whose command came later than another, and has hardly run. It may be a
/// short one, and then the others lose little by letting it go first.
fn newcomers(known: &Knowledge, groups: &[GroupId]) -> BTreeSet<GroupId> {
    let mut commands: BTreeMap<Command, (Duration, f64)> = BTreeMap::new();
    for life in known.account.lives.values() {
        let (came, ran) = commands.entry(life.command).or_insert((life.arrived, 0.0));
        (*came, *ran) = (life.arrived.min(*came), *ran + life.seconds());
    }
    let of = |id: &GroupId| {
        commands.get(&Command::of(*id, &known.snapshot.groups[id])).copied().unwrap_or_default()
    };
    let first = groups.iter().map(|id| of(id).0).min().unwrap_or_default();
    let is_new = |id: &&GroupId| of(id).0 > first + CHECK_EVERY && of(id).1 < YOUTH.as_secs_f64();
    groups.iter().filter(is_new).copied().collect()
}

pub(crate) fn is_one_users(snapshot: &Snapshot, groups: &[GroupId]) -> bool {
    common(groups, |id| snapshot.groups[id].spec.user).is_some()
}

/// Weights say how their user wants time divided, and the thesis has its own lengths.
fn is_ordered(snapshot: &Snapshot, theirs: &[GroupId]) -> bool {
    let is_even = theirs.iter().all(|id| snapshot.groups[id].is_unweighted);
    snapshot.settings.listed_first && snapshot.settings.search == SearchMode::Auto && is_even
}

fn favour(newcomers: &BTreeSet<GroupId>, slots: &Partition, theirs: &[usize], shares: &mut [f64]) {
    let is_new = |at: &usize| slots[*at].iter().all(|id| newcomers.contains(id));
    let new: BTreeSet<usize> = theirs.iter().copied().filter(is_new).collect();
    let sum = |slots: &mut dyn Iterator<Item = &usize>| slots.map(|at| shares[*at]).sum::<f64>();
    let (ours, all) = (sum(&mut new.iter()), sum(&mut theirs.iter()));
    if ours > 0.0 {
        theirs.iter().for_each(|at| shares[*at] *= if new.contains(at) { all / ours } else { 0.0 });
    }
}
