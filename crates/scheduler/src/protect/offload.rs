//! Charges each group for the work that is done on its behalf, and holds the total to its cap.

use std::collections::BTreeMap;

use types::{Cpus, GroupId, Sample};

use crate::input::spec::LEAST_CAP;

/// Seconds over which rates are averaged, and a debt is paid off.
const MEMORY: f64 = 2.0;
/// In seconds of its cap: the most that a group can owe, and can save up.
const MOST_DEBT: f64 = 10.0;
const MOST_CREDIT: f64 = 0.5;

/// In CPU-seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OffloadAccount {
    pub own: f64,
    pub offloaded: f64,
    recent_own: f64,
    recent_all: f64,
    recent_time: f64,
    debt: f64,
}

/// Each group's dedicated work, and its part of the shared work, in proportion to the dedicated.
/// Groups that share a helper and have no dedicated work divide it by their own CPU time.
pub(crate) fn charges(sample: &Sample) -> BTreeMap<GroupId, f64> {
    let dedicated =
        |id: &GroupId| sample.groups.get(id).and_then(|r| r.offloaded).unwrap_or_default();
    let own = |id: &GroupId| sample.groups.get(id).map(|reading| reading.cpu).unwrap_or_default();
    let mut charges: BTreeMap<GroupId, f64> =
        sample.groups.keys().map(|id| (*id, dedicated(id).as_secs_f64())).collect();
    for (named, time) in &sample.shared_work {
        let users: Vec<GroupId> =
            if named.is_empty() { charges.keys().copied().collect() } else { named.clone() };
        let by_own = !named.is_empty() && users.iter().all(|id| dedicated(id).is_zero());
        let weight =
            |id| if by_own { own(id).as_secs_f64().max(1e-9) } else { dedicated(id).as_secs_f64() };
        let all: f64 = users.iter().map(weight).sum();
        for id in users.iter().filter(|_| all > 0.0) {
            *charges.entry(*id).or_default() += time.as_secs_f64() * weight(id) / all;
        }
    }
    charges
}

impl OffloadAccount {
    pub fn add(&mut self, seconds: f64, own: f64, offloaded: f64, cap: Option<Cpus>) {
        let kept = (-seconds / MEMORY).exp();
        (self.own, self.offloaded) = (self.own + own, self.offloaded + offloaded);
        self.recent_own = self.recent_own * kept + own;
        self.recent_all = self.recent_all * kept + own + offloaded;
        self.recent_time = self.recent_time * kept + seconds;
        self.debt = cap.map_or(0.0, |Cpus(cap)| {
            (self.debt + own + offloaded - cap * seconds).clamp(-MOST_CREDIT * cap, MOST_DEBT * cap)
        });
    }

    /// What it has lately been charged, its own time included.
    pub fn rate(&self) -> Cpus {
        Cpus(if self.recent_time > 0.0 { self.recent_all / self.recent_time } else { 0.0 })
    }

    /// The cap on its own processes that brings the total to `cap`.
    pub fn own_cap(&self, Cpus(cap): Cpus) -> Cpus {
        let part = if self.recent_all > 0.0 { self.recent_own / self.recent_all } else { 1.0 };
        let allowance = cap - self.debt / MEMORY;
        // One that is well under its cap may have all that its helpers leave, for a burst.
        let own = match self.debt < -MOST_CREDIT * cap / 2.0 {
            true => (allowance - self.rate().0 * (1.0 - part)).max(allowance * part),
            false => allowance * part,
        };
        Cpus(own.clamp(LEAST_CAP, cap.max(LEAST_CAP)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use types::Reading;

    #[test]
    fn dedicated_work_of_4_and_6_and_shared_work_of_5_are_charged_as_6_and_9() {
        let mut sample = Sample::default();
        for (id, seconds) in [(1, 4), (2, 6), (3, 0)] {
            let reading: &mut Reading = sample.groups.entry(GroupId(id)).or_default();
            reading.offloaded = Some(Duration::from_secs(seconds));
        }
        sample.shared_work = vec![(vec![], Duration::from_secs(5))];
        assert_eq!(charges(&sample).into_values().collect::<Vec<_>>(), [6.0, 9.0, 0.0]);
    }

    #[test]
    fn a_group_that_idles_beside_a_busy_helper_keeps_the_rest_of_its_cap() {
        let (mut account, cap) = (OffloadAccount::default(), Cpus(2.0));
        (0..50).for_each(|_| account.add(1.0, 0.0, 0.5, Some(cap)));
        assert!(account.own_cap(cap).0 >= 1.5, "{:?}", account.own_cap(cap));
    }

    #[test]
    fn the_total_keeps_to_the_cap_however_much_is_offloaded() {
        for ratio in [0.0, 0.5, 2.0, 20.0] {
            let (mut account, cap) = (OffloadAccount::default(), Cpus(2.0));
            (0..50).for_each(|_| account.add(1.0, 0.0, 0.0, Some(cap)));
            for _ in 0..1000 {
                let own = account.own_cap(cap).0 * 0.3;
                account.add(0.3, own, own * ratio, Some(cap));
            }
            let rate = (account.own + account.offloaded) / 300.0;
            assert!((1.96..2.04).contains(&rate), "{ratio}: {rate}");
        }
    }
}
