//! What one job contains or does cannot hurt another.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};

use super::support::*;
use crate::sandbox::*;

#[test]
fn pause_limits_hold_beside_a_job_with_a_quarter_of_a_million_descriptors() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let daemon = sandbox.daemon(
        "auto",
        &TURNS.replace("['a']", "['a', 'large']").replace("grace", "max_pause = '400ms'\ngrace"),
    );
    let large = sandbox.start("exec perl -e 'open $f[$_], q(</dev/null) for 1..1000; fork or last for 1..249; open F, q(>ready); print F $$; close F; sleep 600'");
    until("its processes", || host::descendants("/proc".as_ref(), &[large as i32]).len() == 250);
    sandbox.job("a", IDLE);
    let other = sandbox.job("b", IDLE);
    sandbox.ok(&format!("register large --pid {large}"));
    see_turns(other, 15);
    let status = sandbox.status();
    assert_eq!((&status["daemon_pid"], pids(&status, "large").len()), (&daemon.into(), 250));
    assert!(group(&status, "b")["longest_pause_s"].as_f64().unwrap() <= 0.4, "{status}");
}

#[test]
fn the_shared_daemon_is_never_started_inside_a_job() {
    let _machine = share_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        write_program(&sandbox, "inner", "exec $C run 'echo $$ >job; exec sleep 600'");
        sandbox
            .start(&format!("exec $C run --gate {gate} --schedule job1/job2 ./inner 'sleep 600'"));
        let job = sandbox.pid_in("job");
        let daemon = sandbox.status()["daemon_pid"].as_u64().unwrap() as u32;
        for _ in 0..2 {
            until("a pause", || is_paused(job));
            assert!(!is_paused(daemon));
            until("a turn", || !is_paused(job));
        }
    }
    let sandbox = Sandbox::new();
    let elsewhere = "exec a -- env CONSOLIDATOR_RUNTIME_DIR=$CONSOLIDATOR_RUNTIME_DIR/other $C";
    sandbox.refuses(&format!("{elsewhere} daemon"), "inside a job");
    let output = sandbox.ok(&format!("{elsewhere} run 'echo ran'"));
    assert!(stdout(&output) == "ran\n" && stderr(&output).contains("inside another daemon's job"));
}

#[test]
fn a_root_daemon_reads_no_progress_file_that_its_user_could_not_reach() {
    let _machine = share_machine();
    if !is_root() {
        return skip("a daemon for other users needs root");
    }
    let mut sandbox = Sandbox::public();
    sandbox.daemon("signal", "");
    for (dir, mode, gid) in [("shut", 0o700, 0), ("open", 0o755, 0), ("team", 0o710, 70_002)] {
        fs::create_dir_all(sandbox.path(&format!("{dir}/in"))).unwrap();
        sandbox.write(&format!("{dir}/in/count"), "7");
        chown(sandbox.path(&format!("{dir}/in/count")), Some(70_001), None).unwrap();
        chown(sandbox.path(dir), None, Some(gid)).unwrap();
        fs::set_permissions(sandbox.path(dir), fs::Permissions::from_mode(mode)).unwrap();
    }
    std::os::unix::fs::symlink("shut/in/count", sandbox.path("link")).unwrap();
    let user = "setpriv --reuid 70001 --regid 70001 --groups 70002";
    let mut register = |name: &str, file: &str| {
        let job = sandbox.start(&format!("exec {user} sleep 600"));
        until("its user", || fs::read_to_string(format!("/proc/{job}/comm")).unwrap() == "sleep\n");
        let script = format!("{user} $C register {name} --pid {job} --progress-file {file}");
        sandbox.shell(&script).output().unwrap()
    };
    let refusal = register("shut", "shut/in/count");
    assert!(
        refusal.status.code() == Some(2)
            && stderr(&refusal).contains("shut, which you may not enter")
    );
    for (name, file) in [("linked", "link"), ("open", "open/in/count"), ("team", "team/in/count")] {
        assert!(register(name, file).status.success());
    }
    let unread = |status: &serde_json::Value, name| {
        status["notes"].to_string().contains(&format!("{name} has written no"))
    };
    let status =
        sandbox.status_when("two to be read", |s| !unread(s, "open") && !unread(s, "team"));
    assert!(unread(&status, "linked"));
}
