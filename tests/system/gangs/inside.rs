//! `run` and `exec` look inside their jobs.

use serde_json::{Value, json};

use super::support::*;
use crate::sandbox::*;
use crate::scheduling::can_run;

#[test]
fn a_scripts_background_jobs_take_turns_and_the_job_stays_one() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let privileged = gates().into_iter().map(|gate| (Sandbox::new(), gate));
    for (mut sandbox, gate) in privileged.chain([(Sandbox::ordinary(), "auto")]) {
        sandbox.daemon(gate, "gamma = '100ms'");
        let script = format!("echo $$ >shell; {} & {} & wait; exit 7", barrier("a"), barrier("b"));
        sandbox.write("script", script);
        let launcher = sandbox.start("exec $C exec job --weight 3 -- sh script");
        let [shell, a, b] = ["shell", "a", "b"].map(|name| sandbox.pid_in(name));
        let status = found(&sandbox, &[a, b]);
        assert_eq!(status["groups"].as_array().unwrap().len(), 1);
        assert!([shell, a, b].iter().all(|pid| pids(&status, "job").contains(pid)), "{status:#}");
        assert_eq!(
            (&group(&status, "job")["weight"], &holding(&status["gangs"], a)["job"]),
            (&json!(3.0), &json!("job"))
        );
        [a, b].into_iter().for_each(|gang| see_turns(gang, 2));
        sandbox.status_when("turns", |status| status["schedule"] == json!([["job"], ["job"]]));
        until("a pause", || {
            assert!(!is_paused(shell));
            is_paused(a)
        });
        assert!(stdout(&sandbox.ok("status")).contains(&format!("job:consolidator#{a}")));

        // With one gang left, the job is whole again.
        kill(a, Signal::SIGKILL);
        sandbox.status_when("no gang", |status| status["gangs"] == json!([]));
        let home = cgroup(shell);
        until("its cgroup to go", || cgroup(b) == home);
        kill(b, Signal::SIGKILL);
        assert_eq!(sandbox.wait(launcher).code(), Some(7));
        assert_eq!(sandbox.status()["restore_failures"], 0);
    }
}

#[test]
fn a_builds_programs_are_followed_as_they_come_and_go() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("Makefile", "all: 1 2 3 4 5 6\n1 2 3 4 5 6:\n\t@$$C workload 2 800\n");
    let output =
        sandbox.ok(&format!("run --record trace --summary summary '{} make -j2'", on_two()));
    assert_eq!(stdout(&output), stdout(&sandbox.ok("workload 2 800")).repeat(6));
    assert!(sandbox.read("trace").matches(r#""discover""#).count() >= 5);
    let summary: Value = serde_json::from_str(&sandbox.read("summary")).unwrap();
    // A replay of the same arrivals would overstate it, since each program waited for the last.
    assert_eq!(
        (&summary["gain"]["ratio"], &summary["groups"][0]["exit_code"]),
        (&Value::Null, &json!(0))
    );
    sandbox.ok("replay trace");
}

#[test]
fn a_job_that_stays_whole_is_reported_as_crowded_and_a_signal_reaches_a_split_one() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let mut sandbox = Sandbox::new();
    sandbox.write("script", format!("{} & {} & wait", barrier("a"), barrier("b")));
    let launcher = sandbox.start("exec $C run --whole 'sh script'");
    let status = sandbox.status_when("a note", |status| {
        status["notes"].to_string().contains("busy threads for 2 CPUs")
    });
    assert_eq!(status["gangs"], json!([]));
    kill(launcher, Signal::SIGTERM);
    sandbox.wait(launcher);

    sandbox.shell("rm a b").status().unwrap();
    let launcher = sandbox.start("exec $C run --gate signal 'sh script'");
    let gangs = ["a", "b"].map(|name| sandbox.pid_in(name));
    see_turns(gangs[0], 1);
    until("a pause", || is_paused(gangs[0]));
    kill(launcher, Signal::SIGTERM);
    assert_eq!(sandbox.wait(launcher).code(), Some(143));
    until("both to end", || !gangs.into_iter().any(is_alive));
}
