//! `auto` under the service and for an ordinary user, on the foreground jobs of real login sessions.

use serde_json::Value;

use crate::logins::*;
use crate::machine::*;
use crate::sandbox::*;

const BARRIER: &str = "consolidator workload 2 1000000000";

fn is_unnoticed(name: &str) -> bool {
    !screen(name).contains("Stopped")
}

fn lists(list: &Value, pid: u32) -> bool {
    list.as_array().into_iter().flatten().any(|gang| gang["pids"][0] == pid)
}

#[test]
fn foreground_jobs_take_turns_unnoticed_under_the_service_and_without_it() {
    let scheduler = format!("[scheduler]\ngamma = '1s'\n{UNHURRIED}");
    let (_machine, _logout) = (Machine::with(&format!("auto = true\n{scheduler}")), Logout);
    sh(&format!("systemd-run --quiet --collect --unit job-system -p Delegate=yes {BARRIER}"));
    let (jobs, system) =
        (["a", "b"].map(|name| type_in(USERS[0], name, BARRIER)), main_pid("job-system"));
    jobs.into_iter().for_each(|job| see_turns(job, 1));
    until("the service to be left alone", || lists(&status()["left_alone"], system));
    let session = gate_cgroups(jobs[0]).pop_first().unwrap().parent().unwrap().to_owned();
    assert!(session.to_string_lossy().contains("/session-") && !lists(&status()["gangs"], system));
    assert!(sh("journalctl -u consolidator").contains(&format!("found consolidator#{}", jobs[0])));

    std::fs::write(CONFIG, format!("auto = true\nauto_include.units = ['job-sys*']\n{scheduler}"))
        .unwrap();
    sh("systemctl reload consolidator");
    until("it to be included", || lists(&status()["gangs"], system));
    sh("systemctl stop job-system");
    until("a pause", || is_paused(jobs[0]));
    sh("systemctl stop consolidator");
    assert_eq!(cgroup(jobs[0]), Some(session));

    sh(
        "systemd-run --quiet --collect --unit job-auto --uid 1001 -E XDG_RUNTIME_DIR=/run/user/1001 consolidator auto",
    );
    jobs.into_iter().for_each(|job| see_turns(job, 1));
    assert!(cgroup(jobs[0]).unwrap().to_string_lossy().contains("/user@1001.service/"));
    assert!(is_unnoticed("a") && is_unnoticed("b"));
}

#[test]
fn roots_daemon_leaves_a_job_that_it_refuses_in_its_login_session() {
    let (_machine, _logout) = (Machine::with("gate = 'auto'\n"), Logout);
    // With a process of another user's in it, the job is not frozen at its user's word.
    sh("systemctl start user@0; install -m 4755 /usr/bin/setpriv /usr/local/bin/become");
    let job = type_in(USERS[0], "a", "timeout --foreground 600 become --reuid 0 sleep 600");
    until("its child", || try_sh(&format!("pgrep -P {job} -U 0")).status.success());
    let session = cgroup(job);
    let refused = try_sh(&format!(
        "setpriv --reuid 1001 --regid 1001 --clear-groups consolidator register a --pid {job}"
    ));
    sh("rm /usr/local/bin/become; systemctl stop user@0");
    assert!(stderr(&refused).contains("foreground job"), "{refused:?}");
    assert_eq!(cgroup(job), session);
}
