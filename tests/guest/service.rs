//! The package and the unit.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::machine::*;
use crate::sandbox::*;

#[test]
fn jobs_and_settings_are_as_before_after_stop_restart_sigkill_and_purge() {
    let _machine = Machine::taking_turns("[['a'], ['b', 'c', 'd']]");
    let mut jobs = vec![service("a", TICKING), service("b", TICKING), service("c", TICKING)];
    service("d", &format!("exec consolidator exec d -- sh -c \"{TICKING}\""));
    jobs.push(pid_of("d"));
    // Our cgroup for the launched job is a change too, so the record is taken with the service down.
    sh("systemctl stop consolidator");
    let homes = || jobs.iter().map(|&job| cgroup(job)).collect::<Vec<_>>();
    let before = (settings(), homes());
    sh("systemctl start consolidator; consolidator register a --unit job-a");
    sh(&format!(
        "consolidator register b --unit job-b.service; consolidator register c --pid {}",
        jobs[2]
    ));
    let gates = ["a", "b", "c", "d"].map(|name| group(&status(), name)["gate"].clone());
    assert_eq!(gates, ["freezer", "freezer", "signal", "freezer"]);

    let in_a_pause = || {
        see_turns(jobs[0], 1);
        until("b, c and d to be paused", || jobs[1..].iter().all(|&job| is_paused(job)));
        assert!(!is_paused(jobs[0]) || !is_paused(jobs[1]));
    };
    let as_before = |after: &str| {
        assert_eq!((settings(), homes()), before, "after {after}");
        jobs.iter().for_each(|&job| see_it_run(job));
    };
    in_a_pause();
    sh("systemctl stop consolidator");
    as_before("a stop");

    sh("systemctl start consolidator");
    in_a_pause();
    sh("systemctl restart consolidator");
    in_a_pause();

    // systemd would start it again, and so hide whether the first pause was lifted.
    let dropin = "/run/systemd/system/consolidator.service.d/once.conf";
    sh(&format!("printf '[Service]\nRestart=no\n' >{dropin}; systemctl daemon-reload"));
    for whom in ["main", "all"] {
        in_a_pause();
        sh(&format!("systemctl kill --kill-who {whom} --signal KILL consolidator"));
        until("the unit to fail", || property("consolidator", "ActiveState") == "failed");
        as_before(&format!("SIGKILL of {whom}"));
        sh("systemctl start consolidator");
    }
    sh(&format!("rm {dropin}; systemctl daemon-reload"));
    let killed = main_pid("consolidator");
    kill(killed, Signal::SIGKILL);
    until("systemd to start it again", || {
        status()["daemon_pid"].as_u64().is_some_and(|pid| pid != u64::from(killed))
    });

    in_a_pause();
    let files = sh("dpkg -L consolidator");
    sh("dpkg --purge consolidator");
    as_before("a purge");
    for file in [
        "man1/consolidator.1.gz",
        "man1/consolidator-register.1.gz",
        "completions/consolidator",
        "_consolidator",
        "consolidator.fish",
        "alerts.yml",
    ] {
        assert!(files.contains(file), "{file} in {files}");
    }
    for gone in [INSTALLED, "/etc/consolidator", "/run/consolidator", "/var/lib/consolidator"] {
        assert!(!Path::new(gone).exists(), "{gone}");
    }
}

#[test]
fn the_hardened_unit_has_an_exposure_below_4_and_still_measures() {
    let _machine = Machine::with("gate = 'auto'");
    let verdict = sh(
        "systemd-analyze security --threshold 39 consolidator | tail -1; systemd-analyze security --threshold 39 consolidator >/dev/null",
    );
    note(&verdict);
    assert_eq!(sh("systemd-analyze verify --man=no consolidator.service 2>&1"), "");
    for name in ["a", "b"] {
        service(name, "exec consolidator workload 2 1000000000");
    }
    sh("consolidator register busy --unit 'job-*' --each");
    let measured = |name| group(&status(), name)["meter"] == "profile";
    until("both to be profiled", || {
        measured("busy@job-a.service") && measured("busy@job-b.service")
    });
}

#[test]
fn the_watchdog_spares_a_live_daemon_and_replaces_a_hung_one() {
    let _machine = Machine::with("");
    let dropin = "/run/systemd/system/consolidator.service.d/watchdog.conf";
    sh(&format!(
        "printf '[Service]\nWatchdogSec=5s\n' >{dropin}; systemctl daemon-reload; systemctl restart consolidator; rm {dropin}"
    ));
    let (daemon, began) = (main_pid("consolidator"), Instant::now());
    until("two of the watchdog's periods", || {
        assert!(is_alive(daemon));
        began.elapsed() > Duration::from_secs(10)
    });
    kill(daemon, Signal::SIGSTOP);
    until("it to be ended", || !is_alive(daemon));
    until("a new one", || status()["phase"] == "idle");
    assert!(sh("journalctl -u consolidator").contains("Watchdog timeout"));
    sh("systemctl daemon-reload");
}

#[test]
fn a_bad_reload_fails_and_is_an_error_in_the_journal() {
    let _machine = Machine::with("");
    std::fs::write(CONFIG, "[scheduler]\nmax_pause = '1ms'\n").unwrap();
    assert!(!try_sh("systemctl reload consolidator").status.success());
    kill(main_pid("consolidator"), Signal::SIGHUP);
    until("the error", || {
        sh("journalctl -u consolidator -p err").contains("line 2, key scheduler.max_pause")
    });
    std::fs::write(CONFIG, "[scheduler]\nmax_pause = '1s'\n").unwrap();
    sh("systemctl reload consolidator");
    until("the new limit", || status()["max_pause_s"] == 1.0);
}

#[test]
fn the_service_takes_over_from_a_daemon_that_was_started_on_demand() {
    let _machine = Machine::taking_turns("[['job1'], ['a']]");
    sh("systemctl stop consolidator");
    service("a", TICKING);
    service("run", &format!("exec consolidator run \"{TICKING}\""));
    let job = pid_of("job1");
    sh("consolidator register a --unit job-a; systemctl start consolidator");
    assert_eq!(status()["daemon_pid"], main_pid("consolidator"));
    see_turns(job, 1);
}
