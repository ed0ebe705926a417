//! However the daemon ends, every job runs again.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::json;

use crate::sandbox::*;

const MOMENTS: u64 = 100;
const MAX_PAUSE: Duration = Duration::from_millis(300);
const SECOND: Duration = Duration::from_secs(1);

/// Strikes a daemon at a seeded moment, from during registration to the tenth switch or so.
/// Returns whether a job was paused just then.
fn strike(gate: &str, seed: u64, signal: Signal, limit: Duration) -> bool {
    let mut sandbox = Sandbox::new();
    let daemon = sandbox.daemon(gate, &(TURNS.replace("60ms", "10ms") + "max_pause = '300ms'"));
    let sum = "cat | { s=0; while read n; do s=$((s+n)); done; echo $s; }";
    // The priority gate holds only what is busy, so there the shell spins until the sum is done.
    let script = &match gate {
        "priority" => format!("exec 3<&0; {{ {sum}; >$$; }} <&3 & until [ -e $$ ]; do :; done"),
        _ => format!("(sleep 600 >/dev/null &); {sum}"),
    };
    let start =
        || sandbox.shell(script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut jobs = [start(), start()];
    let home = cgroup(jobs[0].id());
    let mut connections = Vec::new();
    for (name, job) in ["a", "b"].iter().zip(&mut jobs) {
        job.stdin.as_mut().unwrap().write_all("7\n".repeat(1000).as_bytes()).unwrap();
        let request =
            json!({"version": 1, "request": "register", "name": name, "pids": [job.id()]});
        connections.push(sandbox.send(&request.to_string()));
    }
    if gate == "priority" && !seed.is_multiple_of(3) {
        until("a pause", || jobs.iter().any(|job| is_paused(job.id())));
    }
    std::thread::sleep(Duration::from_micros(
        Pcg64Mcg::seed_from_u64(seed).random_range(0..150_000),
    ));
    let mut caught = jobs.iter().any(|job| is_paused(job.id()));
    kill(daemon, signal);
    let struck = Instant::now();
    until("the signal to land", || state(daemon).is_none_or(|state| "TZ".contains(state)));
    if signal == Signal::SIGSTOP {
        // A daemon that hangs with nothing paused is given longer.
        caught = jobs.iter().any(|job| is_paused(job.id()));
    }

    within(
        limit.saturating_sub(struck.elapsed()),
        &format!("{gate} jobs to run, seed {seed}"),
        || {
            sandbox
                .processes()
                .into_iter()
                .all(|pid| pid == daemon || !is_paused(pid))
                .then_some(())
        },
    );
    if signal == Signal::SIGKILL || caught {
        until("the guardian to finish", || !sandbox.path("runtime/undo.jsonl").exists());
        assert!(jobs.iter().all(|job| cgroup(job.id()) == home));
        assert!(sandbox.processes().into_iter().all(|pid| gate_cgroups(pid).is_empty()));
    }
    for mut job in jobs {
        job.stdin.as_mut().unwrap().write_all(b"1\n").unwrap();
        assert_eq!(stdout(&job.wait_with_output().unwrap()), "7001\n");
    }
    caught
}

fn strike_often(signal: Signal, limit: Duration, at_once: u64) {
    let _machine = own_machine();
    for gate in all_gates() {
        let lane = |lane| {
            (lane..MOMENTS)
                .step_by(at_once as usize)
                .filter(|&seed| strike(gate, seed, signal, limit))
                .count()
        };
        let caught: usize = std::thread::scope(|scope| {
            let lanes: Vec<_> =
                (0..at_once).map(|number| scope.spawn(move || lane(number))).collect();
            lanes.into_iter().map(|lane| lane.join().unwrap()).sum()
        });
        assert!(caught >= 30, "only {caught} of the moments fell in a pause by {gate}");
    }
}

#[test]
fn jobs_survive_sigkill_at_100_moments() {
    strike_often(Signal::SIGKILL, SECOND, 2);
}

#[test]
fn jobs_survive_a_hang_at_100_moments() {
    strike_often(Signal::SIGSTOP, MAX_PAUSE + SECOND, 5);
}

#[test]
fn a_daemon_that_stalls_within_the_pause_limit_is_spared() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let daemon = sandbox.daemon("signal", &format!("{TURNS}max_pause = '20s'"));
    let jobs = [sandbox.job("a", IDLE), sandbox.job("b", IDLE)];
    stop_in_a_pause(daemon, || jobs.into_iter().any(is_paused));
    let stalled = Instant::now();
    until("many slots to pass", || {
        assert!(is_alive(daemon));
        stalled.elapsed() > 2 * SECOND
    });
    kill(daemon, Signal::SIGCONT);
    jobs.into_iter().for_each(|job| see_turns(job, 2));
}

