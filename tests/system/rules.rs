//! Groups named by program or cgroup. Units and containers are tested in the guest.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::sandbox::*;

/// A cgroup made for one test, inside the one that the tests run in. Drop the sandbox first.
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    pub fn make(name: &str) -> Option<Self> {
        let us = std::process::id();
        let dir =
            cgroup(us).filter(|_| gates().contains(&"freezer"))?.join(format!("test-{us}-{name}"));
        fs::create_dir(&dir).unwrap();
        Some(Self(dir))
    }

    pub fn start(&self, sandbox: &mut Sandbox, script: &str) -> u32 {
        let pid = sandbox.start(&format!("echo $$ >{}/cgroup.procs; {script}", self.0.display()));
        until("the job to enter its cgroup", || cgroup(pid).as_ref() == Some(&self.0));
        pid
    }

    fn freeze(&self) -> String {
        fs::read_to_string(self.0.join("cgroup.freeze")).unwrap()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        until("the test's cgroup to go", || fs::remove_dir(&self.0).is_ok());
    }
}

#[test]
fn a_program_is_matched_now_and_later_with_fork_events_or_without() {
    let _machine = share_machine();
    for mut sandbox in [Sandbox::new(), Sandbox::ordinary()] {
        sandbox.copy("/bin/sleep", "solver");
        sandbox.daemon("signal", "");
        let (early, other) = (sandbox.start("exec ./solver 600"), sandbox.start(IDLE));
        sandbox.ok("register a --exe ./solver");
        let late = sandbox.start("read _ <config.toml; exec ./solver 600");
        let status = sandbox.status_when("both", |status| pids(status, "a").len() == 2);
        assert!(
            [early, late].iter().all(|pid| pids(&status, "a").contains(pid)) && is_alive(other)
        );

        [early, late].into_iter().for_each(|pid| kill(pid, Signal::SIGKILL));
        sandbox.status_when("the group to go", |status| status["groups"] == json!([]));
        let last = sandbox.start("exec ./solver 600");
        sandbox.status_when("the group to come back", |status| pids(status, "a") == [last]);
        sandbox.ok("unregister a");
        assert_eq!(
            (&sandbox.status()["groups"], &sandbox.status()["rules"]),
            (&json!([]), &json!([]))
        );
    }
}

#[test]
fn each_match_gets_a_group_with_its_descendants() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let name = format!("sh{}", std::process::id());
    sandbox.copy("/bin/sh", &name);
    let warning = stderr(&sandbox.ok(&format!("register md --exe {name} --each --weight 2")));
    assert!(warning.contains("nothing matches"), "{warning}");
    let jobs = [(); 2]
        .map(|()| sandbox.start(&format!("exec ./{name} -c './{name} -c \"sleep 600; :\"; :'")));
    let status = sandbox.status_when("two families", |status| {
        jobs.iter().all(|job| pids(status, &format!("md@{job}")).len() == 3)
    });
    assert_eq!(
        (&status["rules"][0]["groups"], &status["groups"][1]["weight"]),
        (&json!(2), &json!(2.0))
    );
    sandbox.refuses(&format!("unregister md@{}", jobs[0]), "unregister md instead");
    sandbox.ok("unregister md");
    until("the daemon to end with its last rule", || sandbox.status().is_null());
}

#[test]
fn a_cgroup_takes_turns_whole_by_either_gate_and_is_left_as_it_was() {
    let _machine = share_machine();
    let Some(theirs) = Cgroup::make("turns") else { return };
    for (gate, used) in [("auto", "freezer"), ("signal", "signal")] {
        let mut sandbox = Sandbox::new();
        let daemon = sandbox.daemon(gate, TURNS);
        let first = theirs.start(&mut sandbox, IDLE);
        sandbox.ok(&format!("register a --cgroup {}", theirs.0.display()));
        let other = sandbox.job("b", IDLE);
        let later = theirs.start(&mut sandbox, IDLE);
        [first, later, other].into_iter().for_each(|job| see_turns(job, 2));
        assert_eq!(group(&sandbox.status(), "a")["gate"], used);
        sandbox.refuses(&format!("register c --pid {later}"), "already in group a");

        until("a pause", || is_paused(first));
        kill(daemon, Signal::SIGKILL);
        until("the guardian to finish", || !sandbox.path("runtime/undo.jsonl").exists());
        assert!(!is_paused(first) && !is_paused(later));
        assert_eq!((cgroup(first), theirs.freeze()), (Some(theirs.0.clone()), "0\n".into()));
    }
}

