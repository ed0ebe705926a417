//! However the daemon ends, every gang runs again, in the cgroup that it came from.

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::support::*;
use crate::sandbox::*;
use crate::scheduling::can_run;

const MOMENTS: u64 = 12;

/// Strikes a daemon at a seeded moment, from before the gangs are found to their tenth turn or so. In odd
/// rounds they are inside a job, and every third strike is a hang. Returns whether one was paused just then.
fn strike(gate: &str, seed: u64) -> bool {
    let mut sandbox = Sandbox::new();
    let daemon = sandbox.daemon(gate, "gamma = '20ms'\ntau = '20ms'\nmax_pause = '100ms'");
    let home = cgroup(daemon);
    let script = format!("{} & {} & wait", barrier("a"), barrier("b"));
    sandbox.write("script", script);
    let parent =
        sandbox.start(if seed % 2 == 1 { "exec $C exec job -- sh script" } else { "sh script" });
    if seed.is_multiple_of(2) {
        auto(&mut sandbox, parent);
    }
    let gangs = ["a", "b"].map(|name| sandbox.pid_in(name));
    let is_any_paused = || gangs.into_iter().any(is_paused);
    if seed > MOMENTS / 3 {
        until("a pause", is_any_paused);
    }
    std::thread::sleep(Duration::from_micros(
        Pcg64Mcg::seed_from_u64(seed).random_range(0..200_000),
    ));
    if seed.is_multiple_of(3) {
        stop_in_a_pause(daemon, is_any_paused);
    }
    let caught = is_any_paused();
    if !seed.is_multiple_of(3) {
        kill(daemon, Signal::SIGKILL);
    }
    within(
        Duration::from_secs(3),
        &format!("{gate} gangs to be as they were, seed {seed}"),
        || {
            let is_home = |pid| cgroup(pid) == home && gate_cgroups(pid).is_empty();
            let is_restored = !sandbox.path("runtime/undo.jsonl").exists() && !is_any_paused();
            (is_restored && gangs.into_iter().all(is_home)).then_some(())
        },
    );
    assert!(gangs.into_iter().all(is_alive));
    caught
}

#[test]
fn gangs_survive_sigkill_and_hangs() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    for gate in all_gates() {
        let caught = (0..MOMENTS).filter(|seed| strike(gate, *seed)).count();
        assert!(caught >= 5, "only {caught} of the moments fell in a pause by {gate}");
    }
}
