//! Takes a runtime into the table when a hook first meets it.

use core::sync::atomic::Ordering::Relaxed;

use fit::settings::Mode;
use fit::story::{Reason, Runtime, Width};

use crate::os::cpus::Cpus;
use crate::os::elf::{self, Object};
use crate::os::{environment, libc, sys};
use crate::peers::limits::Limits;
use crate::pools::blas::Blas;
use crate::pools::controls::CONTROLS;
use crate::pools::loaded::{self, Loaded, MOST};
use crate::pools::{teller, unseen};
use crate::watcher::thread;

/// `size` is given the new entry. It returns the controls of a BLAS, and an answer for the hook.
pub fn add<T>(
    object: &Object,
    code: usize,
    runtime: Runtime,
    size: impl FnOnce(&Loaded, Mode) -> (Option<Blas>, T),
) -> Option<T> {
    let mode = environment::mode()?;
    let (place, loaded) = loaded::add(object, code, runtime)?;
    let (blas, answer) = size(loaded, mode);
    CONTROLS.with(|controls| controls.put(place, blas));
    teller::note_settings();
    teller::tell();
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
    match Runtime::suggested_by(object.path())? {
        Runtime::Mkl => {
            let (mut blas, limits) =
                (Blas::of(object, Runtime::Mkl)?, Limits::on(Cpus::of(sys::pid()))?);
            add(object, blas.set as usize, Runtime::Mkl, |mkl, mode| {
                blas.start_mkl(mkl, mode, &limits);
                (Some(blas), ())
            })
        }
        Runtime::Blis => {
            add(object, object.defines(b"bli_thread_set_num_threads")?, Runtime::Blis, |blis, _| {
                let asked = loaded::width_from(&["BLIS_NUM_THREADS", "OMP_NUM_THREADS"]);
                blis.set_width(asked.or(Some(Width { threads: 1, reason: Reason::Alone })));
                (None, ())
            })
        }
        _ => None,
    }
}

/// Call as an OpenMP starts, or starts its first thread. Returns whether that has left MKL narrow.
pub fn look_for_quiet_blas(openmp: &Loaded) -> bool {
    let (mut found, mut mkl_has_threads) = ([None; 2], false);
    libc::with_objects_locked(&mut |_| {
        // MKL's single library comes before the one that it loads, and passes calls on to that.
        found = [Runtime::Mkl, Runtime::Blis].map(|runtime| {
            elf::objects().find(|object| Runtime::suggested_by(object.path()) == Some(runtime))
        });
        // Until it has loaded this layer, a call of ours would choose its layers for the program.
        mkl_has_threads = elf::objects()
            .any(|object| unseen::is_part_of_mkl(object) && unseen::has(object.file(), "_thread"));
    });
    found.into_iter().flatten().for_each(|object| _ = add_quiet_blas(object));
    let mkl = loaded::all().find(|(_, loaded)| loaded.is(Runtime::Mkl) && mkl_has_threads);
    let newly_running = mkl.filter(|(_, mkl)| mkl.workers.swap(1, Relaxed) == 0);
    newly_running.zip(openmp.width()).is_some_and(|((place, _), width)| {
        CONTROLS.with(|controls| {
            controls.blas[place % MOST].as_mut().is_some_and(|mkl| mkl.inherit(width.threads))
        })
    })
}
