//! Groups come and go, and the guardian fails, while other groups take turns.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::sandbox::*;

const MAX_PAUSE: Duration = Duration::from_secs(2);
const BETWEEN_VISITORS: Duration = Duration::from_millis(50);

fn cpu_ticks(pid: u32) -> f64 {
    let stat = procfs::process::Process::new(pid as i32).unwrap().stat().unwrap();
    (stat.utime + stat.stime) as f64
}

fn register(sandbox: &Sandbox, name: &str, pid: u32) {
    let request = json!({"version": 1, "request": "register", "name": name, "pids": [pid]});
    let answer = sandbox.ask(&request.to_string());
    assert!(answer["ok"].is_array(), "{answer}");
}

/// Looks at the jobs until `done`. Returns each one's longest pause, and how often all ran at once.
fn watch(jobs: [u32; 2], done: impl Fn() -> bool) -> ([Duration; 2], f64) {
    let (mut ran_at, mut longest) = ([Instant::now(); 2], [Duration::ZERO; 2]);
    let (mut looks, mut crowded) = (0.0, 0.0);
    while !done() {
        let paused = jobs.map(is_paused);
        for job in 0..2 {
            match paused[job] {
                true => longest[job] = longest[job].max(ran_at[job].elapsed()),
                false => ran_at[job] = Instant::now(),
            }
        }
        looks += 1.0;
        crowded += f64::from(paused == [false; 2]);
        std::thread::sleep(Duration::from_millis(5));
    }
    (longest, crowded / looks)
}

/// With root, the two jobs are different users'.
#[test]
fn barrier_jobs_share_equally_while_twenty_groups_a_second_come_and_go() {
    let _machine = own_machine();
    let width = std::thread::available_parallelism().unwrap().get();
    if width < 2 {
        return skip_for_hardware("there is only one CPU");
    }
    let mut sandbox = Sandbox::public();
    sandbox.daemon("auto", &format!("max_pause = '{}s'", MAX_PAUSE.as_secs()));
    let jobs = [("a", 60001), ("b", 60002)].map(|(name, uid)| {
        let user = format!("setpriv --reuid {uid} --regid {uid} --clear-groups");
        let user = if is_root() { &user } else { "" };
        sandbox.start(&format!("exec {user} $C exec {name} -- $C workload {width} 1000000000"));
        pids(&sandbox.status_when(name, |status| !pids(status, name).is_empty()), name)[0]
    });
    let (mut visitors, mut count) = (VecDeque::new(), 0);
    let mut visit = |sandbox: &mut Sandbox| {
        let (began, pid) = (Instant::now(), sandbox.start(IDLE));
        count += 1;
        register(sandbox, &format!("visitor{count}"), pid);
        visitors.push_back(pid);
        if visitors.len() > 3 {
            kill(visitors.pop_front().unwrap(), Signal::SIGKILL);
        }
        std::thread::sleep(BETWEEN_VISITORS.saturating_sub(began.elapsed()));
    };
    // The daemon must find the turns under churn too.
    until("turns to be enforced", || {
        (0..10).for_each(|_| visit(&mut sandbox));
        sandbox.status()["phase"] == "enforcing"
    });

    let (before, end) = (jobs.map(cpu_ticks), Instant::now() + Duration::from_secs(15));
    let (longest, crowded) = std::thread::scope(|scope| {
        let watcher = scope.spawn(|| watch(jobs, || Instant::now() > end));
        while Instant::now() < end {
            visit(&mut sandbox);
        }
        watcher.join().unwrap()
    });
    let used = [0, 1].map(|job| cpu_ticks(jobs[job]) - before[job]);
    let equal = (used[0] + used[1]) / 2.0;
    note(&format!("churn: ticks {used:?}, longest pauses {longest:?}, crowded {crowded:.2}"));
    assert!(used.iter().all(|ticks| *ticks >= 0.9 * equal));
    assert!(crowded < 0.25 && longest.iter().all(|pause| *pause <= MAX_PAUSE));
}

#[test]
fn an_arrival_a_departure_and_a_reload_leave_other_groups_paused() {
    let _machine = share_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        let daemon = sandbox.daemon(gate, &(TURNS.replace("60ms", "60s") + "max_pause = '600s'"));
        let jobs = [sandbox.job("a", IDLE), sandbox.job("b", IDLE)];
        let paused = find("a pause", || jobs.into_iter().position(is_paused));
        let pauses = |sandbox: &Sandbox| {
            let timeline = sandbox.ask(&json!({"version": 1, "request": "timeline"}).to_string());
            timeline["ok"]["pauses_ms_ago"][["a", "b"][paused]].as_array().unwrap().len()
        };
        let before = pauses(&sandbox);
        let visitor = sandbox.start(IDLE);
        sandbox.ok(&format!("register c --pid {visitor} --never-pause"));
        sandbox.ok("unregister c");
        kill(daemon, Signal::SIGHUP);
        until("the reload", || sandbox.read("err").contains("reloaded"));
        assert_eq!((is_paused(jobs[paused]), pauses(&sandbox)), (true, before), "{gate}");
    }
}

#[test]
fn the_engine_is_told_of_plans_that_were_not_applied_for_want_of_a_guardian() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox
        .write("config.toml", format!("record = 'trace'\ngate = 'signal'\n[scheduler]\n{TURNS}"));
    let daemon = sandbox.daemon_again();
    let jobs = [sandbox.job("a", IDLE), sandbox.job("b", IDLE)];
    see_turns(jobs[0], 1);
    // A daemon that can open no descriptor cannot start another guardian.
    let guardian = sandbox.status()["guardian_pid"].as_u64().unwrap() as u32;
    let limit = |files: &str| {
        let limited = sandbox.shell(&format!("prlimit --pid {daemon} --nofile={files}:")).status();
        assert!(limited.unwrap().success());
    };
    limit("3");
    kill(guardian, Signal::SIGKILL);
    until("the engine to be told", || {
        let trace = sandbox.read("trace");
        let mut steps = trace.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        steps.any(|step| step["event"] == "unapplied" && step["plan"]["paused"] == json!([]))
    });
    assert!(!jobs.into_iter().any(is_paused));
    limit("1024");
    see_turns(jobs[0], 2);
}
