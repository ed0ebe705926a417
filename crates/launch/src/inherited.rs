//! What Rust's start-up code changes in a process, so that a program which takes our place can have
//! it as we were given it.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

struct Inherited {
    /// Rust ignores SIGPIPE, and gives every program that it starts the default.
    ignores_sigpipe: bool,
    /// Rust opens /dev/null for each standard descriptor that is closed.
    closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note;

extern "C" fn note() {
    // SAFETY: both calls only read, and zeros make a valid sigaction.
    INHERITED.get_or_init(|| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
        let closed = [0, 1, 2].map(|descriptor| libc::fcntl(descriptor, libc::F_GETFD) < 0);
        Inherited { ignores_sigpipe: action.sa_sigaction == libc::SIG_IGN, closed }
    });
}

pub fn pass_on(command: &mut Command) {
    let Some(inherited) = INHERITED.get() else { return };
    // SAFETY: both calls are async-signal-safe, and no handler is installed.
    unsafe {
        command.pre_exec(|| {
            if inherited.ignores_sigpipe {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
            }
            for (descriptor, _) in (0..).zip(inherited.closed).filter(|(_, closed)| *closed) {
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(())
        })
    };
}
