//! The calls that start a program. The library is taken out of `LD_PRELOAD` if that would notice it.

use core::ffi::{CStr, c_char};

use fit::settings::{LIBRARY, preloads};

use super::trampoline::{Call, trampoline};
use super::{lightgbm, sandbox};
use crate::os::cpus::Cpus;
use crate::os::elf;
use crate::os::environment::Environment;
use crate::os::file::{self, Path};
use crate::pools::unfitted::Program;
use crate::pools::{counting, placement};

/// `ldd` has the loader list a program's libraries, and people bundle what it lists.
fn lists_libraries(environment: Environment, arguments: Environment) -> bool {
    let mut words = arguments.entries();
    let is_loader = |program: &[u8]| {
        let name = file::name(program);
        name.starts_with(b"ld-") || name == b"ld.so"
    };
    environment.find("LD_TRACE_LOADED_OBJECTS").is_some()
        || words.next().is_some_and(is_loader) && words.any(|word| word == b"--list")
}

/// The loader complains of a library that is out of its reach, as in a chroot or for another user.
fn is_loadable() -> bool {
    elf::us().is_some_and(|us| Path::of(&[us.path()]).is_loadable())
}

/// The text is changed where it is, since the caller may be the child of a `vfork`, which can allocate nothing.
fn drop_if_noticed(environment: Environment, arguments: Environment) -> Option<()> {
    let value = environment.find("LD_PRELOAD")?;
    // SAFETY: a value ends in a zero.
    let list = unsafe { CStr::from_ptr(value) }.to_bytes();
    let entry = preloads(list).find(|entry| entry.ends_with(LIBRARY.as_bytes()))?;
    if !lists_libraries(environment, arguments) && !sandbox::can_kill() && is_loadable() {
        return None;
    }
    let start = entry.as_ptr() as usize - list.as_ptr() as usize;
    let (end, length) = (start + entry.len(), list.len());
    // SAFETY: this moves the rest of the value, with its zero, over the entry and the separator
    // before it. The value is in writable memory, since it was not known when the program was built.
    unsafe {
        core::ptr::copy(value.add(end), value.add(start.saturating_sub(1)), length + 1 - end)
    };
    Some(())
}

/// Which argument of a call has the program's file.
#[derive(Clone, Copy)]
enum Named {
    Nowhere,
    Path(usize),
    /// A path, or a name to look for in `PATH`.
    Searched(usize),
}

/// Looks at a call that has its array of arguments, and its environment, at these places. One that
/// takes no environment passes ours on. Returns the share, if the thread has left that for the new program's sake.
fn check(
    call: &Call,
    file: Named,
    arguments: Option<usize>,
    environment: Option<usize>,
) -> Option<Cpus> {
    placement::hide();
    // SAFETY: each hook below gives the places that its function has.
    let at = |place| unsafe { Environment::at(call.argument(place)) };
    // SAFETY: as above, and a path ends in a zero.
    let text = |place| unsafe {
        let path = call.argument(place) as *const c_char;
        (!path.is_null()).then(|| CStr::from_ptr(path).to_bytes())
    };
    let program = Program {
        path: match file {
            Named::Path(place) | Named::Searched(place) => text(place),
            Named::Nowhere => None,
        },
        searches: matches!(file, Named::Searched(_)),
        arguments: arguments.map_or(Environment::NONE, at),
        environment: environment.map_or(Environment::ours(), at),
    };
    program.arguments.entries().take(1).for_each(lightgbm::note_program);
    drop_if_noticed(program.environment, program.arguments);
    program.leave_share_if_unfitted()
}

macro_rules! hooks {
    ($($name:ident: $file:expr, $arguments:expr, $environment:expr;)*) => {$(
        trampoline!($name, |call, next| {
            let arguments: Option<usize> = $arguments;
            // If the call returns, the thread has its share back. One with a list of arguments cannot be made here.
            let left = check(call, $file, arguments, $environment);
            let Some(share) = left.filter(|_| arguments.is_some()) else { return next };
            // SAFETY: this is the call that the program made.
            let result = unsafe { call.make(next?) };
            share.give_to(0);
            call.answer(result)
        });
    )*};
}

hooks! {
    execl: Named::Path(0), None, None;
    execlp: Named::Searched(0), None, None;
    system: Named::Nowhere, None, None;
    execv: Named::Path(0), Some(1), None;
    execvp: Named::Searched(0), Some(1), None;
    execve: Named::Path(0), Some(1), Some(2);
    execvpe: Named::Searched(0), Some(1), Some(2);
    fexecve: Named::Nowhere, Some(1), Some(2);
    execveat: Named::Path(1), Some(2), Some(3);
    posix_spawn: Named::Path(1), Some(4), Some(5);
    posix_spawnp: Named::Searched(1), Some(4), Some(5);
}

trampoline!(popen, |call, next| {
    counting::note_command(call.caller);
    check(call, Named::Nowhere, None, None);
    next
});

trampoline!(execle, |call, next| {
    // SAFETY: its arguments end with a null pointer, and then comes the environment.
    let null = (1..).find(|at| unsafe { call.argument(*at) } == 0)?;
    check(call, Named::Path(0), None, Some(null + 1));
    next
});
