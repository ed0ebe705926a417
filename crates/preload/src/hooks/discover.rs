//! Takes a runtime into the table when a hook first meets it.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use fit::settings::{self, Mode};
use fit::width_log::{Reason, Runtime, Width};

use super::sandbox;
use crate::os::cpus::Cpus;
use crate::os::elf::{self, Object};
use crate::os::{environment, libc, sys};
use crate::peers::ledger::Ledger;
use crate::peers::limits::Limits;
use crate::pools::controls::CONTROLS;
use crate::pools::loaded::{self, Loaded};
use crate::pools::mkl::Mkl;
use crate::pools::{reporter, unseen};
use crate::watcher::thread;

/// Lets the processes that are being sized count this one, which has no entry yet.
extern "C" fn note_arrival() {
    Ledger::open(&environment::path(settings::LEDGER)).inspect(Ledger::arrive);
}

/// Call when a runtime is met, before any system call. `None` if it is to be left alone.
pub fn arrive() -> Option<Mode> {
    static HAS_ARRIVED: AtomicBool = AtomicBool::new(false);
    let mode = environment::mode()?;
    if !HAS_ARRIVED.load(Relaxed) {
        sandbox::check_inherited();
    }
    (!sys::is_sandboxed()).then_some(())?;
    if !HAS_ARRIVED.swap(true, Relaxed) {
        note_arrival();
        libc::around_forks(None, None, Some(note_arrival));
    }
    Some(mode)
}

/// `size` is given the new entry, with its place in the table.
pub fn add<T>(
    object: &Object,
    code: usize,
    runtime: Runtime,
    size: impl FnOnce(usize, &'static Loaded, Mode) -> T,
) -> Option<T> {
    let mode = arrive()?;
    let (place, loaded) = loaded::add(object, code, runtime)?;
    CONTROLS.with(|controls| controls.forget(place));
    let answer = size(place, loaded, mode);
    reporter::note_settings();
    reporter::tell();
    // Anew for each runtime, so that ours runs before the one that it has just registered.
    libc::around_forks(
        Some(thread::before_fork),
        Some(thread::after_fork_in_parent),
        Some(thread::after_fork_in_child),
    );
    Some(answer)
}

/// A BLAS that has no threads of its own to show itself by.
pub fn add_quiet_blas(object: &Object) -> Option<()> {
    environment::sizes_pools().then_some(())?;
    match Runtime::suggested_by(object.path())? {
        // MKL's single library passes calls on to one that it loads, which has the same functions.
        Runtime::Mkl if !loaded::all().any(|(_, loaded)| loaded.is(Runtime::Mkl)) => {
            let mut mkl = Mkl::of(object)?;
            add(object, mkl.functions[0], Runtime::Mkl, |_, loaded, mode| {
                mkl.start(loaded, mode, &Limits::on(Cpus::of(sys::pid()))?);
                CONTROLS.with(|controls| controls.mkl = Some(mkl));
                Some(())
            })?
        }
        Runtime::Blis => {
            let setter = object.defines(b"bli_thread_set_num_threads")?;
            add(object, setter, Runtime::Blis, |_, blis, _| {
                let asked = loaded::width_from(&["BLIS_NUM_THREADS", "OMP_NUM_THREADS"]);
                blis.set_width(asked.or(Some(Width { threads: 1, reason: Reason::Alone })));
            })
        }
        _ => None,
    }
}

/// Call as an OpenMP is sized, and as it starts its first thread. A BLAS may be what is using it.
pub fn openmp_starts(openmp: &Loaded) {
    if !environment::sizes_pools() {
        return;
    }
    let mut found = [None; 2];
    libc::with_objects_locked(&mut |_| {
        found = [Runtime::Mkl, Runtime::Blis].map(|runtime| {
            elf::objects().find(|object| Runtime::suggested_by(object.path()) == Some(runtime))
        });
    });
    // Until then, a call of ours would choose its layers for the program.
    let mkl_has_threads = unseen::mkl_has_threads();
    found.into_iter().flatten().for_each(|object| _ = add_quiet_blas(object));
    let mkl = loaded::all().find(|(_, loaded)| loaded.is(Runtime::Mkl) && mkl_has_threads);
    let is_narrow = |(_, loaded): (_, &Loaded)| {
        loaded.workers.swap(1, Relaxed) == 0
            && CONTROLS.with(|controls| {
                controls.mkl.as_mut().is_some_and(|mkl| mkl.inherit(loaded, openmp))
            })
    };
    // An MKL that begins narrow starts no thread, and must still be widened later.
    if mkl.is_some_and(is_narrow) {
        thread::start();
    }
    reporter::tell();
}
