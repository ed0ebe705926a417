//! LLVM's OpenMP, and Intel's. It starts at its first use, and then takes settings from a tool.

use core::fmt::Write;
use core::sync::atomic::Ordering::Relaxed;

use fit::settings::Mode;
use fit::story::{Reason, Width};

use super::counting::{self, Moment};
use super::loaded::{self, Loaded};
use crate::os::environment::variable;
use crate::os::file::Path;
use crate::peers::limits::Limits;

pub const SETTER: &[u8] = b"kmp_set_defaults";

/// Call while it starts a tool, which is before the program can have read its width.
pub fn start(omp: &Loaded, mode: Mode, limits: &Limits) -> Option<()> {
    let asked = loaded::width_from(&["OMP_NUM_THREADS"]);
    // New settings would have it print its listings again, and forget this format.
    let lists = ["OMP_DISPLAY_ENV", "KMP_SETTINGS", "OMP_AFFINITY_FORMAT"]
        .into_iter()
        .any(|name| variable(name).is_some());
    let lists = lists.then(|| Width { threads: limits.cpus.count(), reason: Reason::Asked });
    if let Some(theirs) = loaded::width_if_bound(limits).or(lists) {
        omp.set_width(asked.or(Some(theirs)));
        return None;
    }
    let room = loaded::width_for_life(mode, limits);
    let is_too_few = ![Reason::Alone, Reason::Fixed].contains(&room.reason);
    let counted = || {
        (is_too_few && !counting::allows_narrowing(Moment::Unknown, limits))
            .then(|| counting::full_width(limits))
    };
    let asked = asked.or_else(counted);
    omp.set_width(asked.or(Some(room)));
    let mut settings = Path::EMPTY;
    if asked.is_none() && room.reason != Reason::Alone {
        write!(settings, "OMP_NUM_THREADS={}|", room.threads).ok()?;
        counting::note_narrowed(room.threads);
    }
    // With room for one thread, any team that the program asks for is too wide.
    let too_wide = room.threads == 1 || asked.is_some_and(|asked| asked.threads > room.threads);
    let waits_are_chosen =
        ["KMP_BLOCKTIME", "KMP_LIBRARY", "OMP_WAIT_POLICY", fit::settings::TURNS]
            .into_iter()
            .any(|name| variable(name).is_some());
    if too_wide && is_too_few && !waits_are_chosen {
        omp.passive.store(true, Relaxed);
        write!(settings, "KMP_BLOCKTIME=0|").ok()?;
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
