//! The default gate: it withholds CPU time, and a job can tell only by the clock.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::fit::support::{PROGRAMS, builds};
use crate::gangs::support::{auto, auto_with, barrier, family, found, on_two, wide};
use crate::sandbox::*;
use crate::scheduling::can_run;

const SLOTS: usize = 8;

fn builds_strict(sandbox: &Sandbox) -> bool {
    sandbox.write("strict.c", include_str!("../programs/strict.c"));
    builds(sandbox, "gcc -O1 -pthread strict.c -o strict")
}

/// Starts a batch of strict programs that take quick turns, once the file `go` exists.
fn quick_turns(sandbox: &mut Sandbox, flags: &str) -> u32 {
    let slots = Vec::from_iter((1..=SLOTS).map(|job| [format!("job{job}")]));
    let config = format!("[scheduler]\nschedule = {slots:?}\nmax_pause = '50ms'");
    sandbox.write("config.toml", config);
    let jobs = " ./strict".repeat(SLOTS);
    sandbox.start(&format!(
        "until [ -e go ]; do sleep 0.01; done; \
         exec $C run -j{SLOTS} --config config.toml --record trace {flags} {jobs}"
    ))
}

/// How often the set of paused groups has changed.
fn switches(sandbox: &Sandbox) -> usize {
    let trace = sandbox.read("trace");
    let lists = trace.split("\"paused\":[").skip(1).filter_map(|rest| rest.split(']').next());
    let mut lists = Vec::from_iter(lists);
    lists.dedup();
    lists.len()
}

#[test]
fn strict_programs_survive_10000_switches_as_root_and_as_an_ordinary_user() {
    let _machine = own_machine();
    if !can_run(false) || !has_priority_gate() {
        return;
    }
    let delegated = is_root().then(|| Delegated::to(NOBODY)).flatten();
    let mut sandboxes = vec![Sandbox::new()];
    sandboxes.extend(delegated.iter().map(|_| Sandbox::ordinary()));
    if !sandboxes.iter().all(builds_strict) {
        return;
    }
    let runs = Vec::from_iter(sandboxes.iter_mut().map(|sandbox| quick_turns(sandbox, "")));
    delegated.iter().for_each(|cgroup| cgroup.admit(runs[1]));
    sandboxes.iter().for_each(|sandbox| sandbox.write("go", ""));
    for sandbox in &sandboxes {
        let status = sandbox.any_status_when("the jobs", |status| {
            pids(status, "job8").into_iter().any(|pid| threads(pid).len() == 4)
        });
        assert_eq!(group(&status, "job8")["gate"], "priority");
        for _ in 0..3 {
            until("a pause", || pids(&status, "job8").into_iter().any(is_held));
            until("a turn", || !pids(&status, "job8").into_iter().any(is_held));
        }
    }
    for (sandbox, run) in sandboxes.iter_mut().zip(runs) {
        within(Duration::from_secs(400), "10,000 switches", || {
            std::thread::sleep(Duration::from_secs(2));
            assert!(is_alive(run), "{}", sandbox.read("err"));
            (switches(sandbox) > 10_000).then_some(())
        });
        sandbox.write("end", "");
        assert!(sandbox.wait(run).success(), "{}", sandbox.read("err"));
    }
}

/// So the test above can fail.
#[test]
fn strict_programs_notice_a_stop_and_a_freeze() {
    let _machine = own_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        if builds_strict(&sandbox) {
            sandbox.write("go", "");
            quick_turns(&mut sandbox, &format!("--gate {gate}"));
            until("a fatal error", || sandbox.read("err").contains("Interrupted system call"));
        }
    }
}

#[test]
fn no_byte_of_a_pipeline_is_lost_beside_a_job_that_spins() {
    let _machine = own_machine();
    for sandbox in [Sandbox::new(), Sandbox::ordinary()] {
        sandbox.write("emit.py", "import os\nfor _ in range(12): print(os.urandom(500_000).hex())");
        let python = "/usr/bin/python3 -u emit.py | gzip | gzip -d | wc -c >python";
        let dd = "dd if=/dev/urandom bs=1M count=12 status=none | gzip | gzip -d | wc -c >dd";
        sandbox.ok(&format!("run -j4 '{python}' '{dd}' '$C workload 2 1500' '$C workload 2 1500'"));
        assert_eq!([sandbox.read("python"), sandbox.read("dd")], ["12000012\n", "12582912\n"]);
    }
}

