//! Stands between PyTorch's Python module and three functions that it calls: the one that lets go of the
//! interpreter's lock before each operation, and the getter and setter of its width.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use fit::settings::Mode;
use fit::width_log::Runtime;

use super::discover;
use crate::os::cpus::Cpus;
use crate::os::redirect::Memory;
use crate::os::{elf, environment, libc};
use crate::peers::budget;
use crate::peers::limits::{self, Limits};
use crate::pools::{loaded, torch};
use crate::watcher::thread;

/// What Python looks up in the module, once that is loaded and before any of it runs.
pub const MODULE: &[u8] = b"PyInit__C";
const UNLOCK: &[u8] = b"PyEval_SaveThread";

static REAL_UNLOCK: AtomicUsize = AtomicUsize::new(0);
static IS_WATCHED: AtomicBool = AtomicBool::new(false);
/// PyTorch calls its own getter after a fork, to set the child's threads up, and drops the answer.
static IS_JUST_FORKED: AtomicBool = AtomicBool::new(false);

extern "C" fn unlock() -> usize {
    if torch::is_following() {
        // At a width of one it starts no thread, and must still be widened later.
        if !IS_WATCHED.swap(true, Relaxed) {
            IS_JUST_FORKED.store(false, Relaxed);
            thread::start();
        }
    }
    torch::before_operation();
    // SAFETY: this is the call that the program made.
    unsafe { core::mem::transmute::<usize, extern "C" fn() -> usize>(REAL_UNLOCK.load(Relaxed))() }
}

extern "C" fn get() -> i32 {
    if !IS_JUST_FORKED.swap(false, Relaxed) {
        torch::settle();
    }
    torch::get()
}

extern "C" fn set(threads: i32) {
    torch::program_sets(threads);
}

extern "C" fn after_fork() {
    IS_WATCHED.store(false, Relaxed);
    IS_JUST_FORKED.store(true, Relaxed);
}

/// Call as Python looks up [`MODULE`], which other packages have too.
pub fn meet() -> Option<()> {
    let is_chosen = loaded::width_from(&["OMP_NUM_THREADS", "MKL_NUM_THREADS"]).is_some();
    (environment::mode()? == Mode::Follow && !is_chosen && !environment::binds()).then_some(())?;
    let mut found = None;
    libc::with_objects_locked(&mut |_| {
        let module = elf::objects().find(|it| it.file().starts_with(b"libtorch_python"));
        let functions = [torch::GETTER, torch::SETTER, UNLOCK]
            .map(|name| elf::objects().find_map(|object| object.defines(name)));
        found = module.map(|module| (module, functions));
    });
    let (module, [Some(getter), Some(setter), Some(real_unlock)]) = found? else { return None };
    // Its other builds have a pool of their own, whose width cannot change.
    let core = libc::object_at(setter)?;
    core.imports().any(|name| name == b"omp_set_num_threads").then_some(())?;
    discover::add(core, setter, Runtime::PyTorch, |_, _, _| {
        let (limits, memory) = (Limits::on(Cpus::of(0))?, Memory::open()?);
        let most = budget::reach(&limits);
        let cores = (limits.cpus.count().max(most) / limits::cpus_in_a_core()).clamp(1, most);
        REAL_UNLOCK.store(real_unlock, Relaxed);
        torch::start([getter, setter], cores, most > limits.cpus.count());
        libc::around_forks(None, None, Some(after_fork));
        let stand_ins =
            [(torch::GETTER, get as *const ()), (torch::SETTER, set as _), (UNLOCK, unlock as _)];
        let rebound = stand_ins
            .into_iter()
            .try_for_each(|(name, ours)| memory.rebind_import(module, name, ours as usize));
        rebound.is_none().then(torch::stop_following)
    })?
}
