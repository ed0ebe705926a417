//! A job is never left stopped, and never dies of our pauses.

use std::fs;

use super::support::*;
use crate::sandbox::*;

const WAITS: &str = "sh -c 'echo $$ >job; until [ -e go ]; do sleep 0.02; done; exit 7'";
const LONG_PAUSE: &str =
    "schedule = [['a'], ['b']]\ngrace = '0s'\ngamma = '60s'\nmax_pause = '600s'";

/// A daemon that has a job paused and will keep it so, its guardian, and that job.
fn long_pause(sandbox: &mut Sandbox, gate: &str) -> [u32; 3] {
    let daemon = sandbox.daemon(gate, LONG_PAUSE);
    let jobs = [sandbox.job("a", IDLE), sandbox.job("b", IDLE)];
    let paused = find("a pause", || jobs.into_iter().find(|&pid| is_paused(pid)));
    [daemon, sandbox.status()["guardian_pid"].as_u64().unwrap() as u32, paused]
}

#[test]
fn a_job_under_script_ends() {
    let _machine = share_machine();
    if !has("script") {
        return;
    }
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        let jobs = "\"script -qec 'sleep 1; exit 3' /dev/null\" 'sleep 1'";
        let run = sandbox.start(&format!("exec $C run --gate {gate} --schedule job1/job2 {jobs}"));
        assert_eq!(sandbox.wait(run).code(), Some(3));
    }
}

#[test]
fn a_parent_that_stops_itself_on_a_stale_notice_is_resumed_and_then_left_alone() {
    let _machine = share_machine();
    for crash in [false, true].into_iter().filter(|_| has("gcc")) {
        let mut sandbox = Sandbox::new();
        compile(&sandbox, "follower");
        let daemon = take_turns(&mut sandbox, "signal", "500ms");
        let follower = sandbox.start(&format!("exec ./follower sh -c 'echo $$ >job; {IDLE}'"));
        let job = sandbox.pid_in("job");
        sandbox.ok(&format!("register b --pid {follower}"));
        until("a pause", || is_paused(job));
        if crash {
            kill(daemon, Signal::SIGKILL);
            until("the guardian to finish", || !sandbox.path("runtime/undo.jsonl").exists());
        } else {
            sandbox.status_when("the reason", |status| {
                group(status, "b")["exempt"].to_string().contains("stops itself")
            });
        }
        kill(job, Signal::SIGKILL);
        assert!(sandbox.wait(follower).success());
    }
}

#[test]
fn a_job_that_is_paused_by_signals_outlives_its_keeper_and_its_launcher() {
    let _machine = share_machine();
    for launch in
        [format!("run \"exec {}\"", WAITS.replace('$', "\\$")), format!("exec b -- {WAITS}")]
    {
        for with_launcher in [false, true] {
            let mut sandbox = Sandbox::new();
            take_turns(&mut sandbox, "signal", "150ms");
            let (shell, launcher) = start_controlled(&mut sandbox, &format!("$C {launch}"));
            let job = sandbox.pid_in("job");
            until("the anchor", || named(&sandbox, "cons-anchor").len() == 2);
            see_turns(job, 1);
            until("a pause", || state(job) == Some('T'));
            let victims = [Some(parent(job)), with_launcher.then_some(launcher)];
            victims.into_iter().flatten().for_each(|pid| kill(pid, Signal::SIGKILL));
            see_turns(job, 2);
            assert!(is_alive(job), "{launch}");
            sandbox.write("go", "");
            assert_eq!(sandbox.wait(shell).code(), Some(if with_launcher { 137 } else { 7 }));
            until("the helpers to end", || named(&sandbox, "cons-anchor").is_empty());
        }
    }
}

