//! Divides CPUs equally among the processes that can use them.
//!
//! Each process makes this calculation by itself, from the same ledger, so nobody waits for anybody.
//! CPU use is counted in thousandths of a CPU.

/// Use below this much of a CPU is not worth setting a CPU aside for.
pub const WORTH_A_CPU: u32 = 400;

/// The CPUs to set aside for this much use.
pub fn cpus_for(used: u32) -> u32 {
    used.saturating_add(1000 - WORTH_A_CPU) / 1000
}

/// A busy process's wish for CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Wish {
    /// CPUs that do not divide equally go to the lowest.
    pub pid: u32,
    /// The most that it could use.
    pub cpus: u32,
}

/// What a process wishes for. If it fills most of what it was `given`, it could probably use the
/// `most` threads that it has. Otherwise the rest is better given to others.
pub fn wish(used: u32, given: u32, most: u32) -> u32 {
    if used >= given.min(most) * 700 {
        most
    } else {
        used.saturating_sub(250).div_ceil(1000).max(1)
    }
}

/// The CPUs that `ours` gets from the `budget`. It is never less than one.
pub fn share(budget: u32, ours: Wish, others: &[Wish]) -> u32 {
    let needed_for =
        |level: u32| -> u32 { others.iter().chain([&ours]).map(|wish| wish.cpus.min(level)).sum() };
    let level = (1..=ours.cpus).take_while(|level| needed_for(*level) <= budget).last();
    let Some(level) = level else { return 1 };
    let ahead = others.iter().filter(|other| other.cpus > level && other.pid < ours.pid).count();
    (level + u32::from(budget - needed_for(level) > ahead as u32)).min(ours.cpus)
}

/// The fewest threads that a team may be narrowed to, from a thread for each of its `cpus`, beside this many
/// busy threads of strangers. Linux shares the CPUs by thread, so a smaller team hands its part to them. It
/// keeps at least two thirds of that.
pub fn least_team(cpus: u32, strangers: u32) -> u32 {
    let [all, strangers] = [cpus, strangers].map(u64::from);
    let keeps_enough = |team: u64| 3 * team * (all + strangers) >= 2 * all * (team + strangers);
    (1..cpus).find(|team| keeps_enough((*team).into())).unwrap_or(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(budget: u32, wishes: &[u32]) -> Vec<u32> {
        let all: Vec<Wish> = (0..).zip(wishes).map(|(pid, &cpus)| Wish { pid, cpus }).collect();
        let others = |ours: &Wish| all.iter().copied().filter(|w| w != ours).collect::<Vec<_>>();
        all.iter().map(|ours| share(budget, *ours, &others(ours))).collect()
    }

    #[test]
    fn what_one_cannot_use_goes_to_the_others() {
        assert_eq!(shares(8, &[8, 8, 8]), [3, 3, 2]);
        assert_eq!(shares(8, &[1, 8, 8]), [1, 4, 3]);
        assert_eq!(shares(2, &[2, 2, 2]), [1, 1, 1]);
        assert_eq!(shares(0, &[2]), [1]);
    }

    #[test]
    fn shares_add_up_to_the_budget_for_every_small_case() {
        for case in 0..9u32.pow(4) {
            let wishes = [1, 9, 81, 729].map(|place| case / place % 9 + 1);
            for budget in 4..20 {
                let given = shares(budget, &wishes);
                assert_eq!(given.iter().sum::<u32>(), budget.min(wishes.iter().sum()));
                let most = given.iter().max().unwrap();
                assert!(
                    given.iter().zip(wishes).all(|(got, wish)| *got == wish || got + 1 >= *most)
                );
            }
        }
    }

    #[test]
    fn a_team_keeps_most_of_its_part_beside_strangers() {
        let least = [(2, 1), (2, 2), (2, 3), (64, 4), (64, 64), (64, 6400)];
        assert_eq!(least.map(|(cpus, others)| least_team(cpus, others)), [1, 1, 2, 7, 32, 43]);
    }

    #[test]
    fn only_a_process_that_fills_its_share_wishes_for_more() {
        assert_eq!(
            [wish(3900, 4, 8), wish(1000, 4, 8), wish(950, 1, 8), wish(10, 4, 8)],
            [8, 1, 8, 1]
        );
    }
}
