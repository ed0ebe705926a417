//! Secure groups, the shuffler and the detector, on real processes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;

use serde_json::{Value, json};

use crate::sandbox::*;

/// Works a little, and forks.
const FORKING: &str = "while :; do (i=0; while [ $i -lt 300 ]; do i=$((i + 1)); done); done";

/// From `perf script`: how many turns on a CPU each of two programs had, and how many of them began
/// while the other was on one. A process that has exited is the kernel's to clear away, and may
/// have been reaped, and be out of sight, before it leaves its CPU.
fn overlaps(script: &str) -> ([u32; 2], Vec<&str>) {
    let (mut running, mut turns, mut overlaps) = (BTreeMap::new(), [0; 2], Vec::new());
    let mut exited = BTreeSet::new();
    for line in script.lines().filter(|line| line.contains("PERF_RECORD_")) {
        let [task, cpu] = [0, 1].map(|at| line.split(['[', ']']).nth(at).unwrap());
        let pid = task.split_whitespace().last().unwrap();
        if let Some((_, child)) = line.split_once("PERF_RECORD_FORK(") {
            exited.remove(child.split(':').next().unwrap());
        }
        if line.contains("PERF_RECORD_EXIT") {
            exited.insert(pid);
        } else if !line.contains("PERF_RECORD_SWITCH_CPU_WIDE") {
            continue;
        }
        let who = ["secret ", "other "].iter().position(|name| line.trim_start().starts_with(name));
        running.remove(cpu);
        if let Some(who) = who.filter(|_| line.contains(" IN ") && !exited.contains(pid)) {
            overlaps.extend(running.values().any(|other| *other != who).then_some(line));
            running.insert(cpu, who);
            turns[who] += 1;
        }
    }
    (turns, overlaps)
}

#[test]
fn perf_sees_no_overlap_with_another_tenant_over_a_thousand_changes_of_slot() {
    let _machine = own_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        let perf = "perf record -q -a -e dummy --switch-events -m 16M --no-buildid -o perf.data";
        if !sandbox.shell(&format!("{perf} true")).output().unwrap().status.success() {
            return skip("perf cannot record every CPU's switches");
        }
        sandbox.daemon(gate, "gamma = '10ms'\n");
        let [secret, _] = ["secret", "other"].map(|name| {
            sandbox.copy("/bin/sh", name);
            sandbox.job(name, &format!("exec ./{name} -c '{FORKING}'"))
        });
        let watch = |sandbox: &mut Sandbox, until: &dyn Fn(&Value) -> bool| {
            let perf = sandbox
                .start(&format!("rm -f ready; exec {perf} sh -c 'echo $$ >ready; exec sleep 600'"));
            sandbox.pid_in("ready");
            sandbox.status_when("the slots to pass", until);
            kill(perf, Signal::SIGINT);
            sandbox.wait(perf);
            let script = "rm ready; perf script -i perf.data --show-switch-events --show-task-events --show-lost-events -F comm,tid,cpu,time";
            stdout(&sandbox.shell(script).output().unwrap())
        };
        let worked = |status: &Value| group(status, "other")["own_cpu_s"].as_f64() > Some(1.0);
        assert!(
            !overlaps(&watch(&mut sandbox, &worked)).1.is_empty(),
            "they should overlap at first"
        );

        sandbox.ok(&format!("register secret --pid {secret} --secure time"));
        assert_eq!(sandbox.status()["schedule"], json!([["other"], ["secret"]]));
        let script =
            watch(&mut sandbox, &|status| status["handovers"]["confirmed"].as_u64() > Some(1200));
        let (turns, overlaps) = overlaps(&script);
        assert!(turns.iter().all(|turns| *turns > 1000) && !script.contains("LOST"), "{turns:?}");
        assert!(overlaps.is_empty(), "{gate}: {overlaps:#?}");
    }
}

