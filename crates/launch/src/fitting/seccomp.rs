//! Finds out whether a seccomp filter that we were started under would kill a program for the library's
//! system calls. A container's filter only makes calls fail, which the library copes with.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::ensure;
use api::base::proc_root;

/// Makes each call, with arguments that name no file, process, clock or flag.
fn try_calls() -> ! {
    let none = -1 as libc::c_long;
    // SAFETY: with these arguments no call changes anything outside this process, which then ends.
    unsafe {
        // If it is killed, it leaves no core file.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        for number in fit::calls::ALL {
            libc::syscall(*number as libc::c_long, libc::c_long::from(i32::MAX), none, none, none);
        }
        libc::_exit(0)
    }
}

/// Returns how many filters there are, if none would.
pub fn check() -> anyhow::Result<u64> {
    let status = std::fs::read(proc_root().join("self/status")).unwrap_or_default();
    let filters = status
        .split(|byte| *byte == b'\n')
        .filter_map(fit::seccomp::filters)
        .next_back()
        .unwrap_or(0);
    if filters == 0 {
        return Ok(0);
    }
    let mut ended = 0;
    // SAFETY: the child only makes system calls. It sends no signal as it ends, so it is left for us
    // to wait for even if SIGCHLD is ignored, and the command never hears of it.
    unsafe {
        match libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) {
            0 => try_calls(),
            child @ 1.. => _ = libc::waitpid(child as i32, &mut ended, libc::__WALL),
            _ => {}
        }
    }
    ensure!(
        ExitStatus::from_raw(ended).success(),
        "a seccomp filter would kill a fitted program for the library's system calls"
    );
    Ok(filters)
}