#[test]
fn a_daemon_that_waits_for_a_cpu_is_spared() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let cpus = Vec::from_iter(allowed(std::process::id()).iter());
    let (true, [cpu, _, ..]) = (is_root(), &cpus[..]) else {
        return skip("starving a daemon needs root, and two CPUs");
    };
    let daemon = sandbox.daemon("signal", &format!("{TURNS}max_pause = '100ms'"));
    let jobs = [sandbox.job("a", IDLE), sandbox.job("b", IDLE)];
    see_turns(jobs[0], 2);
    // Linux may divide a CPU among sessions before it does among threads.
    let starve = format!(
        "taskset -pc {cpu} {daemon}; renice -n 19 {daemon}; echo 19 >/proc/{daemon}/autogroup
        echo -20 >/proc/self/autogroup; timeout 2.5 nice -n -20 taskset -c {cpu} sh -c '{BUSY}'"
    );
    sandbox.shell(&starve).output().unwrap();
    assert!(sandbox.status()["daemon_pid"] == daemon, "{}", sandbox.read("err"));
    let waited = procfs::process::Process::new(daemon as i32).unwrap().schedstat().unwrap();
    assert!(Duration::from_nanos(waited.run_delay) > SECOND);
    jobs.into_iter().for_each(|job| see_turns(job, 2));
}

#[test]
fn the_guardian_says_that_it_killed_a_hung_daemon() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let daemon = sandbox.daemon("signal", TURNS);
    let jobs = [sandbox.job("a", IDLE), sandbox.job("b", IDLE)];
    stop_in_a_pause(daemon, || jobs.into_iter().any(is_paused));
    until("its message", || sandbox.read("err").contains(&format!("killed daemon {daemon}")));
    assert!(!is_alive(daemon) && !jobs.into_iter().any(is_paused));
}

/// A daemon that has a job paused and will keep it so, and that job.
fn long_pause(sandbox: &mut Sandbox, gate: &str) -> (u32, u32, u32) {
    let daemon = sandbox.daemon(gate, &(TURNS.replace("60ms", "60s") + "max_pause = '600s'"));
    let job = if gate == "priority" { BUSY } else { IDLE };
    let jobs = [sandbox.job("a", job), sandbox.job("b", job)];
    let paused = find("a pause", || jobs.into_iter().find(|&pid| is_paused(pid)));
    (daemon, sandbox.status()["guardian_pid"].as_u64().unwrap() as u32, paused)
}

#[test]
fn restore_or_the_next_daemon_undoes_what_daemon_and_guardian_left() {
    let _machine = share_machine();
    for (gate, by_restore) in all_gates().into_iter().flat_map(|gate| [(gate, true), (gate, false)])
    {
        let mut sandbox = Sandbox::new();
        let (daemon, guardian, job) = long_pause(&mut sandbox, gate);
        let ours = gate_cgroups(job).pop_first().or_else(|| cgroup(job));
        kill(guardian, Signal::SIGSTOP);
        kill(daemon, Signal::SIGKILL);
        kill(guardian, Signal::SIGKILL);
        sandbox.wait(daemon);
        assert!(is_paused(job));
        if by_restore {
            sandbox.ok("restore");
            assert_eq!(
                sandbox.json("restore"),
                json!({"resumed": 0, "cgroups": 0, "affinities": 0, "settings": 0})
            );
        } else {
            // So that it does not take the job up again, and make it a new cgroup.
            std::fs::remove_file(sandbox.path("runtime/groups.json")).unwrap();
            sandbox.daemon(gate, "");
        }
        assert!(!is_paused(job) && is_alive(job));
        assert!(gate == "signal" || !ours.unwrap().exists());
    }
}

