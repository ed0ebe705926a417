//! Jobs start in order as there is room, and wait their turn when there is none.

use std::fs;
use std::path::PathBuf;

use super::support::*;
use crate::sandbox::*;

fn cpus() -> usize {
    host::cpus("/proc".as_ref()).unwrap().1.0.round() as usize
}

/// The most jobs that ran at once, given a log to which each adds 1 and then -1.
fn most_at_once(log: &str) -> usize {
    let counts = log.lines().scan(0, |running, line| {
        *running += line.parse::<i32>().unwrap();
        Some(*running as usize)
    });
    counts.max().unwrap()
}

#[test]
fn busy_jobs_start_in_order_as_cpus_come_free_and_status_lists_the_rest() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    // It writes as it goes, as work does, and spins until its file is there.
    write_program(
        &sandbox,
        "spin",
        "#!/bin/sh\necho $1 >>order; until [ -e end$1 ]; do echo >/dev/null; done",
    );
    let count = cpus() + 3;
    sandbox.write("jobs", (1..=count).map(|n| format!("./spin {n}\n")).collect::<String>());
    let run = sandbox.start("exec $C run --file jobs");
    let order = |count| (1..=count).map(|n| format!("{n}\n")).collect::<String>();
    for ended in 0..3 {
        sandbox.status_when("the rest to wait", |status| {
            let measured =
                |g: &serde_json::Value| g["exempt"].is_null() && g["demand_cpus"].is_number();
            status["waiting"]["count"] == 3 - ended
                && status["groups"].as_array().unwrap().iter().all(measured)
        });
        assert_eq!(sandbox.read("order"), order(cpus() + ended));
        let text = stdout(&sandbox.ok("status"));
        assert!(
            text.split("\nwaiting").nth(1).unwrap().contains(&format!("./spin {count}")),
            "{text}"
        );
        sandbox.write(&format!("end{}", ended + 1), "");
    }
    (1..=count).for_each(|n| sandbox.write(&format!("end{n}"), ""));
    assert!(sandbox.wait(run).success());
}

#[test]
fn jobs_that_wait_for_each_other_finish_whether_they_sleep_or_spin() {
    let _machine = own_machine();
    for (count, wait) in [(cpus() + 6, "sleep 0.05"), (cpus() + 1, ":")] {
        let mut sandbox = Sandbox::new();
        let line = |n| format!("touch here{n}; until [ -e here{count} ]; do {wait}; done\n");
        sandbox.write("jobs", (1..=count).map(line).collect::<String>());
        let run = sandbox.start("exec $C run --file jobs");
        assert!(sandbox.wait(run).success());
    }
}

#[test]
fn jobs_wait_their_turn_for_descriptors_and_for_processes() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    let jobs = "'echo ran; sleep 0.4' ".repeat(90);
    let output = sandbox.shell(&format!("ulimit -n 64; exec $C run {jobs}")).output().unwrap();
    assert_eq!(
        (output.status.code(), stdout(&output)),
        (Some(0), "ran\n".repeat(90)),
        "{}",
        stderr(&output)
    );
    assert!(stderr(&output).lines().count() < 15, "{}", stderr(&output));
    if !is_root() {
        return skip("a user with no other processes needs root");
    }
    let sandbox = Sandbox::public();
    std::os::unix::fs::chown(sandbox.path(""), Some(70_017), None).unwrap();
    let user = "prlimit --nproc=40 setpriv --reuid 70017 --regid 70017 --clear-groups";
    let jobs = "'echo ran; exec sleep 0.2' ".repeat(40);
    let output = sandbox.shell(&format!("exec {user} $C run {jobs}")).output().unwrap();
    assert_eq!(
        (output.status.code(), stdout(&output)),
        (Some(0), "ran\n".repeat(40)),
        "{}",
        stderr(&output)
    );
}

/// A memory cgroup of the test's own.
struct Limited(PathBuf);

impl Limited {
    fn new(bytes: u64) -> Option<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (parent, file) = match own.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, path)) => (format!("/sys/fs/cgroup/memory{path}"), "memory.limit_in_bytes"),
            None => ("/sys/fs/cgroup".into(), "memory.max"),
        };
        let dir = PathBuf::from(parent).join(format!("consolidator-test-{}", std::process::id()));
        let limited = fs::create_dir(&dir).ok().map(|()| Self(dir))?;
        fs::write(limited.0.join(file), bytes.to_string()).ok().map(|()| limited)
    }
}

impl Drop for Limited {
    fn drop(&mut self) {
        until("the cgroup to empty", || fs::remove_dir(&self.0).is_ok());
    }
}

#[test]
fn a_cgroup_that_is_full_of_page_cache_has_room() {
    let _machine = share_machine();
    let Some(limited) = Limited::new(128 << 20) else {
        return skip("a memory cgroup cannot be made");
    };
    // On a disk, since a file in memory is no cache.
    let (sandbox, data) =
        (Sandbox::new(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    sandbox.write("jobs", "echo 1 >>log; sleep 1; echo -1 >>log\n".repeat(3));
    let script = format!(
        "echo $$ >{}/cgroup.procs; d={}/data; dd if=/dev/zero of=$d bs=1M count=118 conv=fsync; cat $d $d $d >/dev/null
        exec $C run --file jobs",
        limited.0.display(),
        data.path().display()
    );
    let output = sandbox.shell(&script).output().unwrap();
    assert!(output.status.success() && most_at_once(&sandbox.read("log")) > 1, "{output:?}");
}

#[test]
fn the_first_of_a_crowd_starts_before_the_rest_are_registered_and_a_signal_ends_them_all() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let run = sandbox.start(&format!(
        "exec $C run 'echo $$ >first; {BUSY}' {}",
        format!("'{BUSY}' ").repeat(499)
    ));
    sandbox.pid_in("first");
    assert!(sandbox.status()["groups"].as_array().unwrap().len() < 500);
    kill(run, Signal::SIGTERM);
    assert_eq!(sandbox.wait(run).code(), Some(143));
    until("all to end", || sandbox.processes().is_empty());
}

#[test]
fn brief_jobs_share_a_keeper_and_one_that_lasts_gets_its_own_name() {
    let _machine = own_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        sandbox.daemon(gate, "");
        sandbox.write("jobs", "echo $PPID\n".repeat(200) + "echo $$ >last; exec sleep 600");
        sandbox.start("exec $C run -j 1 --file jobs");
        let last = sandbox.pid_in("last");
        let status = sandbox.status_when("its name", |status| pids(status, "job201") == [last]);
        assert_eq!(
            (status["groups"].as_array().unwrap().len(), &group(&status, "job201")["gate"]),
            (1, &gate.into())
        );
        let output = sandbox.read("out");
        let keepers: std::collections::BTreeSet<&str> = output.lines().collect();
        assert!(output.lines().count() == 200 && keepers.len() < 20, "{keepers:?}");
    }
}
