//! `writes`, on real processes.

use crate::sandbox::*;

/// Holds 32 MiB, and keeps changing one byte in each page of the first 4.
const WRITER: &str =
    "exec perl -e 'vec($s, 32 << 20, 8) = 1; open F, q(>ready); print F $$; close F;
    while (++$n) { vec($s, $_ << 10, 32) = $n for 0..1023; select $x, $x, $x, 0.01 }'";

#[test]
fn the_written_part_of_a_mapping_is_found_without_root_or_counters() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::ordinary());
    let job = sandbox.start(WRITER);
    sandbox.pid_in("ready");
    let writes = sandbox
        .json(&format!("writes --pid {job} --source compare --duration 2s --interval 500ms"));
    let top = &writes["mappings"][0];
    assert!(top["bytes"].as_u64() > Some(32 << 20), "{writes:#}");
    assert!((4 << 20..5 << 20).contains(&top["written_bytes"].as_u64().unwrap()), "{writes:#}");
    assert!(writes["working_set"][0]["written_bytes"].as_u64() >= Some(4 << 20), "{writes:#}");
    let text = stdout(&sandbox.ok(&format!("writes --pid {job} --duration 500ms")));
    assert!(text.starts_with("source: ") && text.contains("[anonymous]"), "{text}");
}

#[test]
fn faults_are_sampled_by_perf_until_the_process_ends() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let job = sandbox.start(
        "exec perl -e 'select $x, $x, $x, 0.01 until -e q(go); vec($s, 8 << 20, 8) = 1; sleep 1'",
    );
    let watcher = sandbox.start(&format!(
        "exec $C writes --pid {job} --faults --source perf --duration 1h --interval 100ms --json >report"
    ));
    let has_event = || {
        let mut files =
            std::fs::read_dir(format!("/proc/{watcher}/fd")).into_iter().flatten().flatten();
        files
            .any(|fd| fd.path().read_link().is_ok_and(|to| to.ends_with("anon_inode:[perf_event]")))
    };
    until("the watch", || has_event() || !is_alive(watcher));
    sandbox.write("go", "");
    if !sandbox.wait(watcher).success() && !is_root() {
        return skip(sandbox.read("err"));
    }
    let writes: serde_json::Value = serde_json::from_str(&sandbox.read("report")).unwrap();
    assert!(writes["mappings"][0]["bytes"].as_u64() > Some(8 << 20), "{writes:#}");
    assert_eq!((&writes["source"], &writes["lost_samples"]), (&"perf".into(), &0.into()));
}

#[test]
fn what_cannot_be_watched_is_refused() {
    let sandbox = Sandbox::ordinary();
    sandbox.refuses("writes --pid 2147483647", "there is no process");
    sandbox.refuses("writes --pid 1", "run as its user or as root");
    sandbox.refuses("writes --pid $$ --source shim", "shim is unavailable");
    sandbox.refuses("writes --pid $$ --interval 0s", "at least 50ms");
    sandbox.refuses("writes --pid $$ --duration 100y", "at most 100000 intervals");
    sandbox.refuses("daemon --gate shim", "cannot use the shim");
}
