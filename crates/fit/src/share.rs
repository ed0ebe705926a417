//! Divides CPUs among the processes that can use them.
//!
//! Each has one, and each further CPU goes to the process that it speeds up by the largest part, by Amdahl's
//! law. So processes that scale alike get equal shares.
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
    /// Of two that would gain alike by a CPU, the lower gets it.
    pub pid: u32,
    /// The most that it could use.
    pub cpus: u32,
    /// The thousandths of its work that only one thread can do.
    pub serial: u32,
}

impl Wish {
    /// Orders its claims to a first CPU, a second and so on among those of others. The `nth` speeds it up by one
    /// part in so many thousandths.
    fn rank(self, nth: u32) -> (u64, u32) {
        let (nth, serial) = (u64::from(nth), u64::from(self.serial.min(999)));
        let parallel = 1000 - serial;
        ((nth - 1) * (serial * nth + parallel) * 1000 / parallel, self.pid)
    }
}

/// The greatest number up to `most` that `holds`, or zero. It must hold for all smaller ones too.
fn greatest(most: u32, holds: impl Fn(u32) -> bool) -> u32 {
    let bits = (0..u32::BITS - most.leading_zeros()).rev();
    bits.fold(0, |found, bit| {
        let more = found | 1 << bit;
        if more <= most && holds(more) { more } else { found }
    })
}

/// The serial part of a process's work, in thousandths, if each call of its pool had `width` threads. Its threads
/// have `used` so much in all, and its `own`, which call the pool, so much. One thread shows nothing, and counts as none.
pub fn serial_part(used: u32, own: u32, width: u32) -> u32 {
    let [used, own, width] = [used, own, width].map(u64::from);
    let part =
        (1000 * (own * width).saturating_sub(used)).checked_div(used * width.saturating_sub(1));
    part.unwrap_or(0).min(1000) as u32
}

/// What a process wishes for. If it fills most of what it was `given`, or its pool does real work beside its
/// `own` threads, it could probably use the `most` threads that it has. Otherwise the rest is better given to others.
pub fn wish(used: u32, own: u32, given: u32, most: u32) -> u32 {
    if used >= given.min(most) * 700 || used >= own + 1000 {
        most
    } else {
        used.saturating_sub(250).div_ceil(1000).max(1)
    }
}

/// The CPUs that `ours` gets from the `budget`. It is never less than one.
pub fn share(budget: u32, ours: Wish, others: &[Wish]) -> u32 {
    let fits = |count: u32| {
        let ahead = |other: &Wish| greatest(other.cpus, |nth| other.rank(nth) < ours.rank(count));
        count + others.iter().map(ahead).sum::<u32>() <= budget
    };
    greatest(ours.cpus, fits).max(1)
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
        let all = (0..).zip(wishes).map(|(pid, &cpus)| Wish { pid, cpus, serial: 0 });
        divide(budget, &Vec::from_iter(all))
    }

    fn divide(budget: u32, all: &[Wish]) -> Vec<u32> {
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
            [(3900, 4), (1000, 4), (950, 1), (10, 4)].map(|(used, given)| wish(
                used,
                used.min(1000),
                given,
                8
            )),
            [8, 1, 8, 1]
        );
    }

    /// Each process obeys Amdahl's law, and is measured at the width that it was last given.
    fn settle(budget: u32, serial_parts: &[f64]) -> Vec<u32> {
        let mut widths = vec![1; serial_parts.len()];
        for _ in 0..10 {
            let measure = |(pid, (serial, width)): (u32, (&f64, &u32))| {
                let used = (1000.0 / (serial + (1.0 - serial) / f64::from(*width))).round() as u32;
                let cpus = wish(used, 1000, *width, budget);
                Wish { pid, cpus, serial: serial_part(used, 1000, *width) }
            };
            let wishes = (0..).zip(serial_parts.iter().zip(&widths)).map(measure);
            widths = divide(budget, &Vec::from_iter(wishes));
        }
        widths
    }

    #[test]
    fn spare_cpus_go_to_whoever_gains_by_them() {
        assert_eq!(settle(64, &[0.05, 0.05]), [32, 32]);
        assert_eq!(settle(64, &[0.05, 0.0]), [21, 43]);
        assert_eq!(settle(16, &[0.0, 0.3, 0.0]), [7, 3, 6]);
    }
}
