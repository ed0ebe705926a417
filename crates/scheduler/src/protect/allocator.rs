//! The arbiter's half that divides CPUs, caps and cache ways. Policies state claims, and this one
//! function answers them all, whatever their order. Reservations come first, then the pen, then
//! what latency-critical groups ask beyond their reservations. No set is ever empty.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use types::{Core, CpuSet, Cpus, GroupId, Share, Topology, Ways};

/// The ways that are always left to the groups that have none of their own.
pub(crate) const COMMON_WAYS: u32 = 2;

/// In the order in which they are served.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Want {
    /// This many CPUs, in whole cores, and no others.
    Reserve(u32),
    /// A place in the pen: one core, which only such groups use.
    Pen,
    /// This many more cores, which others must leave.
    Cores(u32),
    /// To keep to these of the common CPUs.
    Within(CpuSet),
    /// Cache ways that it cannot do without.
    NeedWays(u32),
    Ways(u32),
    /// In thousandths of a CPU.
    Cap(u32),
    Yield,
    Secret,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Claim {
    pub want: Want,
    pub group: GroupId,
    pub reason: &'static str,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Allotment {
    pub shares: BTreeMap<GroupId, Share>,
    /// The CPUs that are nobody's own.
    pub pool: CpuSet,
    pub penned: BTreeSet<GroupId>,
    pub common_ways: Option<u64>,
    /// The groups that got less than they reserved or need, and of what.
    pub short: BTreeMap<GroupId, &'static str>,
}

/// What there is to divide.
pub(crate) struct Stock<'a> {
    pub cpus: &'a CpuSet,
    pub topology: &'a Topology,
    pub system_cpus: u32,
}

