//! The programs, loads and quotas of these tests.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::sandbox::*;

pub const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/programs");
pub const GOMP: &str = "gcc -fopenmp $P/team.c -o team";
/// LLVM's runtime has GCC's entry points too.
pub const LLVM: &str = "gcc -fopenmp -c $P/team.c && gcc team.o -l:libomp.so.5 -o team";
pub const BLAS: &str = "gcc -pthread $P/blas.c -ldl -o blas && ./blas";

/// Runs a compiler. If that fails, the test is to skip.
#[track_caller]
pub fn builds(sandbox: &Sandbox, script: &str) -> bool {
    let built = sandbox.shell(script).env("P", PROGRAMS).output().unwrap();
    if !built.status.success() {
        skip(format!("`{script}` fails: {}", stderr(&built).lines().next().unwrap_or_default()));
    }
    built.status.success()
}

/// The number of CPUs, if there are several and no quota is on them.
pub fn several_cpus() -> Option<u64> {
    let cpus = allowed(0).len();
    let usable = cpus > 1 && std::thread::available_parallelism().unwrap().get() == cpus;
    if !usable {
        skip_for_hardware("there is only one CPU, or a quota");
    }
    usable.then_some(cpus as u64)
}

/// The standard output of a script that must succeed, and print nothing else.
#[track_caller]
pub fn said(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox.shell(script).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{script}: {output:?}");
    stdout(&output).trim_end().into()
}

/// The Python of an environment that `tests/run --all` installs.
pub fn python(environment: &str) -> Option<String> {
    let python =
        Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(environment).join("bin/python");
    if !python.exists() {
        skip(format!("{} is not installed", python.display()));
    }
    python.exists().then(|| python.display().to_string())
}

/// `FIT` in the script stands for the prefix, or for nothing. The whole script is also run as a job of
/// `exec`, which calms it.
#[track_caller]
pub fn assert_unchanged(sandbox: &Sandbox, script: &str) {
    let run = |prefix| sandbox.shell(&script.replace("FIT", prefix)).output().unwrap();
    let (plain, fitted) = (run(""), run("timeout 50 $C fit"));
    assert!(plain.status.success(), "{script}: {plain:?}");
    assert_eq!(plain, fitted, "{script}");
    let mut job = sandbox.shell("timeout 50 $C exec calmed -- /bin/sh -c \"$JOB\"");
    let calmed = job.env("JOB", script.replace("FIT", "")).output().unwrap();
    assert_eq!(plain, calmed, "calmed: {script}");
}

/// Starts a busy loop for each CPU, none of them fitted.
pub fn hogs(sandbox: &mut Sandbox) -> Vec<u32> {
    let hogs: Vec<u32> = allowed(0).iter().map(|_| sandbox.start(BUSY)).collect();
    until("the loops to run", || hogs.iter().all(|hog| cpu_seconds(*hog) > 0.02));
    hogs
}

pub fn end(pids: Vec<u32>) {
    pids.into_iter().for_each(|pid| kill(pid, Signal::SIGKILL));
}

/// What OpenBLAS's own getter last told the program `blas`.
pub fn width(sandbox: &Sandbox, pid: u32) -> Option<u64> {
    fs::read_link(sandbox.path(&format!("width.{pid}"))).ok()?.to_str()?.parse().ok()
}

/// What `status` lists.
pub fn fitted(sandbox: &Sandbox) -> Vec<Value> {
    let status: Value =
        serde_json::from_slice(&sandbox.cli("status --json").stdout).unwrap_or_default();
    status["fitted"].as_array().cloned().unwrap_or_default()
}

pub fn latest(story: &Value) -> &Value {
    story["widths"].as_array().unwrap().last().unwrap()
}

/// Waits until `status` shows a state of this process that passes a test.
#[track_caller]
pub fn reported(sandbox: &Sandbox, pid: u32, what: &str, test: impl Fn(&Value) -> bool) {
    until(what, || fitted(sandbox).iter().any(|story| story["pid"] == pid && test(latest(story))));
}

/// A new cgroup with a quota of one CPU, and one inside it with none.
pub struct Quota(PathBuf);

impl Quota {
    pub fn new() -> Option<Self> {
        let listed = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (ours, file, value) = match ::fit::kernel::CpuCgroup::parse(listed.as_bytes())? {
            ::fit::kernel::CpuCgroup::V1(path) => {
                ([b"/sys/fs/cgroup/cpu", path].concat(), "cpu.cfs_quota_us", "100000")
            }
            // Only the root may have both processes and children with controllers.
            ::fit::kernel::CpuCgroup::V2(_) => {
                (b"/sys/fs/cgroup".into(), "cpu.max", "100000 100000")
            }
        };
        let quota = Self(
            PathBuf::from(String::from_utf8(ours).unwrap())
                .join(format!("fit-test-{}", std::process::id())),
        );
        let made = fs::create_dir_all(quota.0.join("inner"))
            .and_then(|()| fs::write(quota.0.join(file), value));
        made.inspect_err(|error| skip(format!("cannot make a cgroup with a quota: {error}")))
            .ok()
            .map(|()| quota)
    }

    /// A script that runs the command in the inner cgroup.
    pub fn run(&self, command: &str) -> String {
        format!("echo $$ >{}/inner/cgroup.procs && exec {command}", self.0.display())
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        let _ = (fs::remove_dir(self.0.join("inner")), fs::remove_dir(&self.0));
    }
}
