//! Who belongs to a group, and the daemon that comes and goes with its groups.

use serde_json::json;

use crate::sandbox::*;

#[test]
fn groups_follow_forks_exits_and_orphans() {
    let _machine = share_machine();
    let fork_events = host::controls("/proc".as_ref())
        .1
        .inspect_err(|error| skip(format!("double forks: {error}")));
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        sandbox.daemon(gate, "");
        let orphan = if fork_events.is_ok() || gate == "freezer" {
            "(setsid sleep 600 & echo $! >orphan)"
        } else {
            "sleep 600 & echo $! >orphan"
        };
        let script = format!(
            "mkfifo go; sleep 600 & echo $! >old; read _ <go; sleep 600 & echo $! >new; {orphan}; wait"
        );
        let root = sandbox.start(&script);
        let old = sandbox.pid_in("old");
        sandbox.ok(&format!("register a --pid {root}"));
        sandbox.write("go", "\n");
        let mut all = vec![root, old, sandbox.pid_in("new"), sandbox.pid_in("orphan")];
        while !all.is_empty() {
            let mut sorted = all.clone();
            sorted.sort();
            sandbox.status_when("the members", |status| pids(status, "a") == sorted);
            kill(all.remove(0), Signal::SIGKILL);
        }
        sandbox.status_when("the group to end", |status| status["groups"] == json!([]));
    }
}

#[test]
fn a_launched_jobs_orphans_stay_in_its_group_without_root() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::ordinary();
    sandbox.start("exec $C run '(setsid sleep 600 & echo $! >orphan); exec sleep 600'");
    let orphan = sandbox.pid_in("orphan");
    sandbox.status_when("the orphan", |status| pids(status, "job1").contains(&orphan));
}

#[test]
fn register_joins_a_group_and_the_daemon_ends_with_its_last() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::ordinary();
    let mut joined = [sandbox.job("a", IDLE), sandbox.job("a", IDLE)];
    joined.sort();
    let other = sandbox.job("b", IDLE);
    sandbox.ok(&format!("register a --pid {} --weight 2", joined[0]));
    let status = sandbox.json("status");
    assert_eq!(
        (pids(&status, "a"), &group(&status, "a")["weight"]),
        (joined.to_vec(), &json!(2.0))
    );
    assert_eq!(status["schedule"], json!([["a", "b"]]));
    assert!(
        status["phase"].is_string()
            && status["meter"].is_string()
            && status.get("energy_source").is_some()
    );
    assert!(stdout(&sandbox.ok("status")).contains(&other.to_string()));

    sandbox.ok("unregister a");
    kill(other, Signal::SIGKILL);
    until("the daemon and its guardian to end", || sandbox.processes().len() == joined.len());
    assert!(stderr(&sandbox.cli("status")).contains("no daemon answers"));
}

#[test]
fn clients_that_start_together_share_one_daemon() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    for _ in 0..4 {
        sandbox.start("exec $C run 'sleep 600' 'sleep 600'");
    }
    sandbox.status_when("eight jobs", |status| {
        (1..=8).all(|n| !pids(status, &format!("job{n}")).is_empty())
    });
}

#[test]
fn the_descriptor_limit_is_raised_and_named_if_it_still_falls_short() {
    let _machine = share_machine();
    for (limit, fits) in [("-Sn 48", true), ("-n 48", false)] {
        let mut sandbox = Sandbox::new();
        sandbox.start(&format!("ulimit {limit}; exec $C daemon --gate signal --meter cpu"));
        sandbox.status_when("the daemon", |status| status.is_object());
        let root = sandbox.start("for _ in $(seq 60); do sleep 600 & done; echo $$ >ready; wait");
        sandbox.pid_in("ready");
        if fits {
            sandbox.ok(&format!("register a --pid {root}"));
        } else {
            sandbox.refuses(&format!("register a --pid {root}"), "ulimit -Hn");
        }
        assert_eq!(pids(&sandbox.status(), "a").len(), if fits { 61 } else { 0 });
    }
}
