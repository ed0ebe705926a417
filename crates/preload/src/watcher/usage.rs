//! Measures this process's use of CPUs.

use crate::os::{file, sys};
use crate::pools::workers::{self, Spent};

pub const LOOK_MICROS: u64 = 25_000;

fn cpu_time() -> u64 {
    sys::clock(sys::PROCESS_CLOCK).unwrap_or(0)
}

/// This process at one look.
pub struct Look {
    pub now: u64,
    /// All its CPU time so far, in microseconds.
    pub cpu_time: u64,
    /// What it has used since the last look, without the watcher, in thousandths of a CPU.
    pub used: u32,
    /// Whether OpenMP's threads have run since the last look.
    pub team_has_run: bool,
    /// How many threads of all the pools have.
    pub active: u32,
}

/// Use is counted in thousandths of a CPU.
pub struct Use {
    workers: workers::Meter,
    last: Option<(u64, u64)>,
    /// Over each of the last four intervals, newest first: that of all its threads, and that of the
    /// program's own, which are those that can call a BLAS.
    all: [u32; 4],
    own: [u32; 4],
}

impl Use {
    /// Until it is measured, a process that has just begun to work counts as one busy thread.
    pub const NEW: Self =
        Self { workers: workers::Meter::NEW, last: None, all: [1000; 4], own: [0; 4] };

    pub fn look(&mut self) -> Look {
        let (Spent { team, blas, active }, cpu_time, now) =
            (self.workers.spent(), cpu_time(), sys::now());
        let programs = cpu_time.saturating_sub(sys::clock(sys::THREAD_CLOCK).unwrap_or(0));
        if let Some((then, before)) = self.last.replace((now, programs)) {
            let rate =
                |spent: u64| (spent * 1000 / now.saturating_sub(then).max(LOOK_MICROS / 2)) as u32;
            let spent = programs.saturating_sub(before);
            self.all = [rate(spent), self.all[0], self.all[1], self.all[2]];
            self.own =
                [rate(spent.saturating_sub(team + blas)), self.own[0], self.own[1], self.own[2]];
        }
        Look { now, cpu_time, used: self.all[0], team_has_run: team > 0, active }
    }

    pub fn used(&self) -> u32 {
        (self.all[0] + self.all[1]) / 2
    }

    /// The part of that which the program's own threads have used.
    pub fn own(&self) -> u32 {
        (self.own[0] + self.own[1]) / 2
    }

    /// How many of the program's own threads are busy. A fifth of a CPU is allowed for noise.
    pub fn callers(&self) -> u32 {
        (self.own.iter().sum::<u32>() / 4).saturating_sub(200).div_ceil(1000).max(1)
    }
}

/// The process's CPU time without the calling thread's, in microseconds.
pub fn cpu_time_of_other_threads() -> Option<u64> {
    Some(cpu_time().saturating_sub(sys::clock(sys::THREAD_CLOCK)?))
}

/// What the first thread has done: the microseconds that it has run and has waited for a CPU, and its runs.
pub fn first_threads_times() -> Option<[u64; 3]> {
    let mut buffer = [0; 64];
    let text = file::read(&[b"/proc/self/schedstat"], &mut buffer)?;
    let mut numbers = text.split(|byte| *byte == b' ').map(fit::kernel::number);
    Some([numbers.next()?? / 1000, numbers.next()?? / 1000, numbers.next()??])
}
