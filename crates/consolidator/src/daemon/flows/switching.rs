//! The loop that switches slots. It waits for nothing but the next thing to happen, and each of its
//! passes ends with the plan applied.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::Event;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::yield_now;
use tokio::time::sleep_until;

use super::desk::Job;
use super::state::{Daemon, Shared};
use super::{requests, windows};
use crate::daemon::doors::home::Home;
use crate::daemon::doors::service::Service;
use crate::daemon::doors::signals::Signals;
use crate::daemon::doors::socket::Message;
use crate::daemon::readers::latency::Heard;
use crate::protocol::messages::Request;

/// Search stops this long before a switch is due.
const THINKING_MARGIN: Duration = Duration::from_millis(8);
/// How long a daemon started on demand waits for its first work.
const FIRST_WORK: Duration = Duration::from_secs(10);
/// How often rules are applied and groups saved. That is done just after a switch, unless none
/// comes in as long again.
const CHORES_EVERY: Duration = Duration::from_secs(1);

/// What the loop listens to, besides the clock and the host.
pub struct Inputs {
    pub signals: Signals,
    pub home: Home,
    pub messages: mpsc::Receiver<Message>,
    pub latencies: mpsc::Receiver<Heard>,
}

/// A daemon that was started on demand ends once it has neither groups nor clients.
fn is_unwanted(daemon: &Daemon, age: Duration) -> bool {
    let Daemon { life, registry, rulebook, sessions, .. } = daemon;
    let is_idle = registry.groups.is_empty() && rulebook.rules.is_empty() && sessions.is_empty();
    life.on_demand && is_idle && (life.has_had_work || age > FIRST_WORK)
}

fn listen(descriptor: BorrowedFd) -> anyhow::Result<AsyncFd<OwnedFd>> {
    let copy = descriptor.try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns this descriptor, so it stays open and the same while registered.
    Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
}

/// Returns when the daemon is to end.
pub async fn run(
    shared: &Shared,
    inputs: Inputs,
    desk: mpsc::UnboundedSender<Job>,
    service: &mut Service,
) -> anyhow::Result<()> {
    let Inputs { mut signals, mut home, mut messages, mut latencies } = inputs;
    let exits = listen(shared.read().host.as_fd())?;
    let searches = listen(shared.read().host.search_alarm())?;
    let (began, on_demand) = (Instant::now(), shared.read().life.on_demand);
    let (chores, mut chores_at) = (Arc::new(Semaphore::new(1)), began + CHORES_EVERY);
    while !shared.read().life.ending {
        if is_unwanted(&shared.read(), began.elapsed()) {
            // With nothing left to be off for, the next daemon starts afresh.
            shared.pass().tell(Event::Enable(true));
            break;
        }
        // Read from the clock and not from a timer, which a stream of requests could starve.
        let switching = Instant::now() >= shared.read().decider.due();
        if switching {
            windows::switch(&mut shared.pass());
        }
        shared.pass().end_pass();
        if Instant::now() >= chores_at + if switching { Duration::ZERO } else { CHORES_EVERY } {
            chores
                .clone()
                .try_acquire_owned()
                .into_iter()
                .try_for_each(|permit| desk.send(Job::Chores(permit)))?;
            chores_at = Instant::now() + CHORES_EVERY;
        }
        if service.due().is_some_and(|due| Instant::now() >= due) {
            service.feed();
        }
        let due = shared.read().decider.due();
        let wake = service.due().unwrap_or(due).min(due).min(chores_at + CHORES_EVERY);
        let may_think =
            shared.read().decider.plan().thinking && Instant::now() + THINKING_MARGIN < due;
        tokio::select! {
            biased;
            _ = signals.terminate.recv() => break,
            _ = signals.interrupt.recv() => break,
            _ = signals.hangup.recv(), if !on_demand => desk.send(Job::Reload)?,
            _ = signals.suspend.recv() => tracing::warn!("a suspended daemon would leave jobs paused; use `consolidator off`"),
            () = home.lost() => {
                shared.pass().life.evicted = true;
                anyhow::bail!("the runtime directory or its socket was removed, so every group is let go");
            }
            // The guardian may have died.
            _ = signals.child.recv() => shared.pass().doubt(),
            ready = exits.readable() => {
                ready?.clear_ready();
                windows::note_exits(&mut shared.pass());
                shared.stirred.notify_one();
                desk.send(Job::Tidy)?;
            }
            ready = searches.readable() => {
                ready?.clear_ready();
                windows::identify(&mut shared.pass());
            }
            () = shared.changed.notified() => {}
            Some(heard) = latencies.recv() => windows::hear(&mut shared.pass(), heard),
            Some(message) = messages.recv() => {
                if matches!(&message, Message::Request(_, _, request, _) if matches!(**request, Request::Auto { .. })) {
                    shared.stirred.notify_one();
                }
                requests::receive(&mut shared.pass(), message).map(|job| desk.send(job)).transpose()?;
            }
            () = sleep_until(wake.into()) => {}
            () = yield_now(), if may_think => shared.pass().tell(Event::Think),
        }
    }
    Ok(())
}