#[test]
fn a_clean_exit_resumes_jobs_and_takes_the_guardian_along() {
    let _machine = share_machine();
    for gate in all_gates() {
        let mut sandbox = Sandbox::new();
        let (daemon, guardian, job) = long_pause(&mut sandbox, gate);
        kill(daemon, Signal::SIGTERM);
        assert!(sandbox.wait(daemon).success());
        assert!(!is_paused(job) && is_alive(job) && !is_alive(guardian));
        assert_eq!(cgroup(job), cgroup(std::process::id()));
        assert_eq!(cpu_cgroup(job), cpu_cgroup(std::process::id()));
    }
}

#[test]
fn a_dead_guardian_is_replaced() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let (daemon, guardian, job) = long_pause(&mut sandbox, "signal");
    kill(guardian, Signal::SIGKILL);
    until("the replacement", || sandbox.read("err").contains("has been replaced"));
    kill(daemon, Signal::SIGKILL);
    until("the job to run", || !is_paused(job));
}

#[test]
fn restore_leaves_a_live_daemon_alone_and_off_releases_its_groups() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let (_, _, job) = long_pause(&mut sandbox, "signal");
    assert!(stderr(&sandbox.ok("restore")).contains("a daemon is running"));
    assert!(is_paused(job));
    sandbox.ok("off");
    let status = sandbox.json("status");
    assert!(!is_paused(job));
    assert_eq!((&status["phase"], &status["schedule"]), (&json!("off"), &json!([["a", "b"]])));
    sandbox.ok("on");
    sandbox.status_when("turns", |status| status["schedule"] == json!([["a"], ["b"]]));
}

#[test]
fn nothing_is_stopped_without_an_undo_record() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.daemon("signal", TURNS);
    let first = sandbox.job("a", IDLE);
    std::fs::remove_file(sandbox.path("runtime/undo.jsonl")).unwrap();
    std::fs::create_dir(sandbox.path("runtime/undo.new")).unwrap();
    let second = sandbox.job("b", IDLE);
    sandbox.status_when("the refusal", |status| {
        status.to_string().contains("not pausable: cannot write")
    });
    assert!(!is_paused(first) && !is_paused(second));
}

#[test]
fn a_freeze_in_a_log_of_version_2_is_undone() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    if !gates().contains(&"freezer") {
        return;
    }
    // The daemon is only there to make a cgroup, and to clear it away.
    sandbox.daemon("freezer", "");
    let job = sandbox.job("a", IDLE);
    let (dir, boot) = (cgroup(job).unwrap(), procfs::sys::kernel::random::boot_id().unwrap());
    std::fs::write(dir.join("cgroup.freeze"), "1").unwrap();
    let header = json!({"version": 2, "boot_id": boot});
    let freeze = json!({"do": {"freeze": [dir, dir.metadata().unwrap().ino()]}});
    let old = Sandbox::new();
    std::fs::create_dir(old.path("runtime")).unwrap();
    old.write("runtime/undo.jsonl", format!("{header}\n{freeze}\n"));
    assert_eq!((&old.json("restore")["resumed"], is_paused(job)), (&json!(1), false));
}

/// The log is written out by hand, so this also pins version 1 of its format.
#[test]
fn a_reused_pid_or_another_boots_record_is_never_signalled() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let pid = sandbox.start(IDLE);
    kill(pid, Signal::SIGSTOP);
    until("the stop", || is_paused(pid));
    let start = procfs::process::Process::new(pid as i32).unwrap().stat().unwrap().starttime;
    let boot = procfs::sys::kernel::random::boot_id().unwrap();
    std::fs::create_dir(sandbox.path("runtime")).unwrap();
    let restore = |version: u32, boot: &str, start: u64| {
        let header = json!({"version": version, "boot_id": boot});
        let stop = json!({"do": {"stop": {"pid": pid, "start": start}}});
        sandbox.write("runtime/undo.jsonl", format!("{header}\n{stop}\n{{\"done\":{{\"st"));
        (sandbox.cli("restore").status.success(), is_paused(pid))
    };
    assert_eq!(restore(1, &boot, start - 1), (true, true));
    assert_eq!(restore(1, "another boot", start), (true, true));
    assert_eq!(restore(99, &boot, start), (false, true));
    assert!(sandbox.path("runtime/undo.jsonl").exists());
    assert_eq!(restore(1, &boot, start), (true, false));
}
