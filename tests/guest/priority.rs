//! The priority gate under systemd, for the service and for an ordinary user.

use std::time::{Duration, Instant};

use crate::logins::*;
use crate::machine::*;
use crate::sandbox::*;

const SCHEDULE: &str = "[scheduler]\nschedule = [['job1'], ['job2']]\ngamma = '1500ms'\n";

fn used(pid: u32) -> f64 {
    threads(pid).into_iter().map(cpu_seconds).sum()
}

/// Waits for a pause of each job in which it gets next to nothing, and the other runs.
fn see_them_take_turns(jobs: [u32; 2]) {
    for [held, other] in [jobs, [jobs[1], jobs[0]]] {
        until("a pause that holds", || {
            until("a pause", || is_held(held));
            let (before, began) = ([held, other].map(used), Instant::now());
            until("a while", || began.elapsed() > Duration::from_millis(500));
            is_held(held) && used(held) - before[0] < (used(other) - before[1]) / 10.0
        });
    }
}

#[test]
fn two_users_jobs_take_turns_in_their_sessions_and_are_as_before_however_the_service_ends() {
    let (_machine, _logout) = (Machine::with(&format!("{SCHEDULE}{UNHURRIED}")), Logout);
    let jobs = [(USERS[0], "job1"), (USERS[1], "job2")]
        .map(|(uid, name)| type_in(uid, name, "/payload/strict"));
    let homes = || jobs.map(|pid| Vec::from_iter(threads(pid).into_iter().map(cgroup)));
    until("their threads", || jobs.iter().all(|pid| threads(*pid).len() == 4));
    let users = || {
        let all = settings().into_iter();
        Vec::from_iter(all.filter(|(path, _)| path.starts_with("/sys/fs/cgroup/user.slice")))
    };
    let before = (users(), homes());
    assert!(cgroup(jobs[0]).unwrap().to_string_lossy().contains("/user-1001.slice/session-"));
    sh(&format!("consolidator register job1 --pid {}", jobs[0]));
    sh(&format!("consolidator register job2 --pid {}", jobs[1]));
    see_them_take_turns(jobs);
    // systemd then writes every setting of its own again.
    sh("systemctl daemon-reload");
    see_them_take_turns(jobs);

    for end in ["stop", "kill --kill-who main --signal KILL", "kill --signal KILL"] {
        let dropin = "/run/systemd/system/consolidator.service.d/once.conf";
        sh(&format!("printf '[Service]\nRestart=no\n' >{dropin}; systemctl daemon-reload"));
        until("a pause", || jobs.into_iter().any(is_held));
        sh(&format!("systemctl {end} consolidator"));
        until("the unit to end", || {
            ["failed", "inactive"].contains(&&*property("consolidator", "ActiveState"))
        });
        assert_eq!((users(), homes()), before, "after {end}");
        sh(&format!("rm {dropin}; systemctl daemon-reload; systemctl start consolidator"));
    }

    // A user who is logged out in a pause leaves nothing behind.
    until("a pause", || is_held(jobs[1]));
    let session = gate_cgroups(jobs[1]).pop_first().unwrap().parent().unwrap().to_owned();
    sh("loginctl terminate-user 1002");
    until("the session to end", || !is_alive(jobs[1]) && !session.exists());
    see_it_run(jobs[0]);
    assert_eq!(status()["restore_failures"], 0);
}

#[test]
fn systemd_can_still_stop_a_job_gently_and_reload_a_service() {
    let _machine = Machine::with(&format!("{SCHEDULE}{UNHURRIED}"));
    std::fs::write("/tmp/saves", format!("trap 'sleep 2; >/tmp/saved; exit' TERM; {BUSY}"))
        .unwrap();
    service("run", "exec systemd-run --quiet --scope --unit job-saves sh /tmp/saves");
    until("its scope", || {
        try_sh("consolidator register job1 --unit job-saves.scope").status.success()
    });
    for (name, flags) in [("job2", "-p Delegate=yes"), ("plain", "")] {
        sh(&format!(
            "systemd-run --quiet --collect --unit job-{name} {flags} -p ExecReload=/bin/true sh -c '{BUSY}'
             consolidator register {name} --unit job-{name}"
        ));
    }
    assert_eq!(group(&status(), "plain")["gate"], "none");
    see_them_take_turns([pid_of("job1"), pid_of("job2")]);
    sh("systemctl reload job-job2 job-plain");
    until("a pause", || is_held(pid_of("job1")));
    sh("systemctl stop job-saves.scope; rm /tmp/saved");
}

#[test]
fn an_ordinary_users_jobs_take_turns_with_no_service() {
    let (_machine, _logout) = (Machine::with(""), Logout);
    sh("systemctl stop consolidator");
    std::fs::write("/tmp/turns.toml", format!("{SCHEDULE}{UNHURRIED}")).unwrap();
    let run = "consolidator run -j2 --config /tmp/turns.toml /payload/strict /payload/strict";
    let run = type_in(USERS[0], "run", run);
    let jobs = find("the jobs", || {
        let pids = stdout(&try_sh("pgrep -x strict"));
        Vec::from_iter(pids.lines().flat_map(str::parse)).try_into().ok()
    });
    see_them_take_turns(jobs);
    let made = gate_cgroups(jobs[0]).pop_first().unwrap();
    assert!(made.to_string_lossy().contains("/user@1001.service/"), "{made:?}");
    sh("touch ~user1/end");
    until("the batch to end", || !is_alive(run) && !made.exists());
    sh("rm ~user1/end");
    assert!(
        !screen("run").contains("failed") && !screen("run").contains("--gate"),
        "{}",
        screen("run")
    );
}
