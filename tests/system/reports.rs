//! What `fit -v`, `run`, `explain`, `doctor` and `auto` say is what happened.

use crate::fit::support::*;
use crate::sandbox::*;

#[test]
fn fit_opens_with_a_verdict_and_like_workers_are_one_row() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let Some(cpus) = several_cpus().filter(|_| builds(&sandbox, GOMP)) else { return };
    let report = stderr(
        &sandbox.ok("fit -v sh -c 'for _ in $(seq 100); do OMP_NUM_THREADS=1 ./team; done'"),
    );
    assert!(report.contains("\n100 processes  team") && report.lines().count() <= 4, "{report}");
    let report = stderr(&sandbox.ok(&format!("fit -v sh -c \"timeout 0.7 sh -c '{BUSY}'; :\"")));
    assert!(
        report.starts_with("consolidator: Nothing needed fitting. At most 1 thread"),
        "{report}"
    );
    let crowd = format!("for _ in $(seq {}); do timeout 0.7 sh -c '{BUSY}' & done; wait", 2 * cpus);
    sandbox.write("crowd", crowd);
    let report = stderr(&sandbox.ok("fit -v sh crowd"));
    assert!(
        report.contains("though CPUs were short") && report.contains("still waited"),
        "{report}"
    );
    let Some(quota) = Quota::new() else { return };
    let report = said(&sandbox, &quota.run("$C fit -v ./team 2>&1 >/dev/null"));
    assert!(report.starts_with("consolidator: `fit` narrowed the pools of 1 process"), "{report}");
    for (program, start) in [("true", "Nothing needed fitting"), ("nproc", "`fit` gave the quota")]
    {
        let report = said(&sandbox, &quota.run(&format!("$C fit -v {program} 2>&1 >/dev/null")));
        assert!(report.starts_with(&format!("consolidator: {start}")), "{report}");
    }
}

#[test]
fn explain_speaks_of_the_latest_command_and_of_no_hold_at_its_end() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    if !builds(&sandbox, GOMP) {
        return;
    }
    for _ in 0..2 {
        sandbox.ok("fit --threads 1 ./team");
        let text = stdout(&sandbox.ok("explain"));
        assert!(text.starts_with("The last command was `fit`") && text.contains("team"), "{text}");
        assert_eq!(sandbox.json("explain")["fitted"].as_array().unwrap().len(), 1);
        sandbox.ok("run 'sleep 0.3' 'sleep 0.3'");
        let text = find("the batch's explanation", || {
            Some(stdout(&sandbox.cli("explain"))).filter(|text| text.contains("the last jobs"))
        });
        assert!(!text.contains("suspended"), "{text}");
    }
}

#[test]
fn jobs_that_ctrl_c_ends_have_not_failed() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let run =
        sandbox.start("exec $C run -j1 'echo $$ >pid{}; [ {} != 1 ] && exec sleep 600' ::: 1 2 3");
    sandbox.pid_in("pid2");
    kill(run, Signal::SIGINT);
    sandbox.wait(run);
    let text = sandbox.read("err");
    assert!(text.contains(": 1 failed, 1 interrupted, 1 not started"), "{text}");
    assert!(!["schedule", "partition", "meter"].iter().any(|term| text.contains(term)), "{text}");
}

#[test]
fn doctor_tries_the_library_and_notices_a_quota() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let checks = sandbox.json("doctor")["checks"].take();
    for name in ["fit", "calming"] {
        let check = checks.as_array().unwrap().iter().find(|check| check["name"] == name);
        assert_eq!(check.unwrap()["state"], "active");
    }
    let (Some(_), Some(quota)) = (several_cpus(), Quota::new()) else { return };
    let text = said(&sandbox, &quota.run("$C doctor"));
    let needed = text.split("\n\n").find(|part| part.starts_with("Needs action")).unwrap();
    assert!(needed.contains("CPU quota") && needed.contains("consolidator fit"), "{text}");
    assert!(said(&sandbox, &quota.run("$C fit $C doctor")).contains("This shell is fitted"));
}

#[test]
fn a_lone_gang_gets_advice_and_its_spinning_is_found_without_perf() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::ordinary());
    sandbox.write("team.c", include_str!("../programs/team.c"));
    sandbox.write("deny_perf.py", include_str!("../../benches/deny_perf.py"));
    let build = "gcc -fopenmp team.c -o team";
    let Some(cpus) = several_cpus().filter(|_| builds(&sandbox, build)) else { return };
    // These stand for a colleague's job, which is out of reach.
    (0..cpus).for_each(|_| _ = sandbox.start(BUSY));
    let team = sandbox.start(&format!("OMP_WAIT_POLICY=active exec ./team {cpus}"));
    let dry_run =
        format!("/usr/bin/python3 deny_perf.py $C auto --dry-run --duration 1s --below {team}");
    let text = said(&sandbox, &dry_run);
    assert!(text.contains("it is probably spinning") && text.contains("likely: OpenMP"), "{text}");
    assert!(text.lines().last().unwrap().contains("consolidator fit"), "{text}");
    sandbox.start(&format!("exec $C auto --below {team}"));
    until("the advice", || sandbox.read("out").contains("has nothing to take turns with"));
}
