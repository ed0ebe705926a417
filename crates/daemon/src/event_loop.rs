//! The loop that switches slots. It waits for nothing but the next thing to happen, and each of its
//! passes ends with the plan applied.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use scheduler::Event;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::yield_now;
use tokio::time::sleep_until;

use crate::daemon::Daemon;
use crate::groups::state::State;
use crate::sensors::latency::LatencyReading;
use crate::server::requests;
use crate::server::socket::Message;
use crate::service::Service;
use crate::shutdown::{RuntimeDirWatch, Signals};
use crate::window;
use crate::work_queue::Task;

/// Search stops this long before a switch is due.
const THINKING_MARGIN: Duration = Duration::from_millis(8);
/// How long a daemon started on demand waits for its first work.
const FIRST_WORK: Duration = Duration::from_secs(10);
/// How often rules are applied and groups saved. That is done just after a switch, unless none
/// comes in as long again.
const HOUSEKEEPING_EVERY: Duration = Duration::from_secs(1);

/// What the loop listens to, besides the clock and the host.
pub struct Inputs {
    pub signals: Signals,
    pub runtime_dir: RuntimeDirWatch,
    pub messages: mpsc::Receiver<Message>,
    pub latencies: mpsc::Receiver<LatencyReading>,
}

/// A daemon that was started on demand ends once it has neither groups nor clients.
fn is_unwanted(daemon: &Daemon, age: Duration) -> bool {
    let State { lifecycle, registry, sessions, .. } = &*daemon.state.read();
    let is_idle = registry.groups.is_empty()
        && daemon.rules.table.borrow().rules.is_empty()
        && sessions.is_empty();
    lifecycle.on_demand && is_idle && (lifecycle.has_had_work || age > FIRST_WORK)
}

fn listen(descriptor: BorrowedFd) -> anyhow::Result<AsyncFd<OwnedFd>> {
    let copy = descriptor.try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns this descriptor, so it stays open and the same while registered.
    Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
}

/// Returns when the daemon is to end.
pub async fn run(
    daemon: &Daemon,
    inputs: Inputs,
    queue: mpsc::UnboundedSender<Task>,
    service: &mut Service,
) -> anyhow::Result<()> {
    let shared = &daemon.state;
    let submit = |task| queue.send(task).map_err(|_| anyhow::anyhow!("the work queue has ended"));
    let Inputs { mut signals, mut runtime_dir, mut messages, mut latencies } = inputs;
    let exits = listen(shared.read().host.groups.exit_alarm())?;
    let searches = listen(shared.read().host.groups.search_alarm())?;
    let (began, on_demand) = (Instant::now(), shared.read().lifecycle.on_demand);
    let (housekeeping, mut housekeeping_at) =
        (Arc::new(Semaphore::new(1)), began + HOUSEKEEPING_EVERY);
    while !shared.read().lifecycle.ending {
        if is_unwanted(daemon, began.elapsed()) {
            // With nothing left to be off for, the next daemon starts afresh.
            shared.pass().tell(Event::Enable(true));
            break;
        }
        // Read from the clock and not from a timer, which a stream of requests could starve.
        let switching = Instant::now() >= shared.read().decider.due();
        if switching {
            window::switch(&mut shared.pass());
        }
        shared.pass().end_pass();
        if Instant::now()
            >= housekeeping_at + if switching { Duration::ZERO } else { HOUSEKEEPING_EVERY }
        {
            housekeeping
                .clone()
                .try_acquire_owned()
                .into_iter()
                .try_for_each(|permit| submit(Task::Housekeeping(permit)))?;
            housekeeping_at = Instant::now() + HOUSEKEEPING_EVERY;
        }
        if service.due().is_some_and(|due| Instant::now() >= due) {
            service.feed();
        }
        let due = shared.read().decider.due();
        let wake = service.due().unwrap_or(due).min(due).min(housekeeping_at + HOUSEKEEPING_EVERY);
        let may_think =
            shared.read().decider.plan().thinking && Instant::now() + THINKING_MARGIN < due;
        tokio::select! {
            biased;
            _ = signals.terminate.recv() => break,
            _ = signals.interrupt.recv() => break,
            _ = signals.hangup.recv(), if !on_demand => submit(Task::Reload)?,
            _ = signals.suspend.recv() => tracing::warn!("a suspended daemon would leave jobs paused; use `consolidator off`"),
            () = runtime_dir.lost() => {
                shared.pass().lifecycle.evicted = true;
                anyhow::bail!("the runtime directory or its socket was removed, so every group is let go");
            }
            // The guardian may have died.
            _ = signals.child.recv() => shared.pass().reapply(),
            ready = exits.readable() => {
                ready?.clear_ready();
                window::note_exits(&mut shared.pass());
                daemon.auto.wake.notify_one();
                submit(Task::Exit)?;
            }
            ready = searches.readable() => {
                ready?.clear_ready();
                window::identify(&mut shared.pass());
            }
            () = shared.changed.notified() => {}
            Some(heard) = latencies.recv() => window::hear(&mut shared.pass(), heard),
            Some(message) = messages.recv() => {
                requests::receive(daemon, message).map(Task::Request).map(submit).transpose()?;
            }
            () = sleep_until(wake.into()) => {}
            () = yield_now(), if may_think => shared.pass().tell(Event::Think),
        }
    }
    Ok(())
}
