//! Measures which threads of some processes are busy.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use procfs::process::{Process, Stat};

#[derive(Default)]
pub struct Activity {
    looked: Option<Instant>,
    /// The nanoseconds for which each thread has run, and waited for a CPU.
    times: HashMap<i32, (u64, u64)>,
    /// The same in sum, over all the threads that have been seen.
    pub ran: Duration,
    pub waited: Duration,
}

impl Activity {
    /// For each thread of each process, the part of the time since the last look for which it wanted a CPU. `None` at the first look.
    pub fn look(&mut self, processes: &[Stat]) -> Option<Vec<Vec<f64>>> {
        let (before, now) = (std::mem::take(&mut self.times), Instant::now());
        let lapse = self.looked.replace(now).map(|then| (now - then).as_nanos() as f64);
        let mut threads = |process: &Stat| {
            let tasks = Process::new(process.pid).and_then(|process| process.tasks());
            let each = tasks.into_iter().flatten().flatten().filter_map(|task| {
                let times = task.schedstat().ok()?;
                self.times.insert(task.tid, (times.sum_exec_runtime, times.run_delay));
                let (ran, waited) = before.get(&task.tid).copied().unwrap_or_default();
                let (ran, waited) = (
                    times.sum_exec_runtime.saturating_sub(ran),
                    times.run_delay.saturating_sub(waited),
                );
                self.ran += Duration::from_nanos(ran);
                self.waited += Duration::from_nanos(waited);
                // The kernel counts a wait only when it ends, and that may be long after it began.
                Some(((ran + waited) as f64 / lapse?).min(1.0))
            });
            each.collect()
        };
        let all = processes.iter().map(&mut threads).collect();
        lapse.map(|_| all)
    }
}
