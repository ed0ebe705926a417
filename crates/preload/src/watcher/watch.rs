//! What the watcher does: measures this process, tells its peers, and sizes its pools.

use fit::ledger::Seat;
use fit::patience::Patience;
use fit::share;
use fit::story::{Reason, Width};

use super::alarm;
use super::room::Room;
use super::usage::{LOOK_MICROS, Use, cpu_time_of_other_threads};
use crate::os::cpus::Cpus;
use crate::os::sys;
use crate::peers::ledger::{Ledger, Peers};
use crate::peers::limits::Limits;
use crate::pools::{controls, teller, workers};

/// A process that ends sooner than this pays for no look, and leaves no seat behind.
const FIRST_LOOK_MICROS: u64 = 2000;
/// The limits are read again after this many looks. If the process was idle throughout, the watcher rests.
const LOOKS: u32 = 40;
const IDLE_MICROS: u64 = 10_000;

/// What is kept from one look to the next, while the process is busy.
struct Watch {
    usage: Use,
    room: Room,
    peers: Peers,
    patience: Patience,
    /// The CPUs that it had at the last look, and the most threads that a pool of its could use.
    given: u32,
    reach: u32,
}

impl Watch {
    fn look(&mut self, limits: &Limits) {
        let (look, used, callers) = (self.usage.look(), self.usage.used(), self.usage.callers());
        let most = self.reach.max(callers).min(limits.widest().threads);
        let wish = share::wish(used, self.given, most);
        let (pid, job) = (sys::pid(), sys::process_group());
        let seat = Seat { at: look.now, place: limits.place(), pid, job, used, wish };
        self.peers.clear();
        Ledger::open(&teller::ledger()).inspect(|ledger| ledger.sit(seat, &mut self.peers));

        // Turns keep jobs apart, but not the processes of one job.
        let left_to_turns = teller::has_turns() && self.peers.used_by_job < share::WORTH_A_CPU;
        let ours = self.patience.width(self.room.look(&look, limits, &self.peers), left_to_turns);
        let for_a_team = if left_to_turns { limits.widest() } else { ours };
        let for_a_call = match (ours.threads / callers).max(1) {
            threads if threads < ours.threads => Width { threads, reason: Reason::Callers },
            _ => ours,
        };
        self.given = ours.threads;
        self.reach = controls::follow(for_a_team.threads, for_a_call).unwrap_or(self.reach);
        teller::tell();
    }
}

/// Follows the load until the process is idle. `None` if the watcher is to end instead.
fn follow(goes_on: fn() -> bool) -> Option<()> {
    let mut watch = Watch {
        usage: Use::NEW,
        room: Room::default(),
        peers: Peers::NONE,
        patience: Patience::default(),
        given: 1,
        reach: fit::settings::MOST_CPUS,
    };
    loop {
        let (mut limits, before) = (Limits::on(workers::cpus())?, cpu_time_of_other_threads()?);
        for _ in 0..LOOKS {
            // LLVM's OpenMP moves the first thread from CPU to CPU as it starts.
            let cpus = limits.cpus.with(Cpus::of(sys::pid()));
            if cpus != limits.cpus {
                limits = Limits::on(cpus)?;
            }
            watch.look(&limits);
            alarm::wait(LOOK_MICROS);
            goes_on().then_some(())?;
        }
        if cpu_time_of_other_threads()? < before + IDLE_MICROS {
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
