//! Bad input gets a clear error, and changes nothing.

use serde_json::json;

use crate::sandbox::*;

#[test]
fn bad_registrations_change_nothing() {
    let _machine = share_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        let daemon = sandbox.daemon(gate, "");
        let (taken, free) =
            (sandbox.job("a", "sleep 600 & echo $! >child; wait"), sandbox.start(IDLE));
        let ended = sandbox.start("true");
        until("a zombie", || !is_alive(ended));
        let mut refusals = vec![
            (2_000_000_000, "there is no process"),
            (ended, "there is no process"),
            (1, "is init"),
            (taken, "already in group a"),
            (sandbox.pid_in("child"), "already in group a"),
        ];
        match std::fs::read_to_string("/proc/2/comm") {
            Ok(name) if name == "kthreadd\n" => refusals.push((2, "a kernel thread")),
            _ => skip("no kernel thread is visible"),
        }
        for (pid, cause) in refusals {
            sandbox.refuses(&format!("register b --pid {free} {pid}"), cause);
        }
        sandbox.refuses(
            &format!("register 'a/\x1b[2J' --pid {free}"),
            "bad group name \"a/\\u{1b}[2J\"",
        );
        sandbox.refuses(&format!("register b --pid {free} --weight 0"), "weight is 0");
        sandbox.refuses(&format!("register b --pid {free} --max-pause 5"), "unit");
        sandbox.refuses("unregister b", "there is no group");
        sandbox.refuses("daemon", &format!("a daemon (pid {daemon}) is already running"));
        assert_eq!(sandbox.json("status")["schedule"], json!([["a"]]));
        assert_eq!(cgroup(free), cgroup(std::process::id()));
    }
}

#[test]
fn another_users_process_is_refused() {
    let _machine = share_machine();
    if !is_root() {
        return skip("making another user's process needs root");
    }
    let (mut roots, users) = (Sandbox::new(), Sandbox::ordinary());
    users.refuses(
        &format!("register a --pid {}", roots.start(IDLE)),
        "belongs to another user (uid 0)",
    );
    until("the needless daemon to end", || users.processes().is_empty());
}

#[test]
fn a_bad_config_is_refused_with_its_cause_and_starts_nothing() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    for (config, cause) in [
        ("[scheduler]\nmax_puase = '1s'", "unknown field `max_puase`"),
        ("\n\ngate = signal", "line 3"),
        ("[scheduler]\nmax_pause = 2", "max_pause"),
        ("[scheduler]\nmax_pause = '1ms'", "max_pause is 1ms"),
        ("[scheduler]\nalpha = nan", "alpha is NaN"),
        ("[scheduler]\nmeter = 'proc'", "unknown variant"),
        ("version = 2", "version is 2"),
        (&"#".repeat((1 << 20) + 1), "1 MiB"),
    ] {
        sandbox.write("config.toml", config);
        sandbox.refuses("daemon --config config.toml", cause);
        sandbox.refuses("run --config config.toml 'touch ran'", cause);
    }
    sandbox.refuses("daemon --config missing.toml", "missing.toml");
    sandbox.refuses("daemon --schedule a,b/a", "twice");
    sandbox.refuses("daemon --schedule a//b", "empty slot");
    sandbox.refuses("run --schedule job1/job3 'touch ran' true", "job1 to job2");
    sandbox.refuses("run --summary missing/file 'touch ran'", "missing/file");
    sandbox.refuses("run --weight 1,2 'touch ran'", "2 values, for 1 jobs");
    assert!(!sandbox.path("ran").exists() && !sandbox.path("runtime").exists());
    sandbox.refuses("run --record missing/file 'touch ran'", "missing/file");
    if !stdout(&sandbox.ok("doctor")).contains("paced by") {
        let refusal = sandbox.cli("run --meter retiring 'touch ran'");
        let named =
            ["hardware counters", "perf_event_open"].map(|cause| stderr(&refusal).contains(cause));
        assert!(refusal.status.code() == Some(2) && named.contains(&true), "{refusal:?}");
    }
    assert!(!sandbox.path("ran").exists());

    sandbox
        .write("config.toml", "\u{feff}gate = 'signal'\r\n\r\n[scheduler]\r\ndry_run = true\r\n");
    assert!(stderr(&sandbox.ok("run --config config.toml 'sleep 0.3'")).contains("a dry run"));
}

#[test]
fn exhaustive_search_past_ten_groups_is_refused() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.refuses(&format!("plan --usage {}0.1", "0.1,".repeat(10)), "1 to 10 groups, not 11");
    sandbox.refuses(&format!("run --search exhaustive {}", "true ".repeat(11)), "not 11");
    sandbox.daemon("signal", "search = 'exhaustive'");
    for number in 0..10 {
        sandbox.job(&format!("g{number}"), IDLE);
    }
    let eleventh = sandbox.start(IDLE);
    sandbox.refuses(&format!("register last --pid {eleventh}"), "not 11");
}

#[test]
fn plan_lists_the_thesis_candidates() {
    let sandbox = Sandbox::new();
    let third = 4.0 / 3.0;
    assert_eq!(
        sandbox.json("plan --usage 0.5,0.5,1 --alpha 0.75"),
        json!({"partitions": [
            {"slots": [{"groups": [0, 1], "weight": third}, {"groups": [2], "weight": third}]},
            {"slots": [{"groups": [0, 1, 2], "weight": 2.0 * third}]},
        ]})
    );
    sandbox.refuses("plan --usage 0.5,-1", "usage -1");
    sandbox.refuses("plan --usage 0.5 --alpha 0", "alpha 0");
}

#[test]
fn the_socket_refuses_garbage_and_goes_on() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.daemon("signal", "");
    for (line, cause) in [
        ("hello", "bad request"),
        (r#"{"version":2,"request":"status"}"#, "version 2"),
        (r#"{"version":1,"request":"register","name":"a","pids":[-1]}"#, "no process -1"),
        (r#"{"version":1,"request":"reserve","count":99999999999}"#, "at most"),
        (&format!(r#"{{"version":1,"x":{}"#, "[".repeat(5000)), "recursion limit"),
        (&"x".repeat(70_000), "longer than the limit"),
    ] {
        let answer = sandbox.ask(line);
        assert!(answer["refused"].to_string().contains(cause), "{answer}");
    }
    assert_eq!(sandbox.status()["phase"], "idle");
}

#[test]
fn doctor_gives_every_check_a_state_and_a_reason() {
    let sandbox = Sandbox::ordinary();
    let text = stdout(&sandbox.ok("doctor"));
    assert!(text.starts_with("This machine can schedule jobs."), "{text}");
    let (_, absent) = text.split_once("\nAbsent, and not needed:\n").unwrap();
    assert!(absent.contains("\ndaemon ") && !absent.contains("\nsignal gate "), "{text}");
    let checks = sandbox.json("doctor")["checks"].take();
    let named =
        |name| checks.as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
    assert_eq!(named("signal gate")["state"], "active");
    assert_eq!(named("daemon")["state"], "unavailable");
    let freezer = named("freezer gate");
    assert!(freezer["state"] == "active" || freezer["detail"].to_string().contains("run as root"));

    let narrowed = stdout(&sandbox.shell("taskset -c 0 $C doctor").output().unwrap());
    if allowed(std::process::id()).len() > 1 {
        let (action, _) = narrowed.split_once("\nWorking:\n").unwrap();
        assert!(
            action.contains("Needs action:") && action.contains("outside our affinity"),
            "{narrowed}"
        );
    }
}
