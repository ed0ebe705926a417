//! Counts the busy threads of fitted processes, and names the pools that we cannot size.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use api::base::{row, table, tame_line};
use fit::settings::{LEDGER, MODE, Mode};
use procfs::process::{MMapPath, Process, Stat};
use serde::Serialize;

use super::activity::Activity;
use super::environment::ledger_path;
use super::width_logs::{self, WidthHistory};

/// A thread is busy if it runs, or waits for a CPU, for this part of the time.
const BUSY: f64 = 0.25;
/// `status` watches for this long.
const GLANCE: Duration = Duration::from_millis(50);

/// A part of the name of a file that a process has mapped or of one of its threads, the pool that this suggests,
/// and what would size that. The first that matches counts, so those that others are built on come last.
const KNOWN: &[[&str; 3]] = &[
    ["lightgbm", "LightGBM", "n_jobs or num_threads"],
    ["xgboost", "XGBoost", "n_jobs or nthread"],
    ["numba/np/ufunc/workqueue", "numba", "NUMBA_NUM_THREADS"],
    ["numba/np/ufunc/omppool", "numba", "NUMBA_NUM_THREADS"],
    ["numba/np/ufunc/tbbpool", "numba", "NUMBA_NUM_THREADS"],
    ["polars", "Polars", "POLARS_MAX_THREADS"],
    ["duckdb", "DuckDB", "SET threads"],
    ["onnxruntime", "ONNX Runtime", "intra_op_num_threads"],
    ["libggml", "llama.cpp", "--threads"],
    ["libgromacs", "GROMACS", "-ntmpi and -ntomp"],
    ["numexpr", "numexpr", "NUMEXPR_NUM_THREADS"],
    ["libjvm", "the JVM", "-XX:ActiveProcessorCount"],
    ["libuv-worker", "Node", "UV_THREADPOOL_SIZE"],
    ["rayon", "Rayon", "RAYON_NUM_THREADS"],
    ["libtbb", "TBB", "tbb::global_control, or taskset"],
];
const UNKNOWN: [&str; 3] = [
    "",
    "its own threads",
    "its own setting; else OMP_NUM_THREADS, GOMAXPROCS, RAYON_NUM_THREADS or taskset",
];

/// A process that had more busy threads than the pools which we size.
#[derive(Clone, Serialize)]
pub struct Unsized {
    pid: u32,
    name: String,
    /// The most that it had at once.
    busy_threads: u32,
    pool: &'static str,
    /// What would size it.
    setting: &'static str,
}

/// Each process that has had a busy thread.
#[derive(Default)]
pub struct Census {
    activity: Activity,
    seen: BTreeMap<u32, Unsized>,
    most_busy: u32,
}

/// Of all the processes together.
#[derive(Default)]
pub struct Totals {
    /// The most at once.
    pub busy_threads: u32,
    pub ran: Duration,
    /// For a CPU.
    pub waited: Duration,
}

/// Threads that work one after another count as one.
fn at_once(threads: &[f64]) -> u32 {
    let each = threads.iter().filter(|part| **part >= BUSY).count();
    each.min((threads.iter().sum::<f64>() - BUSY).ceil() as usize) as u32
}

fn pool_of(pid: i32) -> Option<[&'static str; 3]> {
    let process = Process::new(pid).ok()?;
    let files = process.maps().ok()?.into_iter().filter_map(|map| match map.pathname {
        MMapPath::Path(path) => Some(path.to_string_lossy().into_owned()),
        _ => None,
    });
    let threads = process.tasks().ok()?.flatten().filter_map(|task| Some(task.stat().ok()?.comm));
    let names = Vec::from_iter(files.chain(threads));
    KNOWN.iter().copied().find(|[sign, ..]| names.iter().any(|name| name.contains(sign)))
}

/// This user's processes that are fitted, and have several threads.
fn fitted_processes() -> Vec<Stat> {
    let (us, ledger) = (rustix::process::geteuid().as_raw(), ledger_path());
    let fitted = |process: Process| {
        process.uid().ok().filter(|uid| *uid == us)?;
        let stat = process.stat().ok().filter(|stat| stat.num_threads > 1)?;
        let environment = process.environ().ok()?;
        let mode = Mode::parse(environment.get(OsStr::new(MODE))?.as_bytes())?;
        (mode != Mode::Calm && *environment.get(OsStr::new(LEDGER))? == ledger).then_some(stat)
    };
    procfs::process::all_processes().into_iter().flatten().flatten().filter_map(fitted).collect()
}

impl Census {
    /// Of what is running now.
    pub fn take() -> Self {
        // There is no ledger until something is fitted.
        let processes = if ledger_path().exists() { fitted_processes() } else { Vec::new() };
        let mut census = Self::default();
        if !processes.is_empty() {
            census.look(&processes);
            std::thread::sleep(GLANCE);
            census.look(&processes);
        }
        census
    }

    pub fn look(&mut self, processes: &[Stat]) {
        let all = self.activity.look(processes).unwrap_or_default();
        self.most_busy = self.most_busy.max(at_once(&all.concat()));
        for (process, threads) in processes.iter().zip(all) {
            let busy_threads = at_once(&threads);
            let pid = process.pid as u32;
            if busy_threads > self.busy_threads(pid).unwrap_or(0) {
                let known = (busy_threads > 1).then(|| pool_of(process.pid)).flatten();
                let ([_, pool, setting], name) = (known.unwrap_or(UNKNOWN), process.comm.clone());
                self.seen.insert(pid, Unsized { pid, name, busy_threads, pool, setting });
            }
        }
    }

    pub fn busy_threads(&self, pid: u32) -> Option<u32> {
        self.seen.get(&pid).map(|seen| seen.busy_threads)
    }

    /// Adds the counts to the `histories`, and returns the processes that those do not account for.
    pub fn account(&self, histories: &mut [WidthHistory]) -> Vec<Unsized> {
        histories
            .iter_mut()
            .for_each(|history| history.busy_threads = self.busy_threads(history.pid));
        let sized = BTreeMap::from_iter(
            histories.iter().map(|history| (history.pid, history.most_threads)),
        );
        let is_left = |seen: &&Unsized| seen.busy_threads > *sized.get(&seen.pid).unwrap_or(&1);
        self.seen.values().filter(is_left).cloned().collect()
    }

    pub fn totals(&self) -> Totals {
        Totals {
            busy_threads: self.most_busy,
            ran: self.activity.ran,
            waited: self.activity.waited,
        }
    }

    /// How many processes with no history have had just one busy thread.
    pub fn single(&self, histories: &[WidthHistory]) -> usize {
        let has_history = |pid| histories.iter().any(|history| history.pid == pid);
        self.seen.values().filter(|seen| seen.busy_threads == 1 && !has_history(seen.pid)).count()
    }
}

/// Like processes share a row.
pub fn text(all: &[Unsized]) -> String {
    let mut kinds = BTreeMap::<_, Vec<&Unsized>>::new();
    all.iter().for_each(|it| kinds.entry((&it.name, it.pool, it.setting)).or_default().push(it));
    let each = kinds.iter().map(|((name, pool, setting), like)| {
        let busy = like.iter().map(|it| it.busy_threads).max().unwrap_or_default();
        row![width_logs::who(like[0].pid, like.len()), tame_line(name), busy, pool, setting]
    });
    let heading = row!["pid", "program", "busy threads", "pool", "what would size it"];
    format!("pools that cannot be fitted\n{}", table([heading].into_iter().chain(each)))
}