#[test]
fn a_freeze_that_someone_else_asked_for_is_theirs_to_lift() {
    let _machine = share_machine();
    let Some(theirs) = Cgroup::make("frozen") else { return };
    let mut sandbox = Sandbox::new();
    sandbox.daemon("auto", &TURNS.replace("60ms", "500ms"));
    let job = theirs.start(&mut sandbox, IDLE);
    sandbox.ok(&format!("register a --cgroup {}", theirs.0.display()));
    let other = sandbox.job("b", IDLE);
    for during_ours in [true, false] {
        until("the moment", || is_paused(job) != during_ours);
        until("the moment", || is_paused(job) == during_ours && is_paused(other) != during_ours);
        fs::write(theirs.0.join("cgroup.freeze"), "1").unwrap();
        see_turns(other, 2);
        sandbox.ok("off");
        assert_eq!(theirs.freeze(), "1\n");
        fs::write(theirs.0.join("cgroup.freeze"), "0").unwrap();
        sandbox.ok("on");
    }
}

#[test]
fn a_bad_rule_is_refused_and_leaves_none() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.daemon("signal", "");
    for (arguments, cause) in [
        ("--cgroup /no/such/cgroup", "nothing is running in cgroup /no/such/cgroup"),
        ("--cgroup ../etc", "may not have .."),
        ("--cgroup '/**'", "no **"),
        ("--exe 'a['", "no pattern"),
        ("--unit a/b", "not a path"),
        ("--exe a --unit b", "cannot be used with"),
        ("--pid 5 --each", "cannot be used with"),
        ("--exe a --each --progress-file count", "serves one group"),
    ] {
        sandbox.refuses(&format!("register a {arguments}"), cause);
    }
    assert_eq!(sandbox.status()["rules"], json!([]));
}

#[test]
fn a_process_that_moves_into_another_groups_cgroup_is_paused_with_that_group_alone() {
    let _machine = share_machine();
    let Some(theirs) = Cgroup::make("moved") else { return };
    for gate in ["auto", "signal"] {
        let mut sandbox = Sandbox::new();
        sandbox.daemon(gate, TURNS);
        theirs.start(&mut sandbox, IDLE);
        sandbox.ok(&format!("register a --cgroup {}", theirs.0.display()));
        let parent = sandbox.job("b", "sleep 600 & echo $! >child; wait");
        let child = sandbox.pid_in("child");
        see_turns(child, 1);
        fs::write(theirs.0.join("cgroup.procs"), child.to_string()).unwrap();
        sandbox.status_when("one home", |status| {
            pids(status, "b") == [parent] && pids(status, "a").contains(&child)
        });
        see_turns(child, 3);
    }
}

#[test]
fn another_rule_of_the_same_name_keeps_the_options_that_it_leaves_out() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.daemon("signal", TURNS);
    for (program, option) in [("one", "--never-pause"), ("two", "--weight 2")] {
        sandbox.copy("/bin/sleep", program);
        sandbox.ok(&format!("register a --exe ./{program} {option}"));
    }
    let job = sandbox.start("exec ./two 600");
    let status = sandbox.status_when("the match", |status| pids(status, "a") == [job]);
    assert_eq!(group(&status, "a")["weight"], 2.0);
    assert_eq!(group(&status, "a")["exempt"], "registered as never to be paused");
}
