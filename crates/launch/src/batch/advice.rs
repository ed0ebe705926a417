//! Notices when jobs that are not fitted would gain from it.

use std::os::unix::ffi::OsStrExt;

use api::protocol::Report;
use fit::width_log::Runtime;
use procfs::process::{MMapPath, Process};

pub const FIT: &str =
    "the jobs' thread pools wanted more CPUs than there are; `run --fit` would size them to fit";

/// Demand must exceed the CPUs by this factor, since it is measured roughly.
const CROWDED: f64 = 1.3;
/// At most this many processes are looked into at a time.
const LOOKED_INTO: usize = 16;

/// Whether it has several threads and a runtime, and nobody has fitted it or chosen its width.
fn has_unfitted_pool(pid: i32) -> Option<bool> {
    let process = Process::new(pid)
        .ok()
        .filter(|process| process.stat().is_ok_and(|stat| stat.num_threads > 1))?;
    let environment = process.environ().ok()?;
    let is_fitted = environment
        .get(std::ffi::OsStr::new(fit::settings::MODE))
        .is_some_and(|mode| mode != "calm");
    let chosen = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"];
    let is_runtime = |path: &MMapPath| match path {
        MMapPath::Path(path) => Runtime::suggested_by(path.as_os_str().as_bytes()).is_some(),
        _ => false,
    };
    let is_chosen = chosen.iter().any(|name| environment.contains_key(std::ffi::OsStr::new(name)));
    Some(
        !is_fitted
            && !is_chosen
            && process.maps().ok()?.iter().any(|map| is_runtime(&map.pathname)),
    )
}

pub fn fitting_would_help(report: &Report, is_ours: impl Fn(&str) -> bool) -> bool {
    let ours = report.status.groups.iter().filter(|group| is_ours(&group.status.name));
    let demand: f64 =
        ours.clone().filter_map(|group| group.status.demand_cpus).map(|cpus| cpus.0).sum();
    let pids = ours.flat_map(|group| &group.pids).rev().take(LOOKED_INTO);
    demand > CROWDED * report.status.machine_cpus.0
        && pids.filter_map(|pid| has_unfitted_pool(*pid)).any(|has| has)
}
