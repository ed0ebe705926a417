//! Runs slow work on another thread, so that slots go on switching meanwhile.

use rustix::thread::{sched_getaffinity, sched_setaffinity};
use tokio::task::{JoinHandle, spawn_blocking};

/// Starts the work on the caller's CPUs, which leave out the cores that groups have reserved.
pub fn start<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let cpus = sched_getaffinity(None);
    spawn_blocking(move || {
        // If these CPUs have just gone offline, any others will do.
        let _ = cpus.and_then(|cpus| sched_setaffinity(None, &cpus));
        work()
    })
}

/// Starts the work, and waits for its result.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    start(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
