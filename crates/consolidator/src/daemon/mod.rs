//! The daemon's life: start-up, the one loop that owns all state, and shutdown.

mod access;
mod detection;
mod exporter;
mod exposure;
mod instruments;
mod metrics;
mod monitor;
mod progress;
mod protect;
mod registry;
mod reload;
mod report;
mod requests;
mod rules;
mod service;
mod slo;
mod socket;
mod state;
mod store;
mod trust;

use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use engine::Event;
use host::{Lock, UndoError};
use nix::sys::signal::SigSet;
use sd_notify::NotifyState;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local, yield_now};
use tokio::time::sleep_until;

use crate::cli::DaemonOptions;
use crate::client::Client;
use crate::config::Config;
use crate::input::bad;
use crate::protocol::Reply;
use crate::{output, proc_root, runtime};
use service::Service;
pub use slo::Source;
use socket::{Listener, Message};
use state::Daemon;

/// Search stops this long before a switch is due.
const THINKING_MARGIN: Duration = Duration::from_millis(8);
/// How long a daemon started on demand waits for its first work.
const FIRST_WORK: Duration = Duration::from_secs(10);
/// How often rules are applied and groups saved. That is done just after a switch, unless none
/// comes in as long again.
const CHORES_EVERY: Duration = Duration::from_secs(1);
/// Clients' tasks that may run between two looks at the clock.
const TASKS_AT_A_TIME: u32 = 4;

pub fn main(options: &DaemonOptions, on_demand: bool) -> anyhow::Result<()> {
    let config = if on_demand { detach()? } else { Config::from_options(options)? };
    service::start_logging();
    let (dir, mut service) = (runtime::dir(), Service::new(on_demand));
    let announce = |outcome: anyhow::Result<()>| match on_demand {
        true => output::print(serde_json::to_string(&Reply::from(outcome))?),
        false => outcome,
    };
    if service.managed {
        Client::relieve(&dir);
    }
    let lock = match take_over(&dir) {
        Ok(lock) => lock,
        Err(error) => return announce(Err(error)),
    };
    host::prepare_daemon();
    let mut executor = tokio::runtime::Builder::new_current_thread();
    let executor = executor.enable_all().event_interval(TASKS_AT_A_TIME).build()?;
    LocalSet::new().block_on(&executor, async {
        let (inbox, messages) = mpsc::channel(64);
        let public = !on_demand && rustix::process::geteuid().is_root();
        let start = || {
            let (signals, listener) = (Signals::catch()?, Listener::bind(&dir, public)?);
            spawn_local(listener.serve(inbox.clone()));
            Ok((signals, Daemon::new(config, &dir, &lock, inbox, on_demand)?))
        };
        let (signals, mut daemon) = match start() {
            Ok(started) => started,
            Err(error) => {
                runtime::clean(&dir, &lock)?;
                return announce(Err(error));
            }
        };
        let served = match daemon.begin(service.managed) {
            Ok(()) => {
                tracing::info!("listening in {}", dir.display());
                service.tell(NotifyState::Ready);
                match announce(Ok(())) {
                    Ok(()) => serve(&mut daemon, messages, signals, &mut service, options).await,
                    failed => failed,
                }
            }
            failed => announce(failed),
        };
        service.tell(NotifyState::Stopping);
        let guardian = daemon.release_all();
        runtime::clean(&dir, &lock)?;
        guardian.into_iter().for_each(crate::guardian::Guardian::dismiss);
        served
    })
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

/// Caught before the daemon says that it is ready, so that none of them can simply kill it.
struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
    suspend: Signal,
    child: Signal,
}

impl Signals {
    fn catch() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
            suspend: signal(SignalKind::from_raw(libc::SIGTSTP))?,
            child: signal(SignalKind::child())?,
        })
    }
}

async fn serve(
    daemon: &mut Daemon,
    mut messages: mpsc::Receiver<Message>,
    mut signals: Signals,
    service: &mut Service,
    options: &DaemonOptions,
) -> anyhow::Result<()> {
    let exits = daemon.host.as_fd().try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns this descriptor, so it stays open and the same while registered.
    let exits = unsafe { AsyncFd::register_with_interest(exits, Interest::READABLE) }?;
    let (began, mut chores_at) = (Instant::now(), Instant::now() + CHORES_EVERY);
    while !daemon.ending {
        if daemon.is_unwanted() && (daemon.has_had_work || began.elapsed() > FIRST_WORK) {
            // With nothing left to be off for, the next daemon starts afresh.
            daemon.step(Event::Enable(true));
            return daemon.save_rules().and(daemon.save_groups());
        }
        // Read from the clock and not from a timer, which a stream of requests could starve.
        let switching = Instant::now() >= daemon.due();
        if switching {
            daemon.end_window();
        }
        if Instant::now() >= chores_at + if switching { Duration::ZERO } else { CHORES_EVERY } {
            daemon.do_chores();
            chores_at = Instant::now() + CHORES_EVERY;
        }
        if service.due().is_some_and(|due| Instant::now() >= due) {
            service.feed();
        }
        let due = daemon.due();
        let wake = service.due().unwrap_or(due).min(due).min(chores_at + CHORES_EVERY);
        let may_think = daemon.engine.plan().thinking && Instant::now() + THINKING_MARGIN < due;
        tokio::select! {
            biased;
            _ = signals.terminate.recv() => break,
            _ = signals.interrupt.recv() => break,
            _ = signals.hangup.recv(), if !daemon.on_demand => daemon.reload(options),
            _ = signals.suspend.recv() => tracing::warn!("a suspended daemon would leave jobs paused; use `consolidator off`"),
            _ = signals.child.recv() => daemon.enforce(),
            ready = exits.readable() => {
                ready?.clear_ready();
                daemon.note_exits();
            }
            Some(message) = messages.recv() => daemon.receive(message),
            () = sleep_until(wake.into()) => {}
            () = yield_now(), if may_think => daemon.step(Event::Think),
        }
    }
    // The last reply is still to be written.
    yield_now().await;
    if let Err(error) = daemon.save_groups() {
        tracing::warn!("{error:#}");
    }
    Ok(())
}
