//! The daemon's life: start-up, the one loop that owns all state, and shutdown.

mod instruments;
mod progress;
mod requests;
mod socket;
mod state;

use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use engine::Event;
use host::{Lock, UndoError};
use nix::sys::signal::SigSet;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep_until;

use crate::cli::DaemonOptions;
use crate::config::Config;
use crate::input::bad;
use crate::protocol::Reply;
use crate::{output, proc_root, runtime};
use state::Daemon;

/// Search stops this long before a switch is due.
const THINKING_MARGIN: Duration = Duration::from_millis(8);
/// How long a daemon started on demand waits for its first work.
const FIRST_WORK: Duration = Duration::from_secs(10);

pub fn main(options: &DaemonOptions, on_demand: bool) -> anyhow::Result<()> {
    let config = if on_demand { detach()? } else { Config::from_options(options)? };
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let dir = runtime::dir();
    let announce = |outcome: anyhow::Result<()>| match on_demand {
        true => output::print(serde_json::to_string(&Reply::from(outcome))?),
        false => outcome,
    };
    let lock = match take_over(&dir) {
        Ok(lock) => lock,
        Err(error) => return announce(Err(error)),
    };
    host::prepare_daemon();
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = executor.enter();
    let started =
        socket::Listener::bind(&dir).and_then(|l| Ok((l, Daemon::new(config, &dir, &lock)?)));
    let (listener, mut daemon) = match started {
        Ok(started) => started,
        Err(error) => {
            runtime::clean(&dir, &lock)?;
            return announce(Err(error));
        }
    };
    tracing::info!("listening in {}", dir.display());
    let served =
        announce(Ok(())).and_then(|()| executor.block_on(serve(&mut daemon, listener, on_demand)));
    let guardian = daemon.release_all();
    runtime::clean(&dir, &lock)?;
    guardian.into_iter().for_each(crate::guardian::Guardian::dismiss);
    served
}

/// Leaves the client's terminal and descriptors behind, and reads the config that it sends.
fn detach() -> anyhow::Result<Config> {
    rustix::process::setsid()?;
    // SAFETY: this runs first, so nothing in this process owns a descriptor above the first three.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    SigSet::empty().thread_set_mask()?;
    Ok(serde_json::from_reader(std::io::stdin().lock())?)
}

/// Locks the runtime directory, and undoes what earlier daemons left there.
fn take_over(dir: &Path) -> anyhow::Result<Lock> {
    runtime::create(dir)?;
    let lock = Lock::acquire(proc_root(), dir).map_err(|error| match error {
        UndoError::Busy(..) => bad(format!("{error}; use that one, or set {}", runtime::VARIABLE)),
        other => other.into(),
    })?;
    host::restore(proc_root(), &lock).context("cannot clear up after the last daemon")?;
    // One without a socket is still starting.
    for private in runtime::private_dirs()
        .iter()
        .filter(|other| *other != dir && other.join(runtime::SOCKET).exists())
    {
        if let Err(error) = runtime::clean_if_dead(private) {
            tracing::warn!("{error}");
        }
    }
    Ok(lock)
}

async fn serve(
    daemon: &mut Daemon,
    listener: socket::Listener,
    on_demand: bool,
) -> anyhow::Result<()> {
    let mut messages = listener.serve();
    let exits = daemon.host.as_fd().try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns this descriptor, so it stays open and the same while registered.
    let exits = unsafe { AsyncFd::register_with_interest(exits, Interest::READABLE) }?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut suspend = signal(SignalKind::from_raw(libc::SIGTSTP))?;
    let mut child = signal(SignalKind::child())?;
    let give_up = Instant::now() + FIRST_WORK;
    while !(on_demand && daemon.is_unwanted() && (daemon.has_had_work || Instant::now() > give_up))
    {
        let due = daemon.due();
        let may_think = daemon.engine.plan().thinking && Instant::now() + THINKING_MARGIN < due;
        tokio::select! {
            biased;
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => break,
            () = sleep_until(due.into()) => daemon.end_window(),
            _ = suspend.recv() => tracing::warn!("a suspended daemon would leave jobs paused; use `consolidator off`"),
            _ = child.recv() => daemon.enforce(),
            ready = exits.readable() => {
                ready?.clear_ready();
                daemon.note_exits();
            }
            Some(message) = messages.recv() => daemon.receive(message),
            () = tokio::task::yield_now(), if may_think => daemon.step(Event::Think),
        }
    }
    Ok(())
}
