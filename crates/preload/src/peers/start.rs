//! Chooses the width of a runtime that can be sized only once, as it starts.
//!
//! The workers of a pool start together, and have no entries yet. So every process that has lately
//! loaded a runtime and is running counts as a peer too. A width that is too narrow lasts for the
//! life of the process, so a crowd counts only if it lasts.

use core::cell::Cell;

use fit::ledger::LoadEntry;
use fit::share::{self, Wish};
use fit::width_log::{Reason, Width};
use fit::{kernel, settings};

use super::budget;
use super::ledger::{Ledger, Peers};
use super::limits::{self, Limits};
use crate::os::file::{self, File, Path};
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
    /// In a job of a batch, its process group. Its share is its own, whatever other jobs run there.
    job: Option<u32>,
    /// The fewest threads that belonged to no peer, at any look that counted them.
    fewest_outside: Cell<u32>,
}

fn group_and_threads() -> Option<(u32, u32)> {
    kernel::group_and_threads(file::read(&[b"/proc/self/stat"], &mut [0; 1024])?)
}

impl Start<'_> {
    fn runs_here(&self, pid: u32) -> bool {
        let (file, mut buffer) =
            (File::open(&Path::of_process(pid, "stat"), File::READ), [0; 1024]);
        let Some(stat) = file.and_then(|file| file.read(&mut buffer)) else { return false };
        let group = || Some(kernel::group_and_threads(stat)?.0);
        kernel::running_on(stat).is_some_and(|cpu| self.limits.cpus.has(cpu))
            && (self.job.is_none() || self.job == group())
    }

    /// Our parent is left out. If it is running, it is most likely about to wait for us.
    fn peers(&self, running: u32) -> Peers {
        let (mut peers, family) = (Peers::NONE, [sys::pid(), sys::parent()]);
        let Some(ledger) = &self.ledger else { return peers };
        let (place, widest) = (self.limits.place(), self.limits.widest().threads);
        ledger.loads(sys::now(), |_, entry| {
            let counts = |entry: &LoadEntry| entry.place == place && !family.contains(&entry.pid);
            entry
                .filter(counts)
                .filter(|entry| sys::exists(entry.pid))
                .into_iter()
                .for_each(|entry| peers.add(entry));
        });
        // However many processes there are, only a few for each CPU are looked at.
        for pid in ledger.arrivals().take(16 + 2 * widest as usize) {
            if peers.wishes().len() as u32 >= running.min(widest) {
                break;
            }
            let is_new =
                !family.contains(&pid) && peers.wishes().iter().all(|wish| wish.pid != pid);
            if is_new && self.runs_here(pid) {
                peers.add(LoadEntry { pid, used: 1000, wish: widest, ..LoadEntry::default() });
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
        if self.with_outside {
            self.fewest_outside.update(|fewest| fewest.min(outside));
        }
        let budget = self.limits.cpus.count().saturating_sub(outside).min(widest.threads);
        let ours = Wish { pid: sys::pid(), cpus: widest.threads, serial: 0 };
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
    choose(limits, false)
}

/// The same for a team of OpenMP, which is calmed if it stays wide.
pub fn team_width(limits: &Limits) -> Width {
    choose(limits, environment::variable(settings::CALM) != Some(b"off"))
}

fn choose(limits: &Limits, can_be_calmed: bool) -> Width {
    let widest = limits.widest();
    if widest.threads == 1 || limits::runnable() == Some(1) {
        return widest;
    }
    let (ledger, before) = (Ledger::open(&environment::path(settings::LEDGER)), limits.times());
    let with_outside =
        before.as_ref().is_some_and(|times| times.machine_cpus == limits.cpus.count());
    let (group, threads) = group_and_threads().unzip();
    let job = group.filter(|_| budget::share().is_some());
    let mut start =
        Start { limits, ledger, with_outside: false, job, fewest_outside: u32::MAX.into() };
    let among_peers = start.look();
    let trusted = |ledger: &Ledger| ledger.has_lasting_crowd(limits.place(), sys::now());
    if among_peers.reason == Reason::Peers && start.ledger.as_ref().is_some_and(trusted) {
        return among_peers;
    }
    start.with_outside =
        with_outside && !budget::of_command().is_some_and(|it| it.is_share(&limits.cpus.0));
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
    if width.reason == Reason::Outside && can_be_calmed && limits.quota().is_none() {
        // Any of the process's other threads may be among them.
        let strangers = start.fewest_outside.get().saturating_sub(threads.unwrap_or(1) - 1);
        width.threads = width.threads.max(share::least_team(widest.threads, strangers));
    }
    width
}