#[test]
fn a_daemon_that_loses_its_directory_lets_go_and_leaves_the_next_alone() {
    let _machine = share_machine();
    for (gate, how) in
        gates().into_iter().flat_map(|gate| [(gate, "rm -r runtime"), (gate, "mv runtime moved")])
    {
        let mut sandbox = Sandbox::new();
        let [daemon, _, job] = long_pause(&mut sandbox, gate);
        // Stopped, it notices only once the next daemon is there.
        kill(daemon, Signal::SIGSTOP);
        assert!(sandbox.shell(how).status().unwrap().success());
        sandbox.start("exec $C exec second -- sleep 600");
        let second =
            sandbox.status_when("the next daemon", |status| !pids(status, "second").is_empty());
        kill(daemon, Signal::SIGCONT);
        assert_eq!(sandbox.wait(daemon).code(), Some(1));
        assert!(!is_paused(job) && cgroup(job) == cgroup(std::process::id()));
        assert_eq!(sandbox.status()["daemon_pid"], second["daemon_pid"]);
        assert!(
            sandbox.read("runtime/groups.json").contains("second")
                && sandbox.path("runtime/undo.jsonl").exists()
        );
    }
}

#[test]
fn restore_frees_the_jobs_of_a_daemon_that_is_stopped() {
    let _machine = share_machine();
    for (gate, fate) in
        gates().into_iter().flat_map(|gate| [(gate, Signal::SIGSTOP), (gate, Signal::SIGKILL)])
    {
        let mut sandbox = Sandbox::new();
        let [daemon, guardian, job] = long_pause(&mut sandbox, gate);
        kill(daemon, Signal::SIGSTOP);
        until("the daemon to stop", || state(daemon) == Some('T'));
        kill(guardian, fate);
        assert!(stderr(&sandbox.ok("restore")).contains(&format!("killed daemon {daemon}")));
        assert!(!is_paused(job) && is_alive(job));
        until("the guardian to end", || !is_alive(guardian));
    }
}

#[test]
fn restore_with_a_damaged_log_frees_what_it_finds_keeps_the_log_and_says_so() {
    let _machine = share_machine();
    type Damage = fn(&[u8]) -> Vec<u8>;
    let damages: [Damage; 4] = [
        |log| vec![0; log.len()],
        |_| Vec::new(),
        |log| log[..log.len() - 9].into(),
        |log| log.split_inclusive(|&byte| byte == b'\n').next().unwrap().into(),
    ];
    for (gate, damage) in gates().into_iter().flat_map(|gate| damages.map(|damage| (gate, damage)))
    {
        let mut sandbox = Sandbox::new();
        let [daemon, guardian, job] = long_pause(&mut sandbox, gate);
        kill(guardian, Signal::SIGSTOP);
        [daemon, guardian].into_iter().for_each(|pid| kill(pid, Signal::SIGKILL));
        sandbox.wait(daemon);
        let log = sandbox.path("runtime/undo.jsonl");
        let damaged = damage(&fs::read(&log).unwrap());
        fs::write(&log, &damaged).unwrap();
        let output = sandbox.cli("restore");
        assert!(
            output.status.code() == Some(1) && stderr(&output).contains("undo.jsonl is damaged"),
            "{output:?}"
        );
        assert!(!is_paused(job) && cgroup(job) == cgroup(std::process::id()));
        assert_eq!(fs::read(&log).unwrap(), damaged);
        sandbox.daemon(gate, "");
        assert_eq!(fs::read(log.with_extension("damaged")).unwrap(), damaged);
    }
}

#[test]
fn the_owners_stop_of_a_job_whose_main_thread_has_exited_stays() {
    let _machine = share_machine();
    for during_our_pause in [true, false].into_iter().filter(|_| has("gcc")) {
        let mut sandbox = Sandbox::new();
        compile(&sandbox, "headless");
        sandbox.daemon("signal", &TURNS.replace("60ms", "200ms"));
        let (partner, job) = (sandbox.job("a", IDLE), sandbox.job("b", "exec ./headless"));
        until("the main thread to exit", || state(job) == Some('Z'));
        let thread = *host::threads("/proc".as_ref(), job).iter().find(|tid| **tid != job).unwrap();
        until("the other state", || is_paused(thread) != during_our_pause);
        until("the moment", || is_paused(thread) == during_our_pause);
        kill(job, Signal::SIGSTOP);
        see_turns(partner, 3);
        sandbox.ok("unregister b");
        assert_eq!(state(thread), Some('T'));
    }
}