#[test]
fn a_job_that_is_listed_last_keeps_its_part_of_the_cpus() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if !can_run(true) || !has_priority_gate() {
        return;
    }
    sandbox.write("first", barrier("a"));
    sandbox.write("last", barrier("b"));
    sandbox.start("exec $C run -j2 'sh first' 'sh last'");
    let jobs = ["a", "b"].map(|name| sandbox.pid_in(name));
    see_turns(jobs[1], 2);
    let used = || jobs.map(|pid| threads(pid).into_iter().map(cpu_seconds).sum::<f64>());
    let before = used();
    until("some seconds of work", || used()[0] > before[0] + 10.0);
    let [first, last] = [0, 1].map(|job| used()[job] - before[job]);
    // The order shows, and the wait has a bound.
    assert!(last < first && last > first / 12.0, "{first} s and {last} s");
}

#[test]
fn a_kernel_that_gets_heartbeats_takes_turns_under_auto_and_answers() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if !can_run(true) || !has_priority_gate() || !builds(&sandbox, crate::fit::support::BLAS) {
        return;
    }
    let kernel = format!("{} /usr/bin/python3 {PROGRAMS}/kernel.py kernel", on_two());
    let parent = family(&mut sandbox, &[kernel, barrier("other")]);
    let (pid, port): (u32, u16) = find("the kernel", || {
        let text = sandbox.read("kernel");
        text.split_once(' ').and_then(|(pid, port)| pid.parse().ok().zip(port.parse().ok()))
    });
    let (mut client, other) =
        (TcpStream::connect(("127.0.0.1", port)).unwrap(), sandbox.pid_in("other"));
    auto(&mut sandbox, parent);
    // Under cgroup v2 the whole process is held, and may answer only in its turn.
    let mut beats_in_pauses = 0;
    until("heartbeats in pauses", || {
        beats_in_pauses += u32::from(is_held(pid));
        client.write_all(b"?").unwrap();
        client.read_exact(&mut [0]).unwrap();
        beats_in_pauses > 20
    });
    found(&sandbox, &[pid, other]);
}

#[test]
fn a_server_and_its_load_test_in_one_batch_do_not_take_turns() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    if !can_run(false) || !builds(&sandbox, crate::fit::support::BLAS) {
        return;
    }
    sandbox.write(
        "load.py",
        "import socket, time
client = socket.create_connection(('127.0.0.1', int(open('server').read().split()[1])))
end = time.time() + 5
while time.time() < end: client.send(b'?'), sum(range(20000)), client.recv(1)",
    );
    let python = format!("{} /usr/bin/python3", on_two());
    let load = format!("until [ -s server ]; do sleep 0.01; done; {python} load.py");
    sandbox.ok(&format!(
        "run --summary summary '{python} {PROGRAMS}/kernel.py server serves' '{load}'"
    ));
    let summary: Value = serde_json::from_str(&sandbox.read("summary")).unwrap();
    assert_eq!(summary["schedule"], json!([["job1", "job2"]]), "{summary:#}");
    assert!(group(&summary, "job1")["paused_s"].as_f64() < Some(1.0), "{summary:#}");
}

#[test]
fn only_a_jobs_busy_threads_are_held_and_all_go_home_when_it_is_released() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if !can_run(false) || !has_priority_gate() {
        return;
    }
    sandbox.daemon("priority", &TURNS.replace("60ms", "600ms"));
    let shell = sandbox.job("a", &format!("sleep 600 & echo $! >sleeper; {} & wait", barrier("a")));
    sandbox.job("b", &barrier("b"));
    let [sleeper, a, b] = ["sleeper", "a", "b"].map(|name| sandbox.pid_in(name));
    see_turns(a, 2);
    assert!(gate_cgroups(shell).is_empty() && gate_cgroups(sleeper).is_empty());
    let used = || [a, b].map(|pid| threads(pid).into_iter().map(cpu_seconds).sum::<f64>());
    until("a pause in which the other job gets nearly all", || {
        let (was_held, before, began) = (is_held(a), used(), Instant::now());
        until("a while", || began.elapsed() > Duration::from_millis(200));
        let [ours, theirs] = [0, 1].map(|job| used()[job] - before[job]);
        was_held && is_held(a) && ours < theirs / 10.0
    });
    let made = gate_cgroups(a);
    sandbox.ok("unregister a");
    until("its cgroup to go", || !made.iter().any(|dir| dir.exists()));
    assert!(threads(a).into_iter().all(|tid| cpu_cgroup(tid) == cpu_cgroup(shell)));
}

