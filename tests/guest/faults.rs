//! Trouble with the machine leaves every job running.

use crate::machine::*;
use crate::sandbox::*;

/// A file system with files open for writing cannot be remounted, so it is covered instead. A file
/// that is open could still be written then, so the log is taken away first.
const READ_ONLY: &str = "$C off; rm runtime/undo.jsonl; mount --bind -o ro runtime runtime; $C on";

/// A daemon of its own, whose runtime directory is a small file system, and a job for each gate.
fn on_a_small_disk(sandbox: &mut Sandbox) -> (u32, [u32; 2]) {
    sandbox.binary = INSTALLED.into();
    sh(&format!(
        "cd {}; mke2fs -q -F -t ext4 -m 0 -b 1024 -O ^has_journal /dev/nvme0n2; mkdir runtime; mount /dev/nvme0n2 runtime",
        sandbox.path("").display()
    ));
    let daemon = sandbox.daemon("auto", &(TURNS.replace("60ms", "300ms") + UNHURRIED));
    let jobs = [sandbox.job("a", TICKING), service("b", TICKING)];
    sandbox.ok("register b --unit job-b");
    jobs.into_iter().for_each(|job| see_turns(job, 1));
    (daemon, jobs)
}

#[test]
fn a_full_or_read_only_runtime_directory_leaves_every_job_running() {
    let _machine = Machine::with("");
    for (fault, cause) in
        [("! cat /dev/zero >runtime/filler", "No space left"), (READ_ONLY, "Read-only file system")]
    {
        let mut sandbox = Sandbox::new();
        let (daemon, jobs) = on_a_small_disk(&mut sandbox);
        sandbox.shell(fault).output().unwrap();
        sandbox.status_when(cause, |status| {
            ["a", "b"].iter().any(|name| group(status, name)["exempt"].to_string().contains(cause))
        });
        jobs.into_iter().for_each(see_it_run);
        kill(daemon, Signal::SIGKILL);
        sandbox.wait(daemon);
        sandbox.ok("restore");
        assert!(!jobs.into_iter().any(is_paused));
        jobs.into_iter().for_each(see_it_run);
        sh("systemctl stop job-b");
        // Whether or not a daemon can start there, a new job runs.
        sandbox.shell(fault).output().unwrap();
        assert_eq!(stdout(&sandbox.ok("run 'echo ran'")), "ran\n");
        // If a daemon did start, it has taken the saved groups up, and holds the disk.
        sandbox.end_processes();
        let dir = sandbox.path("runtime").display().to_string();
        sh(&format!("while mountpoint -q {dir}; do umount {dir}; done"));
    }
}

#[test]
fn a_cpu_going_offline_leaves_every_job_running() {
    let _machine = Machine::with(&format!("gate = 'auto'\n[scheduler]\n{UNHURRIED}"));
    let jobs = ["a", "b", "c"].map(|name| service(name, BUSY));
    sh(
        "consolidator register a --unit job-a --weight 3; consolidator register rest --unit 'job-[bc]' --each",
    );
    until("a pause", || jobs.into_iter().any(is_paused));
    let daemon = main_pid("consolidator");
    for (online, cpus) in [(0, 1.0), (1, 2.0)] {
        sh(&format!("echo {online} >/sys/devices/system/cpu/cpu1/online"));
        until("the daemon to notice", || status()["machine_cpus"] == cpus);
        until("a pause", || jobs.into_iter().any(is_paused));
        jobs.into_iter().for_each(see_it_run);
    }
    assert_eq!(status()["daemon_pid"], daemon);
    assert!(!sh("journalctl --unit consolidator").contains("panicked"));
}

#[test]
fn a_cgroup_that_vanishes_in_a_pause_leaves_every_job_running() {
    let _machine = Machine::taking_turns("[['a', 'ours'], ['b']]");
    let jobs = [service("a", TICKING), service("b", TICKING)];
    service("run", &format!("exec consolidator exec ours -- sh -c \"{TICKING}\""));
    let launched = pid_of("ours");
    sh(&format!("cd /sys/fs/cgroup; mkdir gone refuge; echo {} >gone/cgroup.procs", jobs[0]));
    sh("consolidator register a --cgroup gone; consolidator register b --unit job-b");
    for (job, dir) in [(jobs[0], cgroup(jobs[0]).unwrap()), (launched, cgroup(launched).unwrap())] {
        until("a pause", || is_paused(job));
        let empty = format!(
            "for pid in $(cat {0}/cgroup.procs); do echo $pid >/sys/fs/cgroup/refuge/cgroup.procs; done; rmdir {0}",
            dir.display()
        );
        until("the cgroup to go", || try_sh(&empty).status.success() || !dir.exists());
        see_it_run(job);
    }
    until("its group to go", || group(&status(), "a").is_null());
    see_it_run(jobs[1]);
    sh("systemctl stop consolidator");
    assert!(![jobs[0], jobs[1], launched].into_iter().any(is_paused));
    sh("echo 1 >/sys/fs/cgroup/refuge/cgroup.kill");
    until("the refuge to empty", || std::fs::remove_dir("/sys/fs/cgroup/refuge").is_ok());
}
