//! LightGBM's scikit-learn interface has `lscpu` count the machine's cores, and asks for that many threads. That
//! is no choice of the user's, so such a count is given the width of a default team instead.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use fit::settings::Mode;
use fit::width_log::{Reason, Width};

use super::discover;
use crate::os::cpus::Cpus;
use crate::os::redirect::Memory;
use crate::os::{elf, environment, libc};
use crate::peers::limits::{self, Limits};
use crate::pools::{loaded, placement, reporter, team};

/// What its Python package looks up first.
pub const FIRST_NAME: &[u8] = b"LGBM_GetLastError";
/// Each of its entry points passes the count that it was given through this.
const SETTER: &[u8] = b"OMP_SET_NUM_THREADS";

static REAL: AtomicUsize = AtomicUsize::new(0);
static CORES: AtomicU32 = AtomicU32::new(0);
static HAS_COUNTED: AtomicBool = AtomicBool::new(false);
/// It is chosen once, since a model keeps a buffer for each thread. It is zero until then.
static WIDTH: AtomicU32 = AtomicU32::new(0);

/// Call as a program is started. Python does that from the child of a `vfork`, which shares our memory.
pub fn note_program(name: &[u8]) {
    HAS_COUNTED.fetch_or(name == b"lscpu", Relaxed);
}

fn choose(asked: u32) -> Option<u32> {
    placement::hide();
    let width = match discover::arrive()? {
        Mode::Threads(threads) => Width { threads, reason: Reason::Fixed },
        _ => team::team_width(None, &Limits::on(Cpus::of(0))?),
    };
    let threads =
        if width.reason == Reason::Fixed { width.threads } else { width.threads.min(asked) };
    reporter::note_pool(fit::pools::LIGHTGBM, Width { threads, ..width });
    Some(if threads == asked { u32::MAX } else { threads })
}

extern "C" fn set(mut threads: i32) {
    if HAS_COUNTED.load(Relaxed) && CORES.load(Relaxed) == threads as u32 {
        if WIDTH.load(Relaxed) == 0 {
            let chosen = choose(threads as u32).unwrap_or(u32::MAX);
            let _ = WIDTH.compare_exchange(0, chosen, Relaxed, Relaxed);
        }
        threads = i32::try_from(WIDTH.load(Relaxed)).unwrap_or(threads);
    }
    // SAFETY: this is the call that the library made.
    unsafe { core::mem::transmute::<usize, extern "C" fn(i32)>(REAL.load(Relaxed))(threads) }
}

pub fn meet() -> Option<()> {
    let is_chosen = loaded::width_from(&["OMP_NUM_THREADS", "LOKY_MAX_CPU_COUNT"]).is_some();
    (REAL.load(Relaxed) == 0 && !is_chosen && !environment::binds()).then_some(())?;
    discover::arrive().filter(|mode| *mode != Mode::Calm)?;
    let mut found = None;
    libc::with_objects_locked(&mut |_| {
        found = elf::objects().find_map(|object| Some((object, object.defines(SETTER)?)));
    });
    let ((library, real), cpus) = (found?, Limits::on(Cpus::of(0))?.times()?.machine_cpus);
    REAL.store(real, Relaxed);
    CORES.store((cpus / limits::cpus_in_a_core()).max(1), Relaxed);
    Memory::open()?.rebind_import(library, SETTER, set as *const () as usize)
}