impl Stock<'_> {
    /// The whole cores that may be given away. The lowest are kept for the system.
    pub fn spare_cores(&self) -> Vec<Core> {
        let mut cores = self.topology.whole_cores(self.cpus);
        let mut kept = self.cpus.len() - size(&cores);
        cores.retain(|core| {
            let spare = kept >= self.system_cpus.max(1) as usize;
            kept += core.cpus.len();
            spare
        });
        cores
    }

    pub fn allot(
        &self,
        groups: impl Iterator<Item = GroupId>,
        claims: &BTreeSet<Claim>,
        before: &Allotment,
    ) -> Allotment {
        let mut out = Allotment::default();
        let (owned, pen) = self.divide_cores(claims, before, &mut out);
        let taken: CpuSet = owned.values().chain([&pen]).flat_map(CpuSet::iter).collect();
        out.pool = self.cpus.without(&taken);
        for group in groups.filter(|_| !taken.is_empty()) {
            let share = out.shares.entry(group).or_default();
            (share.cpus, share.floats) = (Some(out.pool.clone()), true);
        }
        let mut reserved = BTreeSet::new();
        for Claim { want, group, reason } in claims {
            let share = out.shares.entry(*group).or_default();
            share.reasons.insert((*reason).into());
            share.own_cpus = owned.get(group).cloned();
            match (want, &share.own_cpus) {
                (Want::Reserve(_), Some(own)) => {
                    (share.cpus, share.floats) = (Some(own.clone()), false);
                    reserved.insert(*group);
                }
                (Want::Pen, None) if !pen.is_empty() => {
                    (share.cpus, share.floats) = (Some(pen.clone()), false);
                    out.penned.insert(*group);
                }
                (Want::Cores(_), Some(own)) if !reserved.contains(group) => {
                    share.cpus = Some(own.iter().chain(out.pool.iter()).collect());
                }
                (Want::Within(wanted), None) if !out.penned.contains(group) => {
                    let within = share.cpus.as_ref().unwrap_or(&out.pool).and(wanted);
                    if !within.is_empty() {
                        (share.cpus, share.floats) = (Some(within), false);
                    }
                }
                (Want::Cap(thousandths), _) => {
                    share.cap.get_or_insert(Cpus(f64::from(*thousandths) / 1000.0));
                }
                (Want::Yield, _) => share.yields = true,
                (Want::Secret, _) => share.secret = true,
                _ => {}
            }
        }
        for share in out.shares.values_mut().filter(|share| share.reasons.is_empty()) {
            share.reasons.insert("other groups have cores of their own".into());
        }
        divide_ways(self.topology.ways.unwrap_or_default(), claims, &mut out);
        out
    }

    /// Each group's own CPUs, and the pen's.
    fn divide_cores(
        &self,
        claims: &BTreeSet<Claim>,
        before: &Allotment,
        out: &mut Allotment,
    ) -> (BTreeMap<GroupId, CpuSet>, CpuSet) {
        let (mut free, mut owned) = (self.spare_cores(), BTreeMap::<GroupId, Vec<Core>>::new());
        let had = |group: &GroupId, core: &Core| {
            let own = before.shares.get(group).and_then(|share| share.own_cpus.as_ref());
            own.is_some_and(|own| own.shared(&core.cpus) > 0)
        };
        // All keep what they have before anyone gets more, so that no arrival moves a service.
        for keeping in [true, false] {
            for Claim { want, group, .. } in claims {
                let Want::Reserve(cpus) = *want else { break };
                let own = owned.entry(*group).or_default();
                while let Some(need) = (cpus as usize).checked_sub(size(own)).filter(|n| *n > 0) {
                    let kept = || free.iter().rposition(|core| had(group, core));
                    let Some(at) = (if keeping { kept() } else { choose(&free, own, need) }) else {
                        out.short.extend((!keeping).then_some((*group, "cores")));
                        break;
                    };
                    own.push(free.remove(at));
                }
            }
        }
        let homeless = |group| owned.get(group).is_none_or(Vec::is_empty);
        let penned = claims.iter().any(|claim| claim.want == Want::Pen && homeless(&claim.group));
        // The pen goes to a cache on which nobody has cores, if there is one.
        let quiet = |core: &Core| owned.values().flatten().all(|other| other.cache != core.cache);
        let pen = (0..free.len()).max_by_key(|&at| quiet(&free[at])).filter(|_| penned);
        let pen = pen.map(|at| free.remove(at).cpus).unwrap_or_default();
        // Services take a core each in turn, and each its old ones first.
        let wanted = claims.iter().filter_map(|claim| match claim.want {
            Want::Cores(cores) => Some((claim.group, cores as usize)),
            _ => None,
        });
        let mut turns: Vec<(usize, GroupId, usize)> = wanted
            .flat_map(|(group, cores)| (0..cores).map(move |turn| (turn, group, cores - turn)))
            .collect();
        turns.sort();
        turns.truncate(free.len());
        for keeping in [true, false] {
            turns.retain(|(_, group, left)| {
                let own = owned.entry(*group).or_default();
                let kept = || free.iter().rposition(|core| had(group, core));
                let at = if keeping { kept() } else { choose(&free, own, *left) };
                own.extend(at.map(|at| free.remove(at)));
                at.is_none()
            });
        }
        let cpus = |cores: Vec<Core>| cores.iter().flat_map(|core| core.cpus.iter()).collect();
        let owned = owned.into_iter().filter(|(_, cores)| !cores.is_empty());
        (owned.map(|(group, cores)| (group, cpus(cores))).collect(), pen)
    }
}

fn size(cores: &[Core]) -> usize {
    cores.iter().map(|core| core.cpus.len()).sum()
}

/// The next core for a group that needs this many more CPUs: on a cache that it has already, or
/// else on the fullest one that has room for them all, or else on the emptiest.
fn choose(free: &[Core], own: &[Core], need: usize) -> Option<usize> {
    let mut room: BTreeMap<u32, usize> = BTreeMap::new();
    free.iter().for_each(|core| *room.entry(core.cache).or_default() += core.cpus.len());
    (0..free.len()).max_by_key(|&at| {
        let (cache, room) = (free[at].cache, room[&free[at].cache]);
        (own.iter().any(|core| core.cache == cache), room.min(need), Reverse(room))
    })
}

/// How many ways stay common at least, and whether they are the top ones. They include all that devices share.
pub(crate) fn common_run(ways: Ways) -> (u32, bool) {
    let from_bottom = u64::BITS - ways.shareable.leading_zeros();
    let from_top = ways.count.saturating_sub(ways.shareable.trailing_zeros());
    (COMMON_WAYS.max(ways.least).max(from_bottom.min(from_top)), from_top < from_bottom)
}