#[test]
fn an_idle_tenant_is_paused_too_its_own_are_not_and_a_crash_is_reported() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let daemon = sandbox.daemon("auto", "gamma = '1s'\n");
    let [secret, friend, other] = [0; 3].map(|_| sandbox.start(IDLE));
    sandbox.ok(&format!("register secret --pid {secret} --secure time --tenant a"));
    sandbox.ok(&format!("register friend --pid {friend} --tenant a"));
    assert_eq!(sandbox.status()["schedule"], json!([["secret", "friend"]]));
    sandbox.ok(&format!("register other --pid {other}"));
    assert_eq!(sandbox.status()["schedule"], json!([["other"], ["secret", "friend"]]));
    [secret, friend, other].into_iter().for_each(|pid| see_turns(pid, 2));

    // Whoever's turn it is, a newcomer does not run beside the secure group once it is registered.
    for waiting in [other, secret] {
        let newcomer = sandbox.start(IDLE);
        until("a pause", || is_paused(waiting));
        sandbox.ok(&format!("register other --pid {newcomer}"));
        assert_ne!([secret, newcomer, secret].map(is_paused), [false; 3]);
        see_turns(newcomer, 1);
    }
    assert_eq!(sandbox.status()["isolation_lost"], false);
    sandbox.ok("off");
    let late = sandbox.start(IDLE);
    sandbox.refuses(&format!("register late --pid {late} --secure time"), "the daemon is off");
    sandbox.ok("on");
    for options in ["--never-pause", "--class latency"] {
        sandbox.refuses(
            &format!("register late --pid {late} {options}"),
            "secret must run alone at times",
        );
    }
    if !std::path::Path::new(shim::DEVICE).exists() {
        sandbox.refuses(&format!("register late --pid {late} --secure full"), "needs the shim");
        sandbox.refuses("register late --exe /no/such/program --secure full", "needs the shim");
        sandbox.refuses("exec late --secure full -- echo ran", "needs the shim");
    }

    kill(daemon, Signal::SIGKILL);
    until("the guardian's report", || sandbox.read("err").contains("isolation of secret was lost"));
    assert!(![secret, friend, other].into_iter().any(is_paused));
    sandbox.wait(daemon);
    assert!(stderr(&sandbox.ok("restore")).contains("isolation of secret was lost"));
    sandbox.daemon_again();
    assert_eq!(sandbox.status()["isolation_lost"], true);
    see_turns(other, 1);
    sandbox.ok("on");
    assert_eq!(sandbox.status()["isolation_lost"], false);
}

#[test]
fn a_breach_is_reported_even_if_the_secure_group_leaves_at_once() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    sandbox.daemon("signal", "gamma = '1s'\n");
    let (other, secret) = (sandbox.job("other", IDLE), sandbox.start(IDLE));
    sandbox.ok(&format!("register secret --pid {secret} --secure time"));
    see_turns(secret, 1);
    until("a breach", || {
        // Earlier than this, the secure group would be kept waiting, and there would be no breach.
        if is_paused(other) && !is_paused(secret) {
            kill(other, Signal::SIGCONT);
        }
        sandbox.status()["handovers"]["breaches"].as_u64() > Some(0)
    });
    sandbox.ok("unregister secret");
    assert_eq!(sandbox.status()["isolation_lost"], true);
}

/// Of 300 looks while `meddle` goes on, how many found both groups running, and how many the secure one.
fn looks(secret: u32, other: u32, meddle: impl Fn()) -> (usize, usize) {
    let look = |_| {
        meddle();
        std::thread::sleep(std::time::Duration::from_millis(7));
        [secret, other, secret].map(is_paused)
    };
    let seen: Vec<_> = (0..300).map(look).collect();
    let both = seen.iter().filter(|paused| **paused == [false; 3]).count();
    (both, seen.iter().filter(|paused| !paused[0]).count())
}

#[test]
fn a_tenant_cannot_escape_by_registering_in_place_and_resuming_itself() {
    let _machine = share_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        sandbox.daemon(if gate == "signal" { gate } else { "auto" }, "gamma = '300ms'\n");
        let [secret, other] = [0; 2].map(|_| sandbox.start(IDLE));
        let request = json!({"version": 2, "request": "register", "name": "other", "pids": [other], "in_place": true});
        assert!(sandbox.ask(&request.to_string())["ok"].is_array());
        sandbox.ok(&format!("register secret --pid {secret} --secure time"));
        let resume = || kill(other, Signal::SIGCONT);
        if gate == "signal" {
            // Nothing can hold it, so the secure group waits from the first escape on.
            until("the secure group to wait", || {
                resume();
                group(&sandbox.status(), "secret")["waits_for_isolation"] == true
            });
            assert_eq!(looks(secret, other, resume), (0, 0));
        } else {
            let (both, ran) = looks(secret, other, resume);
            assert!(both == 0 && ran > 0, "{both} {ran}");
            assert_eq!(sandbox.status()["isolation_lost"], false);
        }
    }
}

