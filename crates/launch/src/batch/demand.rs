//! Measures how many CPUs a running job wants, and what it does with them.

use std::path::Path;
use std::time::{Duration, Instant};

use procfs::process::Process;

use crate::tree::{Tree, busy_threads};

/// The time over which a job's demand is averaged, once it is that old.
const MEMORY: Duration = Duration::from_millis(500);
/// No one look counts for more than this, since it can fall between two of a job's processes.
const MOST_WEIGHT: f64 = 0.5;

/// What jobs have done: seconds of CPU time, and bytes written.
#[derive(Clone, Copy, Default)]
pub struct JobActivity {
    pub user: f64,
    pub system: f64,
    pub written: u64,
}

impl JobActivity {
    pub fn plus(self, other: Self) -> Self {
        Self {
            user: self.user + other.user,
            system: self.system + other.system,
            written: self.written + other.written,
        }
    }

    /// The totals fall when a process that the keeper reaps takes its part away.
    fn since(self, before: Self) -> Self {
        Self {
            user: (self.user - before.user).max(0.0),
            system: (self.system - before.system).max(0.0),
            written: self.written.saturating_sub(before.written),
        }
    }

    fn of(tree: &Tree) -> Self {
        let seconds = |ticks: u64, reaped: i64| {
            (ticks as f64 + reaped as f64) / procfs::ticks_per_second() as f64
        };
        let each = tree.0.iter().map(|stat| Self {
            user: seconds(stat.utime, stat.cutime),
            system: seconds(stat.stime, stat.cstime),
            written: Process::new(stat.pid)
                .and_then(|process| process.io())
                .map_or(0, |io| io.wchar),
        });
        each.fold(Self::default(), Self::plus)
    }
}

pub struct CpuDemand {
    /// A job is taken to want one CPU until it has shown otherwise.
    pub cpus: f64,
    total: JobActivity,
    began: Instant,
    looked: Instant,
}

impl Default for CpuDemand {
    fn default() -> Self {
        Self {
            cpus: 1.0,
            total: JobActivity::default(),
            began: Instant::now(),
            looked: Instant::now(),
        }
    }
}

impl CpuDemand {
    /// Returns what the job has done since the last look. `freezer` is the cgroup that pauses it.
    pub fn look(&mut self, tree: &Tree, freezer: Option<&Path>) -> JobActivity {
        let is_frozen =
            |dir: &Path| std::fs::read(dir.join("cgroup.freeze")).is_ok_and(|v| v == b"1\n");
        let (total, lapse) = (JobActivity::of(tree), self.looked.elapsed());
        let done = total.since(std::mem::replace(&mut self.total, total));
        self.looked = Instant::now();
        // A paused job shows nothing of what it wants.
        if !freezer.is_some_and(is_frozen) && tree.0.iter().all(|process| process.state != 'T') {
            // The threads that want a CPU now tell of a crowd, and CPU time tells of short processes.
            let wanted = tree.0.iter().map(busy_threads).sum::<usize>() as f64;
            let used = (done.user + done.system) / lapse.as_secs_f64();
            let weight = lapse.div_duration_f64(self.began.elapsed().min(MEMORY)).min(MOST_WEIGHT);
            self.cpus += weight * (wanted.max(used) - self.cpus);
        }
        done
    }
}