/// Masks are runs of ways, taken from the end that is not common.
fn divide_ways(ways: Ways, claims: &BTreeSet<Claim>, out: &mut Allotment) {
    let (common, on_top) = common_run(ways);
    let mask = |from: u32, count: u32| {
        let from = if on_top { ways.count.min(64) - from - count } else { from };
        (((1_u128 << count) - 1) << from) as u64
    };
    let mut wanted: Vec<(GroupId, u32)> = Vec::new();
    let mut left = ways.count.min(64);
    for Claim { want, group, .. } in claims {
        let (Want::NeedWays(count) | Want::Ways(count)) = *want else { continue };
        let spare = left.saturating_sub(common);
        let known = wanted.iter().position(|(other, _)| other == group);
        let least = if known.is_some() { 1 } else { ways.least.max(1) };
        let given = count.max(least).min(spare);
        match known {
            _ if given < least || known.is_none() && wanted.len() >= ways.masks as usize => {
                out.short
                    .extend(matches!(want, Want::NeedWays(_)).then_some((*group, "cache ways")));
                continue;
            }
            Some(at) => wanted[at].1 += given,
            None => wanted.push((*group, given)),
        }
        left -= given;
    }
    out.common_ways = (!wanted.is_empty()).then(|| mask(0, left));
    for (group, count) in wanted.into_iter().rev() {
        out.shares.entry(group).or_default().ways = Some(mask(left, count));
        left += count;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Sibling CPUs are numbered far apart, as on Intel's servers.
    fn topology(caches: u32, cores: u32, threads: u32) -> Topology {
        let all = caches * cores;
        let core = |n| Core::new((0..threads).map(|thread| thread * all + n).collect(), n / cores);
        Topology { cores: (0..all).map(core).collect(), ways: None }
    }

    fn allot(stock: &Stock, claims: &[(u64, Want)], before: &Allotment) -> Allotment {
        let claim = |(group, want): &(u64, Want)| Claim {
            want: want.clone(),
            group: GroupId(*group),
            reason: "",
        };
        stock.allot((0..6).map(GroupId), &claims.iter().map(claim).collect(), before)
    }

    #[test]
    fn a_reservation_stays_on_one_cache_and_where_it_is() {
        let stock =
            Stock { cpus: &(0..16).collect(), topology: &topology(2, 4, 2), system_cpus: 1 };
        let own =
            |all: &Allotment, group| all.shares[&GroupId(group)].cpus.clone().unwrap().to_string();
        let first = allot(&stock, &[(3, Want::Reserve(3))], &Allotment::default());
        assert_eq!([own(&first, 3), own(&first, 0)], ["2-3,10-11", "0-1,4-9,12-15"]);
        let second = allot(&stock, &[(3, Want::Reserve(3)), (1, Want::Reserve(6))], &first);
        assert_eq!([own(&second, 3), own(&second, 1)], ["2-3,10-11", "5-7,13-15"]);
        let third = allot(&stock, &[(1, Want::Reserve(6)), (2, Want::Reserve(9))], &second);
        assert_eq!((own(&third, 1), own(&third, 0)), (own(&second, 1), "0,8".into()));
        assert_eq!(third.short, [(GroupId(2), "cores")].into());
    }

    #[test]
    fn one_service_cannot_take_all_of_anothers_cores() {
        let stock = Stock { cpus: &(0..7).collect(), topology: &topology(1, 7, 1), system_cpus: 1 };
        let first =
            allot(&stock, &[(1, Want::Cores(2)), (2, Want::Cores(2))], &Allotment::default());
        let second = allot(&stock, &[(1, Want::Cores(6)), (2, Want::Cores(2))], &first);
        let own = |all: &Allotment, group| all.shares[&GroupId(group)].own_cpus.clone().unwrap();
        assert_eq!((own(&second, 1).len(), own(&second, 2)), (4, own(&first, 2)));
    }

    fn want() -> impl Strategy<Value = Want> {
        prop_oneof![
            (1..12_u32).prop_map(Want::Reserve),
            Just(Want::Pen),
            (1..6_u32).prop_map(Want::Cores),
            prop::collection::vec(0..24_u32, 0..8)
                .prop_map(|cpus| Want::Within(cpus.into_iter().collect())),
            (1..8_u32).prop_map(Want::NeedWays),
            (1..8_u32).prop_map(Want::Ways),
            (10..4000_u32).prop_map(Want::Cap),
            Just(Want::Yield),
            Just(Want::Secret),
        ]
    }

    fn check(stock: &Stock, claims: &[(u64, Want)], all: &Allotment) {
        let ways = stock.topology.ways.unwrap_or_default();
        assert!(all.pool.len() >= (stock.system_cpus as usize).min(stock.cpus.len()));
        for (id, share) in &all.shares {
            let cpus = share.cpus.as_ref().unwrap_or(stock.cpus);
            assert!(!cpus.is_empty() && cpus.is_within(stock.cpus));
            let own = share.own_cpus.clone().unwrap_or_default();
            let whole = |core: &Core| [0, core.cpus.len()].contains(&core.cpus.shared(&own));
            assert!(own.is_within(cpus) && stock.topology.cores.iter().all(whole));
            for other in (0..6).map(GroupId).filter(|other| other != id) {
                let theirs = all.shares.get(&other).and_then(|share| share.cpus.as_ref());
                let theirs = theirs.unwrap_or(stock.cpus);
                assert_eq!(own.shared(theirs), 0);
                assert!(
                    !all.penned.contains(id)
                        || all.penned.contains(&other)
                        || cpus.shared(theirs) == 0
                );
            }
            let ours = || claims.iter().filter(|(group, _)| *group == id.0).map(|(_, want)| want);
            let caps =
                ours().filter_map(|want| if let Want::Cap(cap) = want { Some(*cap) } else { None });
            assert_eq!(share.cap, caps.min().map(|cap| Cpus(f64::from(cap) / 1000.0)));
            let unmet =
                |want: &Want| matches!(want, Want::Reserve(cpus) if own.len() < *cpus as usize);
            assert!(!ours().any(unmet) || all.short.contains_key(id));
        }
        let masks: Vec<u64> =
            all.shares.values().filter_map(|share| share.ways).chain(all.common_ways).collect();
        assert!(masks.len() <= ways.masks as usize + 1);
        for mask in &masks {
            assert!(mask.count_ones() >= ways.least.max(1));
            assert_eq!(mask.count_ones() + mask.leading_zeros() + mask.trailing_zeros(), 64);
        }
        assert!(
            all.shares.values().filter_map(|share| share.ways).all(|own| own & ways.shareable == 0)
        );
        if !masks.is_empty() {
            assert_eq!(masks.iter().sum::<u64>(), (1 << ways.count) - 1);
            assert_eq!(masks.iter().map(|mask| mask.count_ones()).sum::<u32>(), ways.count);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default() })]

        #[test]
        fn sets_are_never_empty_or_shared_and_masks_are_valid_in_any_order(
            (caches, cores, threads, system_cpus) in (1..4_u32, 1..5_u32, 1..3_u32, 1..4_u32),
            (count, least, masks, io) in (0..21_u32, 0..3_u32, 0..5_u32, 0..3_usize),
            rounds in prop::collection::vec((
                prop::collection::vec(1..24_u32, 0..4),
                prop::collection::vec((0..6_u64, want()), 0..12)
                    .prop_flat_map(|claims| (Just(claims.clone()), Just(claims).prop_shuffle())),
            ), 1..4),
        ) {
            let mut topology = topology(caches, cores, threads);
            let ways = topology.ways.insert(Ways::default());
            (ways.count, ways.least, ways.masks) = (count, least, masks);
            ways.shareable = [0, 3, 3 << count.saturating_sub(2)][io] & ((1 << count) - 1);
            let mut before = Allotment::default();
            for (barred, (claims, shuffled)) in rounds {
                let cpus = (0..caches * cores * threads).filter(|cpu| !barred.contains(cpu)).collect();
                let stock = Stock { cpus: &cpus, topology: &topology, system_cpus };
                let all = allot(&stock, &claims, &before);
                check(&stock, &claims, &all);
                prop_assert_eq!(&all, &allot(&stock, &shuffled, &before));
                before = all;
            }
        }
    }
}
