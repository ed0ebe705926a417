//! Registrations, and `off`, outlive the daemon.

use serde_json::json;

use crate::sandbox::*;

#[test]
fn groups_rules_and_off_survive_a_restart_and_a_crash() {
    let _machine = share_machine();
    for (gate, signal) in
        gates().into_iter().flat_map(|g| [(g, Signal::SIGTERM), (g, Signal::SIGKILL)])
    {
        let mut sandbox = Sandbox::new();
        let daemon = sandbox.daemon(gate, TURNS);
        sandbox.copy("/bin/sleep", "solver");
        let (a, b) = (sandbox.start("sleep 600 & wait"), sandbox.start("exec ./solver 600"));
        let ended = sandbox.job("ended", IDLE);
        sandbox.ok(&format!("register a --pid {a} --weight 3"));
        sandbox.ok("register b --exe ./solver");
        sandbox.ok("off");
        kill(daemon, signal);
        sandbox.wait(daemon);
        kill(ended, Signal::SIGKILL);
        sandbox.wait(ended);

        sandbox.daemon_again();
        let status = sandbox.status_when("b", |status| pids(status, "b") == [b]);
        assert_eq!((&status["phase"], &status["schedule"]), (&json!("off"), &json!([["a", "b"]])));
        assert_eq!((pids(&status, "a").len(), &group(&status, "a")["weight"]), (2, &json!(3.0)));
        sandbox.ok("on");
        see_turns(a, 2);
    }
}

#[test]
fn run_keeps_its_jobs_scheduled_through_a_restart() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let daemon = sandbox.daemon("auto", "");
    let run = sandbox
        .start(&format!("exec $C run --jobs 1 'echo $$ >first; {IDLE}' 'echo $$ >second; {IDLE}'"));
    let first = sandbox.pid_in("first");
    kill(daemon, Signal::SIGTERM);
    sandbox.wait(daemon);
    until("run to notice", || sandbox.read("err").contains("until it is back"));
    sandbox.daemon_again();
    assert_eq!(pids(&sandbox.status(), "job1"), [first]);
    // Once `run` is back, it has kept the next free names.
    let next = json!({"version": 1, "request": "reserve", "count": 1}).to_string();
    sandbox.status_when("run to come back", |status| status["waiting"]["count"] == 1);
    assert!(sandbox.ask(&next)["ok"][0].as_str().unwrap() > "job3");
    kill(first, Signal::SIGKILL);
    let second = sandbox.pid_in("second");
    assert_eq!(sandbox.status()["groups"][0]["pids"], json!([second]));
    kill(second, Signal::SIGKILL);
    sandbox.wait(run);
}

/// The files are written out by hand, so this also pins version 1 of their format.
#[test]
fn saved_processes_are_taken_up_only_if_they_are_the_same_ones() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let pid = sandbox.start(IDLE);
    let start = procfs::process::Process::new(pid as i32).unwrap().stat().unwrap().starttime;
    let boot = procfs::sys::kernel::random::boot_id().unwrap();
    std::fs::create_dir(sandbox.path("runtime")).unwrap();
    let rule = json!({"name": "b", "exe": "/no/such/program", "each": true, "max_pause": "1s"});
    sandbox.write(
        "runtime/rules.json",
        json!({"version": 1, "off": true, "rules": [{"rule": rule, "by": null}]}).to_string(),
    );
    let save = |sandbox: &Sandbox, version: u32, boot: &str, start: u64| {
        let roots = json!([{"pid": pid, "keeper": false, "start": start}]);
        let group =
            json!({"spec": {"name": "a"}, "by": null, "progress_file": null, "roots": roots});
        sandbox.write(
            "runtime/groups.json",
            json!({"version": version, "boot_id": boot, "groups": [group]}).to_string(),
        );
    };
    for (boot, start, taken) in
        [(&*boot, start - 1, vec![]), ("another boot", start, vec![]), (&*boot, start, vec![pid])]
    {
        save(&sandbox, 1, boot, start);
        let daemon = sandbox.daemon("signal", "");
        let status = sandbox.status();
        assert_eq!((pids(&status, "a"), &status["phase"]), (taken, &json!("off")));
        assert_eq!(status["rules"][0]["matches"], "exe /no/such/program");
        kill(daemon, Signal::SIGTERM);
        sandbox.wait(daemon);
    }
    save(&sandbox, 2, &boot, start);
    let newer = sandbox.read("runtime/groups.json");
    sandbox.refuses("daemon", "it has version 2");
    assert_eq!(sandbox.read("runtime/groups.json"), newer);
}
