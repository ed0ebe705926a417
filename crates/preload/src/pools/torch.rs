//! PyTorch. It is sized as it is imported, before a loader or a pool has any worker.
//!
//! Some of its operations divide their work in one parallel region and finish it in the next, so its width
//! must not change within one. Between two, a script may call `torch.set_num_threads`, and so may we. Python
//! begins each operation by letting go of the interpreter's lock, which is when we do.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicUsize};

use fit::width_log::{Reason, Runtime, Width};

use super::imports::{self, Uses};
use super::{counting, loaded};
use crate::os::{elf, libc, sys};

/// `at::get_num_threads` and `at::set_num_threads`.
pub const GETTER: &[u8] = b"_ZN2at15get_num_threadsEv";
pub const SETTER: &[u8] = b"_ZN2at15set_num_threadsEi";
/// A change empties its caches, so one of less than one part in so many is not made.
const LEAST_STEP: u32 = 4;

static GET: AtomicUsize = AtomicUsize::new(0);
static SET: AtomicUsize = AtomicUsize::new(0);
static FOLLOWS: AtomicBool = AtomicBool::new(false);
/// The one thread that runs operations. The width is each thread's own.
static CALLER: AtomicUsize = AtomicUsize::new(0);
/// The cores that it could come to have, and whether it has started on fewer for being a job of a batch.
static CORES: AtomicU32 = AtomicU32::new(1);
static HAS_SHARE: AtomicBool = AtomicBool::new(false);
/// The width that it would have chosen itself. It is zero until that has been read.
static WIDEST: AtomicU32 = AtomicU32::new(0);
/// The width that it was imported with, and whether its thread is to have that back.
static FIRST: AtomicU32 = AtomicU32::new(0);
static IS_OWED: AtomicBool = AtomicBool::new(false);
/// The room that the watcher has found, and the last that was acted on, each as a packed [`Width`].
static ROOM: AtomicU16 = AtomicU16::new(0);
static TAKEN: AtomicU16 = AtomicU16::new(0);

pub fn start([get, set]: [usize; 2], cores: u32, has_share: bool) {
    GET.store(get, Relaxed);
    SET.store(set, Relaxed);
    CORES.store(cores, Relaxed);
    HAS_SHARE.store(has_share, Relaxed);
    FOLLOWS.store(true, Relaxed);
}

pub fn is_following() -> bool {
    FOLLOWS.load(Relaxed)
}

pub fn stop_following() {
    FOLLOWS.store(false, Relaxed);
}

/// Stops following, since the program is about to read the width, or may keep or set it in another way. A
/// passing load must not decide a width that lasts, so it is no less than at first. Call between operations.
pub fn settle() {
    let is_callers = CALLER.load(Relaxed) == sys::thread_pointer();
    let was_following = FOLLOWS.swap(false, Relaxed);
    let is_owed = was_following || is_callers && IS_OWED.swap(false, Relaxed);
    IS_OWED.fetch_or(was_following && !is_callers, Relaxed);
    let first = FIRST.load(Relaxed) as i32;
    if is_owed && first > 0 && get() < first {
        set(first, Reason::Counted);
    }
}

/// The most threads that it could use.
pub fn reach() -> Option<u32> {
    is_following().then(|| WIDEST.load(Relaxed).max(CORES.load(Relaxed)))
}

/// Its next operation is to have as much of `room` as it can use.
pub fn follow(room: Width) {
    ROOM.store(Width::pack(Some(room)), Relaxed);
}

pub fn get() -> i32 {
    // SAFETY: this is the function's published signature, and Python never unloads a module.
    unsafe { core::mem::transmute::<usize, extern "C" fn() -> i32>(GET.load(Relaxed))() }
}

fn set(threads: i32, reason: Reason) {
    // SAFETY: as above.
    unsafe { core::mem::transmute::<usize, extern "C" fn(i32)>(SET.load(Relaxed))(threads) };
    report(Width { threads: threads as u32, reason });
}

fn report(width: Width) {
    let ours = loaded::all().filter(|(_, loaded)| loaded.is(Runtime::PyTorch));
    ours.for_each(|(_, torch)| torch.set_width(Some(width)));
}

pub fn program_sets(threads: i32) {
    stop_following();
    IS_OWED.store(false, Relaxed);
    set(threads, Reason::Asked);
}

/// PyTorch's setter is OpenMP's too, and other code may have kept the width that it read there.
fn shares_openmp() -> bool {
    /// How many objects had ever been loaded when none was found.
    static CHECKED: AtomicUsize = AtomicUsize::new(0);
    let mut is_shared = false;
    libc::with_objects_locked(&mut |ever_loaded| {
        is_shared = CHECKED.swap(ever_loaded, Relaxed) != ever_loaded
            && elf::objects().any(|it| !imports::is_runtime(it) && Uses::of(it).openmp);
    });
    is_shared
}

/// Call when Python has loaded a library, before any of it runs.
pub fn note_library() {
    if is_following() && FIRST.load(Relaxed) > 0 && shares_openmp() {
        settle();
    }
}

/// Call from the program's thread, just before an operation.
pub fn before_operation() -> Option<()> {
    let (us, room) = (sys::thread_pointer(), ROOM.load(Relaxed));
    let is_caller =
        CALLER.compare_exchange(0, us, Relaxed, Relaxed).err().is_none_or(|it| it == us);
    if !is_caller || IS_OWED.load(Relaxed) {
        settle();
    }
    (is_following() && TAKEN.swap(room, Relaxed) != room).then_some(())?;
    let (room, now) = (Width::unpack(room)?, get() as u32);
    if FIRST.load(Relaxed) == 0 {
        let began_narrow = counting::narrowed_to().is_some() || HAS_SHARE.load(Relaxed);
        WIDEST.store(if began_narrow { now.max(CORES.load(Relaxed)) } else { now }, Relaxed);
        FIRST.store(now, Relaxed);
    }
    let widest = WIDEST.load(Relaxed);
    match room.threads.min(widest) {
        threads if threads == now => report(Width { threads, ..room }),
        threads if threads < widest && threads.abs_diff(now) * LEAST_STEP < now => {}
        _ if shares_openmp() => stop_following(),
        threads => set(threads as i32, room.reason),
    }
    Some(())
}
