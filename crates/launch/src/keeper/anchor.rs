//! The anchor: keeps a job from being hung up if its keeper and its launcher are both killed while
//! signals have it paused.
//!
//! The kernel sends SIGHUP to a process group that has a stopped member and loses its last parent
//! elsewhere in the session. An anchor is two idle shells: one in the job's group, and its parent
//! outside. They are not this program, so whoever kills all of that spares them. The inner one reads
//! from a pipe of the keeper's. A line there means that it may go. If the pipe closes without one, the
//! keeper was killed, and it resumes the group before it goes.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::null;

use api::base::signals::RELAYED;
use nix::unistd::Pid;

/// Drops an anchor in `group`. It does not wait for that, since the machine may be crowded.
pub fn drop_in(group: Pid, lifeline: &Path) -> io::Result<()> {
    let (lifeline, (inner_ends, inner_lives)) = (File::open(lifeline)?, io::pipe()?);
    let void = File::options().write(true).open("/dev/null")?;
    let script = c"read _ || kill -CONT 0";
    let arguments = [c"cons-anchor".as_ptr(), c"-c".as_ptr(), script.as_ptr(), null()];
    // SAFETY: the children make only async-signal-safe calls, and never return.
    unsafe {
        match libc::fork() {
            ..0 => return Err(io::Error::last_os_error()),
            1.. => return Ok(()),
            0 => {}
        }
        for signal in
            RELAYED.map(|signal| signal as i32).into_iter().chain([libc::SIGTTIN, libc::SIGTTOU])
        {
            libc::signal(signal, libc::SIG_IGN);
        }
        libc::setpgid(0, 0);
        let streams = match libc::fork() {
            0 if libc::setpgid(0, group.as_raw()) != 0 => libc::_exit(0),
            0 => [lifeline.as_raw_fd(), inner_lives.as_raw_fd(), void.as_raw_fd()],
            _ => [inner_ends.as_raw_fd(), void.as_raw_fd(), void.as_raw_fd()],
        };
        (0..).zip(streams).for_each(|(to, from)| _ = libc::dup2(from, to));
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        libc::chdir(c"/".as_ptr());
        libc::execv(c"/bin/sh".as_ptr(), arguments.as_ptr());
        libc::_exit(0)
    }
}
