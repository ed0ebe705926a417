//! What the watcher does: measures this process, sizes its pools, and sets how they wait.

use fit::ledger::LoadEntry;
use fit::share;
use fit::width_log::{Reason, Width};

use super::alarm;
use super::room::Room;
use super::shortage::{Pinning, Shortage, Squeeze};
use super::usage::{LOOK_MICROS, Look, Use, cpu_time_of_other_threads};
use crate::os::cpus::Cpus;
use crate::os::sys;
use crate::peers::lease;
use crate::peers::ledger::{Ledger, Peers};
use crate::peers::limits::Limits;
use crate::pools::loaded::Waits;
use crate::pools::placement::{self, Wanted};
use crate::pools::reporter::{self, Settings};
use crate::pools::{controls, torch, workers};

/// A process that ends sooner than this pays for no look, and leaves no entry behind.
const FIRST_LOOK_MICROS: u64 = 2000;
/// The limits are read again after this many looks. If the process was idle throughout, the watcher rests.
const LOOKS: u32 = 40;
const IDLE_MICROS: u64 = 10_000;
/// A process that gets under this many thousandths of a CPU is looked at only as it uses CPU time.
const STARVED: u32 = 100;

/// What is kept from one look to the next, while the process is busy.
struct LoadFollower {
    usage: Use,
    room: Room,
    shortage: Shortage,
    pinning: Pinning,
    squeeze: Squeeze,
    peers: Peers,
    /// The CPUs that it had at the last look, and the most threads that a pool of its could use.
    given: u32,
    reach: u32,
    /// The thousandths of its recent work that only one thread could do.
    serial: u32,
    is_placed: bool,
    /// Its CPUs when it was last not placed.
    own_cpus: Cpus,
}

impl LoadFollower {
    /// With `has_turns`, the daemon gives the process all its CPUs whenever it runs.
    fn fit(&mut self, look: &Look, limits: &Limits, settings: &Settings, has_turns: bool) {
        let (used, callers) = (self.usage.used(), self.usage.callers());
        let most = self.reach.max(callers).min(limits.widest().threads);
        let own = self.usage.own();
        let wish = share::wish(used, own, self.given, most);
        // One thread shows nothing, so it must not stay there by an old measure.
        self.serial = match self.given.min(most) / callers {
            0 | 1 => 0,
            width => (3 * self.serial + share::serial_part(used, own, width)) / 4,
        };
        let (place, serial) = (limits.place(), self.serial);
        let entry = LoadEntry { at: look.now, place, pid: sys::pid(), used, wish, serial };
        self.peers.clear();
        Ledger::open(&settings.ledger).inspect(|ledger| ledger.publish(entry, &mut self.peers));
        let ours = match has_turns {
            true => limits.widest(),
            false => self.room.look(look, limits, &self.peers, serial),
        };
        let for_a_call = match (ours.threads / callers).max(1) {
            threads if threads < ours.threads => Width { threads, reason: Reason::Callers },
            _ => ours,
        };
        torch::follow(match has_turns {
            true => for_a_call,
            false => self.room.for_short_calls(for_a_call, limits, &self.peers),
        });
        self.given = ours.threads;
        self.reach = controls::follow(for_a_call).unwrap_or(self.reach);
    }

    fn look(&mut self, limits: &Limits, settings: &Settings) {
        let look = self.usage.look();
        let (leased, cpus) = lease::read(&settings.leases, look.now).unzip();
        if settings.fits {
            self.fit(&look, limits, settings, leased == Some(false));
        }
        // Pools that take turns within a process spin through each other's turns.
        let threads = workers::largest_team().max(look.active + 1);
        let used = self.usage.used();
        let is_short = match leased {
            _ if !settings.calms => false,
            Some(is_calm) => {
                self.shortage = Shortage::default();
                is_calm
            }
            None => self.shortage.look(&look, limits, threads, used),
        };
        let can_share = controls::set_waits(match is_short {
            true if self.is_placed => Waits::Squeezed,
            true => Waits::Calm,
            false => Waits::Usual,
        });
        let may_loosen = settings.calms && leased != Some(false);
        let may_squeeze = settings.fits && leased.is_none() && can_share && is_short;
        if !self.is_placed {
            self.own_cpus = limits.cpus;
        }
        let wanted = match cpus.flatten() {
            Some(cpus) if can_share && is_short => Wanted::Leased(cpus),
            Some(_) if settings.calms && !is_short => Wanted::Spread,
            None if may_squeeze && self.squeeze.is_due(&look, limits, threads, used) => {
                Wanted::Leased(self.own_cpus.only(sys::pid() as usize))
            }
            _ if may_loosen && self.pinning.is_in_the_way(&look, limits) => Wanted::Unpinned,
            _ => Wanted::Own,
        };
        self.is_placed = placement::follow(&wanted) && matches!(wanted, Wanted::Leased(_));
        if settings.fits {
            reporter::tell();
        }
    }

    fn wait(&self, settings: &Settings) {
        if settings.fits {
            return alarm::wait(LOOK_MICROS);
        }
        // A look delays a rank, and so all that wait for it. If all look at once, that happens once.
        alarm::wait(LOOK_MICROS * 3 / 2 - (sys::now() + LOOK_MICROS / 2) % LOOK_MICROS);
    }
}

/// Follows the load until the process is idle. `None` if the watcher is to end instead.
fn follow(goes_on: fn() -> bool) -> Option<()> {
    let mut watch = LoadFollower {
        usage: Use::NEW,
        room: Room::default(),
        shortage: Shortage::default(),
        pinning: Pinning::default(),
        squeeze: Squeeze::default(),
        peers: Peers::NONE,
        given: 1,
        reach: fit::settings::MOST_CPUS,
        serial: 0,
        is_placed: false,
        own_cpus: Cpus::NONE,
    };
    let settings = reporter::settings();
    loop {
        let (mut limits, before) = (Limits::on(workers::cpus())?, cpu_time_of_other_threads()?);
        let due = sys::now() + u64::from(LOOKS) * LOOK_MICROS;
        for _ in (0..LOOKS).take_while(|_| sys::now() < due) {
            // LLVM's OpenMP moves the first thread from CPU to CPU as it starts.
            let cpus = limits.cpus.with(Cpus::of(sys::pid()));
            if cpus != limits.cpus {
                limits = Limits::on(cpus)?;
            }
            let was_placed = watch.is_placed;
            watch.look(&limits, &settings);
            if watch.is_placed != was_placed {
                limits = Limits::on(workers::cpus())?;
            }
            watch.wait(&settings);
            if !settings.fits && watch.usage.used() < STARVED && goes_on() {
                alarm::wait_for_work(Some(u64::from(LOOKS) * LOOK_MICROS));
            }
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
        reporter::tell();
        alarm::wait_for_work(None);
    }
}
