//! As a rank starts, its MPI asks for the machine's name or its size, itself or through hwloc. That is how
//! we meet it.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use fit::width_log::Runtime;

use super::discover;
use super::trampoline::trampoline;
use crate::os::elf::{self, Object};
use crate::os::libc;
use crate::pools::controls::CONTROLS;
use crate::pools::loaded::MOST;
use crate::pools::mpi;
use crate::pools::waits::Lever;
use crate::watcher::thread;

trampoline!(gethostname, |call, next| {
    meet(call.caller);
    next
});

fn is_mpi(object: &Object) -> bool {
    object.file().starts_with(b"libmpi")
}

/// Takes an MPI into the table, if the code at this address is one's.
pub fn meet(caller: usize) -> Option<()> {
    static IS_MET: AtomicBool = AtomicBool::new(false);
    let asker = libc::object_at(caller).filter(|_| !IS_MET.load(Relaxed))?;
    let is_a_part = |name: &str| asker.file().starts_with(name.as_bytes());
    (is_mpi(asker) || is_a_part("libopen-pal") || is_a_part("libhwloc")).then_some(())?;
    let mut found = None;
    libc::with_objects_locked(&mut |_| {
        let define = |name| elf::objects().find_map(|object| Some((object, object.defines(name)?)));
        let open_mpi = define(mpi::SETTER).map(|found| (Runtime::OpenMpi, found));
        let mpich = define(mpi::MPICH).map(|found| (Runtime::Mpich, found));
        // `mpirun` has Open MPI's lower layers too, and is no rank.
        found = open_mpi.or(mpich).filter(|_| elf::objects().any(is_mpi));
    });
    let (runtime, (object, code)) = found.filter(|(_, (object, at))| object.code().contains(at))?;
    (!IS_MET.swap(true, Relaxed)).then_some(())?;
    discover::add(object, code, runtime, |place, _, _| {
        let lever = match runtime {
            Runtime::OpenMpi => mpi::open_mpi_setter(code).map(|set| Lever::OpenMpi(set, false)),
            _ => mpi::hook_mpich(object).map(|()| Lever::Mpich),
        };
        CONTROLS.with(|controls| controls.levers[place % MOST] = lever.unwrap_or(Lever::NotFound));
    })?;
    mpi::note_ranks();
    thread::start();
    Some(())
}
