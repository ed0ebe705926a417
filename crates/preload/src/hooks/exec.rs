//! The loader complains of a preloaded library that it cannot find. So when a program starts another
//! where ours is out of reach, as in a chroot or as another user, ours is taken out of `LD_PRELOAD`.

use core::ffi::CStr;

use fit::settings::{LIBRARY, PLATFORM, preloads};

use super::trampoline::{Call, trampoline};
use crate::os::environment::Environment;
use crate::os::file::Path;

const OUR_PLATFORM: &str = if cfg!(target_arch = "x86_64") { "x86_64" } else { "aarch64" };

/// The text is changed where it is, since the caller may be the child of a `vfork`, which can allocate nothing.
fn drop_if_unreachable(environment: Environment) -> Option<()> {
    let value = environment.find("LD_PRELOAD")?;
    // SAFETY: a value ends in a zero.
    let list = unsafe { CStr::from_ptr(value) }.to_bytes();
    let entry = preloads(list).find(|entry| entry.ends_with(LIBRARY.as_bytes()))?;
    let dir = entry
        .strip_suffix(LIBRARY.as_bytes())?
        .strip_suffix(b"/")?
        .strip_suffix(PLATFORM.as_bytes())?;
    if Path::of(&[dir, OUR_PLATFORM.as_bytes(), b"/", LIBRARY.as_bytes()]).is_loadable() {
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

fn with_our_environment(_: &mut Call, next: Option<usize>) -> Option<usize> {
    drop_if_unreachable(Environment::ours());
    next
}

fn with_environment_at(at: usize, call: &Call, next: Option<usize>) -> Option<usize> {
    // SAFETY: each hook below gives the place of its function's environment.
    drop_if_unreachable(unsafe { Environment::at(call.argument(at)) });
    next
}

trampoline!(execl, with_our_environment);
trampoline!(execlp, with_our_environment);
trampoline!(execv, with_our_environment);
trampoline!(execvp, with_our_environment);
trampoline!(popen, with_our_environment);
trampoline!(system, with_our_environment);
trampoline!(execve, |call, next| with_environment_at(2, call, next));
trampoline!(execvpe, |call, next| with_environment_at(2, call, next));
trampoline!(fexecve, |call, next| with_environment_at(2, call, next));
trampoline!(execveat, |call, next| with_environment_at(3, call, next));
trampoline!(posix_spawn, |call, next| with_environment_at(5, call, next));
trampoline!(posix_spawnp, |call, next| with_environment_at(5, call, next));
trampoline!(execle, |call, next| {
    // SAFETY: its arguments end with a null pointer, and then comes the environment.
    let null = (1..).find(|at| unsafe { call.argument(*at) } == 0)?;
    with_environment_at(null + 1, call, next)
});
