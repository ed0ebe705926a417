//! `auto` under the service and for an ordinary user, on the foreground jobs of real login sessions.

use serde_json::Value;

use crate::machine::*;
use crate::sandbox::*;

const BARRIER: &str = "consolidator workload 2 1000000000";

/// Logs the user in, and types a barrier job into an interactive shell. Returns the job. What the terminal
/// shows goes to `/tmp/NAME.screen`.
fn foreground_job(name: &str) -> u32 {
    let typed = format!("sh -c 'echo $$ >/tmp/{name}.pid; exec {BARRIER}'\n");
    std::fs::write(format!("/tmp/{name}.typed"), typed).unwrap();
    let terminal = format!(
        "(cat /tmp/{name}.typed; sleep 600) | script -qfc \"bash --norc -i\" /tmp/{name}.screen"
    );
    sh(&format!(
        "rm -f /tmp/{name}.pid; systemd-run --quiet --collect --unit job-{name} --uid 1001 -p PAMName=login sh -c '{terminal}'"
    ));
    find("the job", || {
        std::fs::read_to_string(format!("/tmp/{name}.pid")).ok()?.trim().parse().ok()
    })
}

fn is_unnoticed(name: &str) -> bool {
    !std::fs::read_to_string(format!("/tmp/{name}.screen")).unwrap().contains("Stopped")
}

/// Ends the user's sessions, even if the test fails.
struct Logout;

impl Drop for Logout {
    fn drop(&mut self) {
        try_sh("loginctl kill-user --signal KILL 1001");
    }
}

fn lists(list: &Value, pid: u32) -> bool {
    list.as_array().into_iter().flatten().any(|gang| gang["pids"][0] == pid)
}

#[test]
fn foreground_jobs_take_turns_unnoticed_under_the_service_and_without_it() {
    let scheduler = format!("[scheduler]\ngamma = '1s'\n{UNHURRIED}");
    let (_machine, _logout) = (Machine::with(&format!("auto = true\n{scheduler}")), Logout);
    let (jobs, system) =
        (["a", "b"].map(foreground_job), service("system", &format!("exec {BARRIER}")));
    jobs.into_iter().for_each(|job| see_turns(job, 1));
    until("the service to be left alone", || lists(&status()["left_alone"], system));
    let session = cgroup(jobs[0]).unwrap().parent().unwrap().to_owned();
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
