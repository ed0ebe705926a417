//! Why a registration was refused, in words for the user.

use std::io;
use std::path::PathBuf;

/// Why a registration was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Refusal {
    #[error("there is no process {0}; give the PID of a running process, not of a thread")]
    Missing(i32),
    #[error("process {0} is {1}, which is never paused; register the job's own PID")]
    Protected(i32, &'static str),
    #[error("process {0} belongs to another user (uid {1}); register it as that user or as root")]
    NotYours(i32, u32),
    #[error("process {0} is already in group {1}; unregister that group first")]
    Grouped(i32, String),
    #[error(
        "process {0} is already held by another consolidator daemon (pid {1}); unregister it there"
    )]
    Held(i32, i32),
    #[error(
        "process {0} is a shell's foreground job, which SIGSTOP would send to the background, and \
         the freezer is not in use ({1}); start it with `consolidator exec`"
    )]
    Foreground(i32, String),
    #[error(
        "process {0} is a job of another user's shell, and would be hung up if that exited during \
         a pause, as the freezer is not in use ({1}); set gate to freezer, or have it started with \
         `consolidator exec` or `nohup`"
    )]
    Unwarned(i32, String),
    #[error("cannot register cgroup {}: {}", .0.display(), .1)]
    Cgroup(PathBuf, String),
    #[error("cannot use the freezer for process {0}: {1}; run as root, or use --gate signal")]
    NoFreezer(i32, io::Error),
    #[error("cannot take hold of process {0}: {1}{hint}", hint = descriptor_hint(.1))]
    Io(i32, io::Error),
}

pub(crate) fn descriptor_hint(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => {
            "; each process needs a descriptor, so raise the hard limit (ulimit -Hn)"
        }
        _ => "",
    }
}
