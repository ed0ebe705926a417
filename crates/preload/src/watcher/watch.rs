//! What the watcher does: measures this process, tells its peers, and sizes its pools.

use fit::ledger::Seat;
use fit::share;
use fit::story::{Reason, Width};

use super::alarm;
use super::room::{Look, Room};
use crate::os::cpus::Cpus;
use crate::os::sys;
use crate::peers::ledger::{Ledger, Peers};
use crate::peers::limits::Limits;
use crate::pools::{controls, teller, workers};

/// A process that ends sooner than this pays for no look, and leaves no seat behind.
const FIRST_LOOK_MICROS: u64 = 2000;
const LOOK_MICROS: u64 = 25_000;
/// The limits are read again after this many looks. If the process was idle throughout, the watcher rests.
const LOOKS: u32 = 40;
const IDLE_MICROS: u64 = 10_000;

fn cpu_time() -> u64 {
    sys::clock(sys::PROCESS_CLOCK).unwrap_or(0)
}

/// Measures this process's use of CPUs, in thousandths of one.
struct Use {
    workers: workers::Meter,
    last: Option<(u64, u64)>,
    /// Over each of the last four intervals, newest first: that of all its threads, and that of the
    /// program's own, which are those that can call a BLAS.
    all: [u32; 4],
    own: [u32; 4],
}

impl Use {
    /// Until it is measured, a process that has just begun to work counts as one busy thread.
    const NEW: Self =
        Self { workers: workers::Meter::NEW, last: None, all: [1000; 4], own: [0; 4] };

    fn look(&mut self) -> Look {
        let (by_workers, cpu_time, now) = (self.workers.spent(), cpu_time(), sys::now());
        if let Some((then, before)) = self.last.replace((now, cpu_time)) {
            let rate =
                |spent: u64| (spent * 1000 / now.saturating_sub(then).max(LOOK_MICROS)) as u32;
            let spent = cpu_time.saturating_sub(before);
            self.all = [rate(spent), self.all[0], self.all[1], self.all[2]];
            self.own =
                [rate(spent.saturating_sub(by_workers)), self.own[0], self.own[1], self.own[2]];
        }
        Look { now, cpu_time, used: self.all[0] }
    }

    fn used(&self) -> u32 {
        (self.all[0] + self.all[1]) / 2
    }

    fn callers(&self) -> u32 {
        (self.own.iter().sum::<u32>() / 4).saturating_sub(200).div_ceil(1000).max(1)
    }
}

/// Follows the load for as long as the process is busy, and `goes_on` says so.
fn follow(goes_on: fn() -> bool) -> Option<()> {
    let (mut usage, mut room, mut peers) = (Use::NEW, Room::default(), Peers::NONE);
    let (mut given, mut reach) = (1, fit::settings::MOST_CPUS);
    loop {
        let (mut limits, ledger) = (Limits::on(workers::cpus())?, teller::ledger());
        let before = cpu_time().saturating_sub(sys::clock(sys::THREAD_CLOCK)?);
        for _ in 0..LOOKS {
            // LLVM's OpenMP moves the first thread from CPU to CPU as it starts.
            let cpus = limits.cpus.with(Cpus::of(sys::pid()));
            if cpus != limits.cpus {
                limits = Limits::on(cpus)?;
            }
            let (look, callers) = (usage.look(), usage.callers());
            let most = reach.max(callers).min(limits.widest().threads);
            let wish = share::wish(usage.used(), given, most);
            let seat = Seat {
                at: look.now,
                place: limits.place(),
                pid: sys::pid(),
                job: sys::process_group(),
                used: usage.used(),
                wish,
            };
            peers.clear();
            Ledger::open(&ledger).inspect(|ledger| ledger.sit(seat, &mut peers));
            let ours = room.look(&look, &limits, &peers);
            let for_a_call = match (ours.threads / callers).max(1) {
                threads if threads < ours.threads => Width { threads, reason: Reason::Callers },
                _ => ours,
            };
            given = ours.threads;
            // Turns keep jobs apart, but not the processes of one job.
            let left_to_turns = teller::has_turns() && peers.used_by_job < share::WORTH_A_CPU;
            let for_a_team = if left_to_turns { limits.widest() } else { ours };
            reach = controls::follow(for_a_team.threads, for_a_call).unwrap_or(reach);
            teller::tell();
            alarm::wait(LOOK_MICROS);
            goes_on().then_some(())?;
        }
        if cpu_time().saturating_sub(sys::clock(sys::THREAD_CLOCK)?) < before + IDLE_MICROS {
            return Some(());
        }
    }
}

pub fn watch(goes_on: fn() -> bool) {
    if goes_on() {
        alarm::wait(FIRST_LOOK_MICROS);
    }
    while goes_on() && follow(goes_on).is_some() {
        // Its first call after a rest may be a long one, and then it is probably alone.
        controls::release();
        teller::tell();
        alarm::wait_for_work();
    }
}
