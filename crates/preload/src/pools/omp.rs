//! LLVM's OpenMP, and Intel's. It starts at its first use, and then takes settings from a tool.

use core::fmt::Write;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use fit::settings::Mode;
use fit::width_log::{Reason, Width};

use super::loaded::{self, Loaded};
use super::team::{self, Moment};
use super::waits::Lever;
use super::{counting, unseen};
use crate::os::environment::variable;
use crate::os::file::Path;
use crate::peers::budget;
use crate::peers::limits::Limits;

pub const SETTER: &[u8] = b"kmp_set_defaults";

/// Call while it starts a tool, which is before the program can have read its width.
pub fn start(omp: &Loaded, mode: Mode, limits: &Limits) -> Option<()> {
    (mode != Mode::Calm).then_some(())?;
    let asked = loaded::width_from(&["OMP_NUM_THREADS"]);
    // New settings would have it print its listings again, and forget this format.
    let lists = ["OMP_DISPLAY_ENV", "KMP_SETTINGS", "OMP_AFFINITY_FORMAT"]
        .into_iter()
        .any(|name| variable(name).is_some());
    let lists = lists.then(|| Width { threads: limits.cpus.count(), reason: Reason::Asked });
    if let Some(theirs) = loaded::width_if_bound(limits).or(lists) {
        match lists {
            Some(_) => budget::give_up(),
            None => team::before_binding(),
        }
        omp.set_width(asked.or(Some(theirs)));
        return None;
    }
    let room = || match mode {
        Mode::Threads(_) => loaded::width_for_life(mode, limits),
        _ => {
            let room = team::team_width(None, limits);
            let may_matter = room.reason != Reason::Alone || budget::of_command().is_some();
            let required =
                may_matter.then(|| team::required_width(Moment::Unknown, limits.cpus.count()));
            required.flatten().unwrap_or(room)
        }
    };
    let width = asked.unwrap_or_else(room);
    omp.set_width(Some(width));
    let mut settings = Path::EMPTY;
    let is_its_own = width.threads == limits.cpus.count()
        && width.reason != Reason::Fixed
        && variable(fit::settings::BUDGET).is_none();
    if asked.is_none() && !is_its_own {
        write!(settings, "OMP_NUM_THREADS={}|", width.threads).ok()?;
        counting::note_narrowed(width.threads);
    }
    let setter = omp.object().defines(SETTER).filter(|_| !settings.bytes().is_empty())?;
    // SAFETY: the function takes a text that ends in a zero, as a `Path` does.
    unsafe {
        core::mem::transmute::<usize, unsafe extern "C" fn(*const u8)>(setter)(
            settings.bytes().as_ptr(),
        )
    };
    Some(())
}

/// Finds the variable that has the default time for which its threads spin. The public setter acts on one
/// thread only. So each word that has the default is given the value for "never sleep" for a moment, until
/// the public getter reports that. Call it while the runtime starts a tool, and so has no other thread.
pub fn lever(omp: &'static Loaded) -> Option<Lever> {
    /// 200 ms: in milliseconds, and from LLVM 17 on, in microseconds.
    const USUAL: [u32; 2] = [200, 200_000];
    const NEVER_SLEEP: i32 = i32::MAX;
    let chosen = ["KMP_BLOCKTIME", "KMP_LIBRARY", "OMP_WAIT_POLICY"];
    chosen.into_iter().all(|name| variable(name).is_none()).then_some(())?;
    let getter = omp.object().defines(b"kmp_get_blocktime")?;
    // SAFETY: this is the function's published signature.
    let get = unsafe { core::mem::transmute::<usize, extern "C" fn() -> i32>(getter) };
    (get() != NEVER_SLEEP).then_some(())?;
    let is_it = |word: &&AtomicU32| {
        let usual = word.swap(NEVER_SLEEP as u32, Relaxed);
        let is_reported = get() == NEVER_SLEEP;
        word.store(usual, Relaxed);
        is_reported
    };
    let words = omp.object().short_data().filter(|word| USUAL.contains(&word.load(Relaxed)));
    let time = words.into_iter().find(is_it)?;
    // MKL's threads spin for each other within a call, so one that is woken for it may keep the CPU that the
    // other needs. They do better to wait a millisecond for the next call, which they spend yielding.
    let usual = time.load(Relaxed);
    Some(Lever::Time(time, usual, if unseen::mkl_has_threads() { usual / USUAL[0] } else { 0 }))
}
