//! What can end the daemon from outside: a signal, or the loss of its runtime directory.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use api::base::runtime;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Interval, MissedTickBehavior, interval};

/// inotify does not tell of a parent that is moved, and a user may have run out of instances.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Notices when the runtime directory or the socket is taken away, as a logout or a cleaner of `/tmp`
/// can do. Nobody could reach the daemon then, and no undo log would protect its jobs.
pub struct RuntimeDirWatch {
    socket: PathBuf,
    identity: Option<(u64, u64)>,
    changes: Option<AsyncFd<OwnedFd>>,
    looks: Interval,
}

fn identity(file: &Path) -> Option<(u64, u64)> {
    file.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

fn changes_in(dir: &Path) -> Option<AsyncFd<OwnedFd>> {
    let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
    inotify::add_watch(&changes, dir, WatchFlags::DELETE | WatchFlags::MOVE_SELF).ok()?;
    // SAFETY: the `AsyncFd` owns this descriptor, so it stays open and the same while registered.
    unsafe { AsyncFd::register_with_interest(changes, Interest::READABLE) }.ok()
}

impl RuntimeDirWatch {
    /// Call once the socket is there.
    pub fn watch(dir: &Path) -> Self {
        let (socket, mut looks) = (dir.join(runtime::SOCKET), interval(LOOK_EVERY));
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { identity: identity(&socket), socket, changes: changes_in(dir), looks }
    }

    pub async fn lost(&mut self) {
        loop {
            let changed = async { self.changes.as_ref()?.readable().await.ok() };
            tokio::select! {
                Some(mut ready) = changed => {
                    ready.clear_ready();
                    while rustix::io::read(ready.get_inner(), &mut [0; 4096]).is_ok() {}
                }
                _ = self.looks.tick() => {}
            }
            if identity(&self.socket) != self.identity {
                return;
            }
        }
    }
}

/// Caught before the daemon says that it is ready, so that none of them can simply kill it.
pub struct Signals {
    pub terminate: Signal,
    pub interrupt: Signal,
    pub hangup: Signal,
    pub suspend: Signal,
    pub child: Signal,
}

impl Signals {
    pub fn catch() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
            suspend: signal(SignalKind::from_raw(libc::SIGTSTP))?,
            child: signal(SignalKind::child())?,
        })
    }
}
