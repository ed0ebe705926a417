//! What a server's own cgroups do to a scheduler: quotas, slices, threaded cgroups, and an operator's freeze.

use std::time::Duration;

use crate::machine::*;
use crate::sandbox::*;

fn cgroup_file(path: &str) -> String {
    sh(&format!("cat /sys/fs/cgroup/{path}"))
}

#[test]
fn groups_that_wait_only_for_their_own_quotas_are_not_paused() {
    let _machine = Machine::with(&format!("gate = 'auto'\n[scheduler]\n{UNHURRIED}"));
    for name in ["a", "b"] {
        sh(&format!(
            "systemd-run --quiet --collect --unit job-{name} -p CPUQuota=25% consolidator workload 2 1000000000
             consolidator register {name} --unit job-{name}"
        ));
    }
    for name in ["a", "b"] {
        until("a demand within the quota", || {
            group(&status(), name)["demand_cpus"]
                .as_f64()
                .is_some_and(|cpus| (0.1..0.5).contains(&cpus))
        });
    }
    std::thread::sleep(Duration::from_secs(3));
    let status = status();
    assert!(
        ["a", "b"].iter().all(|name| group(&status, name)["longest_pause_s"] == 0.0),
        "{status:#}"
    );
}

#[test]
fn a_freeze_that_an_operator_asks_of_systemd_in_a_pause_outlasts_the_pause() {
    let _machine = Machine::taking_turns("[['a'], ['b']]");
    let (a, b) = (service("a", TICKING), service("b", TICKING));
    sh("consolidator register a --unit job-a; consolidator register b --unit job-b");
    see_turns(b, 1);
    until("a pause", || is_paused(a));
    sh("systemctl freeze job-a");
    std::thread::sleep(Duration::from_secs(4));
    sh("systemctl stop consolidator");
    assert!(is_paused(a) && !is_paused(b));
    sh("systemctl thaw job-a");
    see_it_run(a);
}

#[test]
fn exclusive_cores_keep_unregistered_work_off_until_a_crash() {
    let _machine = Machine::with("[protect]\nexclusive = true\n");
    let [db, other] = ["db", "other"].map(|name| service(name, IDLE));
    sh("consolidator register db --unit job-db --cpus 1");
    let late = service("late", IDLE);
    until("the others to leave", || {
        [other, late, 1].iter().all(|pid| allowed(*pid).to_string() == "0")
    });
    assert_eq!(allowed(db).to_string(), "1");
    sh("consolidator unregister db");
    until("the others to return", || allowed(late).len() == 2);
    // A service whose latency is not known has every spare core.
    sh("consolidator register db --unit job-db --slo 1ms --slo-source /tmp/unwritten");
    until("the others to leave again", || allowed(late).to_string() == "0");
    sh("systemctl kill --signal KILL consolidator; systemctl stop consolidator");
    assert_eq!([db, other, late, 1].map(|pid| allowed(pid).len()), [2; 4]);
}

#[test]
fn batch_work_gives_way_from_another_slice() {
    let _machine = Machine::with("");
    service("db", IDLE);
    sh("systemd-run --quiet --collect --unit job-batch --slice crunch sleep 600; echo 1us >/tmp/latency
        consolidator register batch --unit job-batch
        consolidator register db --unit job-db --slo 1ms --slo-source /tmp/latency");
    until("the slice to give way", || cgroup_file("crunch.slice/cpu.weight") == "1");
    assert_eq!(cgroup_file("system.slice/cpu.weight"), "100");
    sh("consolidator unregister db");
    until("its weight to return", || {
        try_sh("grep -x 1 /sys/fs/cgroup/crunch.slice/cpu.weight").stdout.is_empty()
    });
}

#[test]
fn a_process_whose_threads_are_in_threaded_cgroups_is_capped_as_a_whole() {
    let _machine = Machine::with("");
    sh("systemd-run --quiet --collect --unit job-vm -p Delegate=yes sleep 600");
    let vm = main_pid("job-vm");
    sh(&format!(
        "cd /sys/fs/cgroup/system.slice/job-vm.service; mkdir emulator
         echo threaded >emulator/cgroup.type; echo {vm} >emulator/cgroup.threads
         consolidator register vm --pid {vm} --cpu-cap 0.5"
    ));
    assert!(cgroup_file("system.slice/job-vm.service/cpu.max").ends_with("000 100000"));
    assert!(cgroup(vm).unwrap().ends_with("emulator"));
}