#[test]
fn plain_linux_is_tried_with_the_jobs_back_in_their_session() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if !can_run(true) || !has_priority_gate() {
        return;
    }
    let home = cpu_cgroup(std::process::id()).unwrap();
    let setting = std::fs::read_to_string("/proc/sys/kernel/sched_autogroup_enabled");
    let is_root = !home.join("../cgroup.procs").exists() && !home.join("cgroup.type").exists();
    if !is_root || !setting.is_ok_and(|it| it == "1\n") {
        return skip_for_hardware("sessions have no weight of their own here");
    }
    sandbox.daemon("priority", "tau = '400ms'");
    for name in ["a", "b"] {
        let program = wide(&sandbox, name);
        sandbox.job(name, &format!("exec {program}"));
    }
    let a = sandbox.pid_in("a");
    let mut made = Vec::new();
    until("a pause", || {
        made = Vec::from_iter(gate_cgroups(a));
        !made.is_empty()
    });
    until("its threads to leave a cgroup that is kept", || {
        let has_left = gate_cgroups(a).is_empty();
        std::thread::sleep(Duration::from_millis(100));
        has_left && made.iter().all(|dir| dir.exists())
    });
}

#[test]
fn a_paused_job_has_idle_cpus_unless_the_turn_needs_them_all_and_it_only_computes() {
    let _machine = own_machine();
    if !can_run(false) || !has_priority_gate() {
        return;
    }
    let ticking = "/usr/bin/python3 -c 'import threading, time\n\
        def tick():\n while True: time.sleep(0.01)\n\
        threading.Thread(target=tick, daemon=True).start()\nwhile True: pass'";
    let busy = "sh -c 'while :; do :; done'";
    for (running, paused, has_quota) in [(2, busy, true), (1, busy, false), (2, ticking, false)] {
        let mut sandbox = Sandbox::new();
        sandbox.start(&format!("exec {} $C daemon --schedule a/b", on_two()));
        sandbox.status_when("the daemon", |status| !status.is_null());
        sandbox.job("a", &format!("exec {} $C workload {running} 1000000000", on_two()));
        let job = sandbox.job("b", &format!("exec {} {paused}", on_two()));
        // Its first pauses come before either job is known.
        for _ in 0..4 {
            until("a pause", || is_held(job));
            until("a turn", || !is_held(job));
        }
        until(&format!("a quota to be {has_quota} for {paused}"), || {
            is_held(job) && has_gate_quota(job) == has_quota && is_held(job)
        });
        // It is set a moment after the weight, so its absence counts only over a whole pause.
        until("a turn", || {
            assert!(has_quota || !has_gate_quota(job), "{paused}");
            !is_held(job)
        });
    }
}

#[test]
fn without_the_gate_nothing_is_stopped_and_each_command_names_the_way_to_ask() {
    let _machine = own_machine();
    if !is_root() || !can_run(false) {
        return skip("it needs root, to become a user who has no cgroup");
    }
    let mut sandbox = Sandbox::ordinary();
    let daemon = sandbox.daemon("priority", TURNS);
    until("the daemon's advice", || sandbox.read("err").contains("`--gate signal`"));
    let jobs = ["a", "b"].map(|name| {
        sandbox.start(&barrier(name));
        let pid = sandbox.pid_in(name);
        let advice = stderr(&sandbox.ok(&format!("register {name} --pid {pid}")));
        assert!(advice.contains("cannot write") && advice.contains("`--gate signal`"), "{advice}");
        pid
    });
    let status = sandbox.status_when("a second of contention", |status| {
        assert!(!jobs.into_iter().any(is_paused));
        jobs.iter().all(|pid| threads(*pid).into_iter().map(cpu_seconds).sum::<f64>() > 1.0)
            && !status.is_null()
    });
    let gates = |status: &Value| ["a", "b"].map(|name| group(status, name)["gate"].clone());
    assert_eq!(gates(&status), [json!("none"), json!("none")]);

    for (name, pid) in ["a", "b"].into_iter().zip(jobs) {
        sandbox.ok(&format!("unregister {name}"));
        let asked = sandbox.ok(&format!("register {name} --pid {pid} --gate signal"));
        assert!(!stderr(&asked).contains("--gate"), "{asked:?}");
    }
    until("a stop", || state(jobs[0]) == Some('T'));
    kill(daemon, Signal::SIGTERM);
    sandbox.wait(daemon);
    jobs.into_iter().for_each(|pid| kill(pid, Signal::SIGKILL));

    let batch = stderr(&sandbox.ok("run -j2 '$C workload 2 600' '$C workload 2 600'"));
    assert_eq!(batch.matches("--gate signal").count(), 1, "{batch}");
    let quiet = stderr(&sandbox.ok("run 'sleep 0.5' 'sleep 0.5'"));
    assert!(!quiet.contains("--gate"), "{quiet}");

    let parent = family(&mut sandbox, &[barrier("c"), barrier("d")]);
    sandbox.write("err", "");
    let watching = auto(&mut sandbox, parent);
    until("its advice", || sandbox.read("err").contains("`--gate signal`"));
    kill(watching, Signal::SIGINT);
    sandbox.wait(watching);
    auto_with(&mut sandbox, parent, "--gate signal");
    let gang = sandbox.pid_in("c");
    until("a stop", || state(gang) == Some('T'));
}
