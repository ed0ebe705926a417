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

/// Mounts the disk of runtimes, and returns a command that works with these of them.
fn pools(environment: &str, libraries: &str) -> String {
    sh("mountpoint -q /mnt || { mount LABEL=runtimes /mnt && cp /mnt/libgomp.so.1 /usr/lib; }");
    // In one process, a pool would still be spinning while the next was counted.
    let work = format!("consolidator fit {environment}/bin/python pools.py $name");
    format!("cd /mnt; for name in {libraries}; do SECONDS_EACH=4 {work} || exit; done")
}

/// The output of a script that runs under a quota of four CPUs.
fn under_quota(script: &str) -> String {
    std::fs::write("/tmp/script", script).unwrap();
    let output = sh("systemd-run --quiet --scope -p CPUQuota=400% bash /tmp/script");
    note(&output);
    output
}

#[test]
fn each_runtime_keeps_four_threads_busy_under_a_quota_of_four() {
    Machine::install();
    let counts = "consolidator fit sh -c 'nproc; python3 -c \"import os; print(os.cpu_count())\"'";
    assert_eq!(under_quota(counts), "4\n4");
    let libraries =
        [("wheels", "numpy onnx opencv numexpr numba lightgbm jax"), ("conda", "numpy torch")];
    let output =
        libraries.map(|(environment, names)| under_quota(&pools(environment, names))).join("\n");
    // One host thread emulates all the CPUs, so the threads' times are uneven, and the idlest may not count.
    assert!(output.lines().all(|line| line.ends_with(" 4") || line.ends_with(" 3")), "{output}");
    let llama = "cd /mnt; consolidator fit llama/bin/llama-batched-bench -m layers.gguf -c 64 -npp 2 -npl 1 -ntg 2 2>&1";
    assert!(under_quota(llama).contains("n_threads = 4,"));
}

#[test]
fn jobs_of_a_batch_divide_a_quota_or_the_nodes() {
    Machine::install();
    // A BLAS would also take what the other job leaves while that one starts up.
    let job = pools("wheels", "onnx opencv numexpr").replace("consolidator fit ", "");
    let output = under_quota(&format!("consolidator run --fit '{job}' '{job}'"));
    assert!(
        output.lines().count() == 6 && output.lines().all(|line| line.ends_with(" 2")),
        "{output}"
    );
    let job = "grep Cpus_allowed_list /proc/self/status | cut -f2; : >/tmp/began{}; until [ $(ls /tmp/began* | wc -l) = 4 ]; do sleep 1; done";
    assert_eq!(
        sh(&format!("consolidator run --fit '{job}' ::: 1 2 3 4 | sort -n")),
        "0-15\n16-31\n32-47\n48-63"
    );
}
