//! The daemon's life, from start-up to shutdown.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use api::base::{bad, print, proc_root, runtime};
use api::client::{Client, TRACE_DESCRIPTOR};
use api::config::Config;
use api::config::flags::DaemonOptions;
use api::formats::trace;
use api::protocol::Reply;
use host::{Lock, UndoError};
use nix::sys::signal::SigSet;
use sd_notify::NotifyState;
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local, yield_now};
use tokio::time::timeout;

use crate::auto::scan;
use crate::auto::subscriptions::Subscriptions;
use crate::daemon::Daemon;
use crate::event_loop::{self, Inputs};
use crate::groups::checks;
use crate::groups::state::{Shared, State};
use crate::restart::store::Store;
use crate::rules::Rules;
use crate::server::exporter::MetricsServer;
use crate::server::socket::Listener;
use crate::service::{self, Service};
use crate::shutdown::{RuntimeDirWatch, Signals};
use crate::work_queue::{Task, WorkQueue};

/// Clients' tasks that may run between two looks at the clock.
const TASKS_AT_A_TIME: u32 = 4;

/// How long an ending daemon waits for the work queue to finish its task, and save.
const LAST_TASK: Duration = Duration::from_secs(5);

/// Runs a daemon until it is told to end. One that a client has started `on_demand` ends with its last group.
pub fn main(options: &DaemonOptions, on_demand: bool) -> anyhow::Result<()> {
    let (config, inherited_trace) =
        if on_demand { detach()? } else { (Config::from_options(options)?, None) };
    service::start_logging();
    let (dir, mut service) = (runtime::dir(), Service::new(on_demand));
    // The client that starts a daemon on demand waits to hear how that went.
    let announce = |outcome: anyhow::Result<()>| match on_demand {
        true => print(serde_json::to_string(&Reply::from(outcome))?),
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
    // One thread serves the work queue, one the sampler and one the scanner. They are kept, as a later start could fail.
    executor.max_blocking_threads(3).thread_keep_alive(Duration::MAX).thread_name("cons-blocking");
    let executor = executor.enable_all().event_interval(TASKS_AT_A_TIME).build()?;
    let served = LocalSet::new().block_on(&executor, async {
        let parts = assemble(config, options, &dir, &lock, on_demand, inherited_trace);
        let (daemon, mut queue, inputs) = match parts {
            Ok(parts) => parts,
            Err(error) => {
                runtime::clean(&dir, &lock)?;
                return announce(Err(error));
            }
        };
        let shared = &daemon.state;
        let served = match queue.begin(service.managed).await {
            Ok(()) => {
                shared.edit(State::end_pass);
                tracing::info!("listening in {}", dir.display());
                service.tell(NotifyState::Ready);
                match announce(Ok(())) {
                    Ok(()) => serve(&daemon, queue, inputs, &mut service).await,
                    failed => failed,
                }
            }
            failed => announce(failed),
        };
        shared.edit(release_all);
        runtime::clean(&dir, &lock)?;
        shared.edit(|state| state.enforcer.dismiss_guardian());
        // The client that started it hears of this too.
        let cut_short = shared.edit(|state| state.decider.recorder.take()?.finish());
        if let Some(cause) = cut_short.filter(|_| on_demand) {
            announce(Err(anyhow::anyhow!(cause)))?;
        }
        served
    });
    executor.shutdown_background();
    served
}

/// Opens the socket, and makes the parts.
fn assemble(
    config: Config,
    options: &DaemonOptions,
    dir: &Path,
    lock: &Lock,
    on_demand: bool,
    inherited_trace: Option<File>,
) -> anyhow::Result<(Rc<Daemon>, WorkQueue, Inputs)> {
    let ((inbox, messages), (heard, latencies)) = (mpsc::channel(64), mpsc::channel(64));
    let public = !on_demand && rustix::process::geteuid().is_root();
    let (signals, listener) = (Signals::catch()?, Listener::bind(dir, public)?);
    spawn_local(listener.serve(inbox.clone()));
    checks::check_gate(config.gate)?;
    checks::ungated(config.gate).inspect(|lack| tracing::warn!("{lack}"));
    let store = Store::open(dir, on_demand)?;
    let own_trace = config.record.as_deref().filter(|_| !on_demand).map(trace::create);
    let trace = own_trace.transpose()?.or(inherited_trace);
    let state = Shared::new(State::new(config, dir, lock, heard, on_demand, trace)?);
    let daemon = Rc::new(Daemon { state, rules: Rules::new(), auto: Subscriptions::default() });
    let queue = WorkQueue::new(daemon.clone(), store, options.clone(), MetricsServer::new(inbox));
    let runtime_dir = RuntimeDirWatch::watch(dir);
    Ok((daemon, queue, Inputs { signals, runtime_dir, messages, latencies }))
}

/// Runs the loop and the work queue side by side, until the daemon is to end.
async fn serve(
    daemon: &Rc<Daemon>,
    queue: WorkQueue,
    inputs: Inputs,
    service: &mut Service,
) -> anyhow::Result<()> {
    let (sender, tasks) = mpsc::unbounded_channel();
    let queue = spawn_local(queue.serve(tasks));
    let (scanned, submit) = (daemon.clone(), sender.clone());
    let scan = spawn_local(async move {
        let submit = |found| submit.send(Task::Gangs(Box::new(found))).is_ok();
        scan::run(&scanned.state, &scanned.auto, submit).await;
    });
    let outcome = event_loop::run(daemon, inputs, sender, service).await;
    scan.abort();
    service.tell(NotifyState::Stopping);
    daemon.state.edit(stand_down);
    // The last reply is still to be written.
    yield_now().await;
    if let Ok(Ok(Err(error))) = timeout(LAST_TASK, queue).await {
        tracing::warn!("{error:#}");
    }
    outcome
}

fn stand_down(State { lifecycle, enforcer, host, .. }: &mut State) {
    lifecycle.ending = true;
    enforcer.stand_down(host);
}

fn release_all(state: &mut State) {
    stand_down(state);
    let State { registry, host, .. } = state;
    // Gangs are newer than their jobs, and go first.
    registry.groups.keys().rev().for_each(|&id| host.release(id));
    host.groups.take_stale().into_iter().for_each(|stale| host.groups.settle(stale));
}

/// Leaves the client's terminal and descriptors behind. Returns the config that it sends, and the
/// file that it has opened for a trace.
fn detach() -> anyhow::Result<(Config, Option<File>)> {
    rustix::process::setsid()?;
    SigSet::empty().thread_set_mask()?;
    let config: Config = serde_json::from_reader(std::io::stdin().lock())?;
    let records = config.record.is_some();
    // SAFETY: this runs first, so nothing in this process owns a descriptor above the first three.
    let trace = unsafe {
        libc::syscall(libc::SYS_close_range, TRACE_DESCRIPTOR + i32::from(records), u32::MAX, 0);
        records.then(|| File::from_raw_fd(TRACE_DESCRIPTOR))
    };
    // The copy, unlike the original, is not passed on to the guardian.
    Ok((config, trace.map(|file| file.try_clone()).transpose()?))
}

/// Locks the runtime directory, and undoes what earlier daemons left there.
fn take_over(dir: &Path) -> anyhow::Result<Lock> {
    if let Some(holder) = host::our_holder(proc_root()).filter(|_| !runtime::is_private(dir)) {
        return Err(bad(format!(
            "this is inside a job of another daemon (pid {holder}), and would be paused with it; start the daemon elsewhere"
        )));
    }
    runtime::create(dir)?;
    let lock = Lock::acquire(proc_root(), dir).map_err(|error| match error {
        UndoError::Busy(..) => bad(format!("{error}; use that one, or set {}", runtime::VARIABLE)),
        other => other.into(),
    })?;
    match runtime::restore(dir, &lock) {
        Err(UndoError::Damaged(log, cause, freed)) => {
            let kept = log.with_extension("damaged");
            std::fs::rename(log, &kept)?;
            tracing::warn!("{}", UndoError::Damaged(kept, cause, freed));
        }
        outcome => drop(outcome.context("cannot clear up after the last daemon")?),
    }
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
