//! When the shim's sanitiser runs, and what it costs.

use serde_json::Value;

use crate::machine::*;
use crate::sandbox::*;

#[test]
fn it_runs_on_each_hand_over_from_a_secure_group_and_on_no_other() {
    let _module = Module::load();
    let _machine = Machine::with(
        "gate = 'auto'\n[scheduler]\nschedule = [['a'], ['b']]\ngrace = '0s'\ngamma = '50ms'\nmax_pause = '60s'\n",
    );
    // By the module's own count, which is of CPUs.
    let runs = || shim::Shim::open().unwrap().info().unwrap().sanitised;
    let [a, b, secret] = ["a", "b", "secret"].map(|name| service(name, IDLE));
    sh(&format!("consolidator register a --pid {a}; consolidator register b --pid {b}"));
    see_turns(a, 5);
    assert_eq!(runs(), 0);

    // The kernel counts a sleeper's switches: one as it stops, and one as it sleeps again.
    let process = procfs::process::Process::new(secret as i32).unwrap();
    let switches = || process.status().unwrap().voluntary_ctxt_switches.unwrap();
    let before = switches();
    sh(&format!("consolidator register secret --pid {secret} --secure full"));
    let spent = |status: &Value| status["handovers"]["sanitising_s"].as_f64().unwrap();
    until("the cost to be known", || runs() >= 6);
    let (began, first) = (std::time::Instant::now(), spent(&status()));
    until("more hand-overs", || runs() >= 24);
    let (last, seconds) = (status(), began.elapsed().as_secs_f64());
    note(&format!(
        "{}: {:.2}% of the time",
        last["handovers"],
        (spent(&last) - first) / seconds * 100.0
    ));
    assert!(spent(&last) - first < 0.025 * seconds);
    sh("consolidator unregister secret");
    let (total, pauses) = (runs(), (switches() - before) / 2);
    // It is paused as it arrives, before it has run, and it may leave in its turn or out of it.
    assert!(
        total % 2 == 0 && u64::from(total / 2).abs_diff(pauses) <= 1,
        "{total} runs for {pauses} pauses"
    );
    see_turns(a, 5);
    assert_eq!(runs(), total);
}
