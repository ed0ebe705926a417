//! Chooses the width of a runtime that can be sized only once, as it starts.
//!
//! The workers of a pool start together, and have no seats yet. So every process that has lately
//! loaded a runtime and is running counts as a peer too. A width that is too narrow lasts for the
//! life of the process, so a crowd counts only if it lasts.

use fit::kernel;
use fit::ledger::Seat;
use fit::settings;
use fit::share::{self, Wish};
use fit::story::{Reason, Width};

use super::ledger::{Ledger, Peers};
use super::limits::{self, Limits};
use crate::os::file::{File, Path};
use crate::os::{environment, sys};

/// A crowd must last through this many looks, this far apart.
const LOOKS: u32 = 10;
const LOOK_MICROS: u64 = 2000;

struct Start<'a> {
    limits: &'a Limits,
    ledger: Option<Ledger>,
    /// Whether threads that belong to no peer count. The kernel tells only how many the whole machine
    /// has, so they do not if we have only a part of it.
    with_outside: bool,
}

impl Start<'_> {
    fn runs_here(&self, pid: u32) -> bool {
        let file = File::open(&Path::of_process(pid, "stat"), File::READ);
        let cpu = file.and_then(|file| kernel::running_on(file.read(&mut [0; 1024])?));
        cpu.is_some_and(|cpu| self.limits.cpus.has(cpu))
    }

    /// Our parent is left out. If it is running, it is most likely about to wait for us.
    fn peers(&self, running: u32) -> Peers {
        let (mut peers, family) = (Peers::NONE, [sys::pid(), sys::parent()]);
        let Some(ledger) = &self.ledger else { return peers };
        let (place, widest) = (self.limits.place(), self.limits.widest().threads);
        ledger.seats(sys::now(), |_, seat| {
            let counts = |seat: &Seat| seat.place == place && !family.contains(&seat.pid);
            seat.filter(counts)
                .filter(|seat| sys::exists(seat.pid))
                .into_iter()
                .for_each(|seat| peers.add(seat));
        });
        // However many processes there are, only a few for each CPU are looked at.
        for pid in ledger.arrivals().take(16 + 2 * widest as usize) {
            if peers.wishes().len() as u32 >= running.min(widest) {
                break;
            }
            let is_new =
                !family.contains(&pid) && peers.wishes().iter().all(|wish| wish.pid != pid);
            if is_new && self.runs_here(pid) {
                peers.add(Seat { pid, used: 1000, wish: widest, ..Seat::default() });
            }
        }
        peers
    }

    fn look(&self) -> Width {
        let widest = self.limits.widest();
        let running = limits::runnable().map(|all| all - 1);
        if running == Some(0) {
            return widest;
        }
        let peers = self.peers(running.unwrap_or(u32::MAX));
        let known = share::cpus_for(peers.used).max(peers.wishes().len() as u32);
        let outside = running.filter(|_| self.with_outside).unwrap_or(0).saturating_sub(known);
        let budget = self.limits.cpus.count().saturating_sub(outside).min(widest.threads);
        let ours = Wish { pid: sys::pid(), cpus: widest.threads };
        match share::share(budget, ours, peers.wishes()) {
            threads if threads == widest.threads => widest,
            threads if peers.wishes().is_empty() => Width { threads, reason: Reason::Outside },
            threads => Width { threads, reason: Reason::Peers },
        }
    }

    /// The greatest width that two looks in a row allow.
    fn lasting(&self, first: Width) -> Width {
        let (mut best, mut last) = (first, first);
        for _ in 1..LOOKS {
            // Workers that slept here would not see each other.
            let until = sys::now() + LOOK_MICROS;
            while (until - LOOK_MICROS..until).contains(&sys::now()) && until > LOOK_MICROS {
                sys::yield_cpu();
            }
            let next = self.look();
            let both = core::cmp::min_by_key(last, next, |width| width.threads);
            (best, last) = (core::cmp::max_by_key(best, both, |width| width.threads), next);
            if best == self.limits.widest() {
                break;
            }
        }
        best
    }
}

pub fn width(limits: &Limits) -> Width {
    let widest = limits.widest();
    if widest.threads == 1 || limits::runnable() == Some(1) {
        return widest;
    }
    let (ledger, before) = (Ledger::open(&environment::path(settings::LEDGER)), limits.times());
    let with_outside =
        before.as_ref().is_some_and(|times| times.machine_cpus == limits.cpus.count());
    let mut start = Start { limits, ledger, with_outside: false };
    let among_peers = start.look();
    let trusted = |ledger: &Ledger| ledger.has_lasting_crowd(limits.place(), sys::now());
    if among_peers.reason == Reason::Peers && start.ledger.as_ref().is_some_and(trusted) {
        return among_peers;
    }
    start.with_outside = with_outside;
    let first = start.look();
    let mut width = if first == widest { first } else { start.lasting(first) };
    if let Some(ledger) = start.ledger.as_ref().filter(|_| width.reason == Reason::Peers) {
        ledger.note_lasting_crowd(limits.place(), sys::now());
    }
    // Work of low priority makes way for us, and the count of threads does not tell it from the rest.
    let nice_ran = || before.zip(limits.times()).is_some_and(|(then, now)| now.nice > then.nice);
    if width.reason == Reason::Outside && !sys::is_nice() && nice_ran() {
        width = widest;
    }
    width
}