#[test]
fn a_tenant_cannot_escape_by_naming_a_thread_as_a_migration_does() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    sandbox.daemon("auto", "gamma = '300ms'\n");
    sandbox.copy("/bin/sh", "qemu-system-x86_64");
    let rename = "printf \"CPU 0/KVM\" >/proc/$$/comm; echo $$ >vm.pid; read -r _ <go; printf mig/src/main >/proc/$$/comm; read -r _ <go2";
    sandbox.start(&format!("mkfifo go go2; exec ./qemu-system-x86_64 -c '{rename}'"));
    let (other, secret) = (sandbox.pid_in("vm.pid"), sandbox.start(IDLE));
    sandbox.ok("register other --qemu vm.pid");
    sandbox.ok(&format!("register secret --pid {secret} --secure time"));
    see_turns(other, 1);
    sandbox.write("go", "\n");
    sandbox.status_when("the migration", |status| status.to_string().contains("migrating"));
    assert_eq!(looks(secret, other, || ()), (0, 0));
    let status = sandbox.status();
    assert_eq!(group(&status, "secret")["waits_for_isolation"], true);
    assert_eq!(status["isolation_lost"], false);
    sandbox.ok("unregister other");
    until("the secure group to run", || !is_paused(secret));
}

#[test]
fn a_secure_group_is_refused_beside_one_that_cannot_be_paused_now() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    sandbox.daemon("signal", "");
    let [vm, secret] = [0; 2].map(|_| sandbox.start(IDLE));
    let mut request = json!({"version": 2, "request": "register", "name": "vm", "pids": [vm],
                             "qmp": sandbox.path("silent"), "in_place": true, "keepers": true});
    assert!(
        sandbox.ask(&request.to_string())["refused"].to_string().contains("do not go together")
    );
    request["keepers"] = false.into();
    assert!(sandbox.ask(&request.to_string())["ok"].is_array());
    sandbox.status_when("a reading", |status| status.to_string().contains("it is migrating"));
    sandbox.refuses(
        &format!("register secret --pid {secret} --secure time"),
        "vm cannot be paused now",
    );
}

#[test]
fn a_daemon_that_would_pass_over_secure_is_made_to_refuse_it() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("runtime")).unwrap();
    let listener = UnixListener::bind(sandbox.path("runtime/socket")).unwrap();
    // It answers as a daemon that knows only version 1 does.
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            for line in BufReader::new(&stream).lines().map_while(Result::ok) {
                let known = serde_json::from_str::<Value>(&line).unwrap()["version"] == 1;
                let answer = if known { json!({"ok": []}) } else { json!({"refused": "version"}) };
                writeln!(&stream, "{answer}").unwrap();
            }
        }
    });
    sandbox.refuses("exec a --secure time -- echo ran", "version");
}

#[test]
fn shuffling_brings_the_worst_pair_near_the_bound() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let cpus: Vec<u32> = allowed(std::process::id()).iter().take(2).collect();
    let config = |mode| {
        format!(
            "[scheduler]\ngamma = '20ms'\nschedule = [['none']]\n[protect]\nshuffle = '{mode}'\n"
        )
    };
    sandbox.write("config.toml", config("measure"));
    let daemon = sandbox.start(&format!(
        "exec taskset -c {},{} $C daemon --config config.toml",
        cpus[0],
        cpus[cpus.len() - 1]
    ));
    let status = sandbox.status_when("the daemon", |status| !status.is_null());
    if status["exposure"].is_null() || cpus.len() < 2 {
        return skip("it needs two CPUs, and their switch records");
    }
    let jobs = [0, 1, 1, 1, 1]
        .map(|cpu| sandbox.start(&format!("exec taskset -c {} sh -c '{BUSY}'", cpus[cpu])));
    until("the pinning", || jobs.iter().all(|job| allowed(*job).len() == 1));
    jobs.iter().for_each(|job| drop(sandbox.ok(&format!("register job{job} --pid {job}"))));
    let worst = |status: &Value| status["exposure"]["worst"]["share"].as_f64().unwrap_or(0.0);
    sandbox.status_when("a pair that always runs together", |status| worst(status) > 0.9);

    sandbox.write("config.toml", config("on"));
    kill(daemon, Signal::SIGHUP);
    let status =
        sandbox.status_when("the slots", |status| status["exposure"]["slots"].as_u64() > Some(600));
    assert!(
        status["exposure"]["bound"] == 0.25 && worst(&status) < 0.4,
        "{:#}",
        status["exposure"]
    );
    sandbox.ok("off");
    assert_eq!(
        jobs.map(|job| allowed(job).to_string()),
        [0, 1, 1, 1, 1].map(|cpu| cpus[cpu].to_string())
    );
}

