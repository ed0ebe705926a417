//! A machine of 64 CPUs in four NUMA nodes.

use std::time::Duration;

use crate::machine::*;
use crate::sandbox::*;

const GROUPS: usize = 64;

#[test]
fn sixty_four_groups_take_turns_within_their_pause_limit_and_every_ring_is_mapped() {
    assert_eq!(sh("nproc; cat /sys/devices/system/node/online"), "64\n0-3");
    // One host thread emulates all the CPUs, so the jobs sleep, and the turns are given.
    let slot = |first| (first..first + 16).map(|at| format!("g{at}")).collect::<Vec<_>>();
    let slots: Vec<_> = (0..GROUPS).step_by(16).map(slot).collect();
    let _machine = Machine::with(&format!(
        "gate = 'auto'\n[scheduler]\nschedule = {slots:?}\ngrace = '0s'\ngamma = '1s'\n{UNHURRIED}[protect]\nshuffle = 'measure'\n"
    ));
    sh(&format!(
        "systemd-run --quiet --collect --unit job-all sh -c 'for _ in $(seq {GROUPS}); do sleep 3600 & echo $! >>/tmp/pids; done; wait'"
    ));
    let pids = within(Duration::from_secs(300), "the jobs", || {
        let text = std::fs::read_to_string("/tmp/pids").ok()?;
        let pids: Vec<u32> = text.lines().flat_map(str::parse).collect();
        (pids.len() == GROUPS).then_some(pids)
    });
    let daemon = main_pid("consolidator");
    for (at, pid) in pids.iter().enumerate() {
        let request = serde_json::json!({"version": 2, "request": "register", "name": format!("g{at}"), "pids": [pid]});
        let reply = ask_at("/run/consolidator/socket".as_ref(), &request.to_string());
        assert!(reply["ok"].is_array(), "{reply}");
    }
    pids.iter().step_by(16).for_each(|pid| see_turns(*pid, 2));
    let status = status();
    let groups = status["groups"].as_array().unwrap();
    let pauses: Vec<f64> =
        groups.iter().map(|group| group["longest_pause_s"].as_f64().unwrap()).collect();
    assert!(
        pauses.len() == GROUPS && pauses.iter().all(|pause| (0.5..10.0).contains(pause)),
        "{pauses:?}"
    );
    assert!(!status["exposure"].is_null() && status["daemon_pid"] == daemon, "{status:#}");
    let rings: usize = sh(&format!("grep -c perf_event /proc/{daemon}/maps")).parse().unwrap();
    assert!(rings >= 2 * 64 && !sh("journalctl -u consolidator").contains("cannot map"), "{rings}");
    let descriptors = sh(&format!("ls /proc/{daemon}/fd | wc -l"));
    let longest = pauses.into_iter().fold(0.0, f64::max);
    note(&format!("{rings} rings, {descriptors} descriptors, longest pause {longest:.1} s"));
}