fn counts(kind: &str) -> Value {
    let [l2, llc, write_backs, tlb] = match kind {
        "benign" => [20, 5, 40, 2],
        "lines" => [90, 80, 2, 5],
        _ => [30, 10, 40, 120],
    };
    json!({"pattern": kind, "cycles": 1 << 30, "l1_misses": 100, "l2_misses": l2, "llc_misses": llc,
           "l2_write_backs": write_backs, "l2_lines_in": 100, "tlb_misses": tlb})
}

#[test]
fn replayed_counts_raise_an_alert_and_a_mitigation_that_a_child_keeps_until_it_clears() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let runs = ["benign", "lines", "pages"].map(|kind| format!("{}\r\n\r\n", counts(kind)));
    sandbox.write("runs", format!("\u{feff}{}", runs.concat()));
    sandbox.write("counts", "");
    sandbox.write("later", r#"{"version": 2, "pattern": "benign"}"#);
    sandbox.refuses("calibrate --from later", "it has version 2");
    let thresholds = stdout(&sandbox.ok("calibrate --from runs"));
    sandbox.daemon(
        "auto",
        &format!("gamma = '100ms'\n[detector]\nreplay = 'counts'\nsuspect_at = 5\n{thresholds}"),
    );
    let suspect = sandbox.job("suspect", "until [ -e go ]; do sleep 0.1; done; sleep 600 & echo $! >child; until [ -e end ]; do sleep 0.1; done");
    let (calm, all) = (sandbox.job("calm", IDLE), allowed(suspect));
    let replay = |pid: u32, kind, windows| {
        let mut line = counts(kind);
        line["pid"] = pid.into();
        let mut file = std::fs::File::options().append(true).open(sandbox.path("counts")).unwrap();
        file.write_all(format!("{line}\n").repeat(windows).as_bytes()).unwrap();
    };
    replay(calm, "lines", 4);
    replay(suspect, "lines", 5);
    let status =
        sandbox.status_when("the alert", |status| group(status, "suspect")["suspect"] == true);
    assert_eq!(
        (&group(&status, "calm")["suspect"], &status["detector"]),
        (&json!(false), &json!("replay"))
    );
    assert!(sandbox.read("err").contains(&format!(
        "suspect is suspected of using a cache side channel, in process {suspect}"
    )));
    assert_eq!(status["schedule"], json!([["calm"], ["suspect"]]));
    see_turns(suspect, 2);
    assert!(all.len() == 1 || allowed(suspect).shared(&allowed(calm)) == 0);

    sandbox.write("go", "");
    let child = sandbox.pid_in("child");
    sandbox.write("end", "");
    sandbox.status_when("the parent to end", |status| pids(status, "suspect") == [child]);
    see_turns(child, 20);
    replay(child, "benign", 5);
    let status =
        sandbox.status_when("the release", |status| group(status, "suspect")["suspect"] == false);
    assert_eq!(
        (&status["schedule"], &group(&status, "suspect")["alerts"]),
        (&json!([["suspect", "calm"]]), &json!(1))
    );
    assert!(
        [child, calm].iter().all(|pid| allowed(*pid) == all && is_alive(*pid) && !is_paused(*pid))
    );
}

#[test]
fn without_counters_the_detector_says_that_it_is_unavailable() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    if std::path::Path::new("/sys/bus/event_source/devices/cpu").exists() {
        return skip_for_hardware("this machine has counters");
    }
    let thresholds =
        "l2_misses = 0.5\nllc_misses = 0.5\nwrite_backs = 0.2\ntlb_high = 0.6\ntlb_low = 0.3\n";
    sandbox.daemon("auto", &format!("[detector.thresholds]\n{thresholds}"));
    assert_eq!(sandbox.status()["detector"], "unavailable");
    assert!(stdout(&sandbox.ok("status")).contains("the detector is unavailable"));
    sandbox.refuses("calibrate", "the detector is unavailable");
}

#[test]
fn exec_mitigates_its_command_and_doctor_lists_the_kernels_mitigations() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let state = |flags: &str| {
        stdout(&sandbox.cli(&format!("exec a {flags} -- grep Speculation /proc/self/status")))
    };
    if !state("").contains("thread vulnerable") || !state("").contains("conditional enabled") {
        return skip_for_hardware("this machine has no per-process controls");
    }
    assert!(
        state("--mitigate").contains("thread mitigated")
            && state("--mitigate").contains("conditional disabled")
    );
    let one = state("--mitigate=store-bypass");
    assert!(one.contains("thread mitigated") && one.contains("conditional enabled"), "{one}");
    let spectre =
        std::fs::read_to_string("/sys/devices/system/cpu/vulnerabilities/spectre_v1").unwrap();
    assert!(stdout(&sandbox.ok("doctor")).contains(spectre.trim()));
}
