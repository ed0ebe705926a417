//! A batch that is watched from another terminal, added to, or helped.

use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::support::*;
use crate::sandbox::*;

const WAIT: &str = "until [ -e go ]; do sleep 0.01; done";

fn counts(status: &Value) -> Value {
    json!(["done", "failed", "running", "waiting"].map(|key| &status[key]))
}

fn folder_status(sandbox: &Sandbox) -> Value {
    serde_json::from_slice(&sandbox.cli("status --results r --json").stdout).unwrap_or_default()
}

#[test]
fn a_folder_shows_its_jobs_during_the_batch_and_after_it() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    sandbox.refuses("status --results .", "holds no results");
    sandbox.write("t.csv", "n,note\n0,=1+1\n3,-2\nwait,\u{1b}[2J\n0,last\n");
    let job = format!(": {{note}}; [ {{n}} = wait ] || exit {{n}}; {WAIT}");
    let run = sandbox.start(&format!("exec $C run -j1 --results r --csv t.csv '{job}'"));
    until("the folder's counts", || counts(&folder_status(&sandbox)) == json!([1, 1, 1, 1]));
    sandbox.status_when("the daemon's", |it| {
        counts(&it["waiting"]["batches"][0]) == json!([1, 1, 1, 1])
    });
    for command in ["status", "status --results r --table"] {
        let text = stdout(&sandbox.ok(command));
        assert!(
            text.contains("1 done, 1 failed, 1 running, 1 waiting") && !text.contains('\u{1b}'),
            "{text}"
        );
    }
    kill(run, Signal::SIGKILL);
    sandbox.wait(run);
    sandbox.write("go", "");
    until("the end", || counts(&folder_status(&sandbox)) == json!([2, 1, 0, 0]));
    let status = folder_status(&sandbox);
    assert_eq!(
        (&status["unfinished"], &status["jobs"][1]["values"]),
        (&json!(1), &json!({"n": "3", "note": "-2"}))
    );
    assert!(status["jobs"][0]["peak_bytes"].as_u64() > Some(0));
    // A later run keeps the earlier jobs' values.
    sandbox.ok("run --results r true");
    let sheet = stdout(&sandbox.ok("status --results r --csv"));
    assert!(sheet.starts_with("\"n\",\"note\",\"status\""), "{sheet}");
    assert!(
        sheet.contains("\n0,\"'=1+1\",\"done\",0,") && sheet.contains("\n3,-2,\"failed\",3,"),
        "{sheet}"
    );
}

#[test]
fn a_second_run_joins_the_queue_and_a_job_of_both_runs_once() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let job = format!("'echo {{}} >>order; {WAIT}; echo {{}} >>order'");
    let first = sandbox.start(&format!("exec $C run -j1 --results r --resume {job} ::: 1 2"));
    until("the first job", || sandbox.read("order") == "1\n");
    let second = sandbox.start(&format!("exec $C run --results r --resume {job} ::: 1 3 2"));
    until("its jobs to wait", || counts(&folder_status(&sandbox)) == json!([0, 0, 1, 2]));
    sandbox.write("go", "");
    assert!(sandbox.wait(second).success() && sandbox.wait(first).success());
    assert_eq!(sandbox.read("order"), "1\n1\n2\n2\n3\n3\n");
}

#[test]
fn two_batches_run_no_more_busy_jobs_than_one_would() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let cpus = std::thread::available_parallelism().unwrap().get();
    let batch = format!(
        "exec $C run ': {{}}; echo + >>log; until [ -e go ]; do :; done; echo - >>log' ::: $(seq {cpus})"
    );
    let first = sandbox.start(&batch);
    until("the CPUs to fill", || sandbox.read("log").lines().count() == cpus);
    let second = sandbox.start(&batch);
    sandbox.status_when("the second to wait", |status| status["waiting"]["count"] == cpus);
    assert_eq!(sandbox.read("log").lines().count(), cpus);
    sandbox.write("go", "");
    assert!(sandbox.wait(first).success() && sandbox.wait(second).success());
}

#[test]
fn two_runs_that_are_killed_at_any_moment_are_resumed_with_every_job_done_once() {
    let (_machine, mut random) = (share_machine(), rand_pcg::Pcg64::seed_from_u64(1));
    for _ in 0..6 {
        let mut sandbox = Sandbox::new();
        let run = |jobs: &str| {
            format!("run -j3 --results r --resume 'sleep 0.02; echo {{}} >>ran' ::: $(seq {jobs})")
        };
        let runs = ["1 20", "11 30"].map(|jobs| sandbox.start(&format!("exec $C {}", run(jobs))));
        for pid in runs {
            std::thread::sleep(std::time::Duration::from_millis(random.random_range(0..200)));
            kill(pid, Signal::SIGKILL);
        }
        sandbox.ok(&run("1 30"));
        let mut ran =
            Vec::from_iter(sandbox.read("ran").lines().map(|line| line.parse::<u32>().unwrap()));
        ran.sort();
        assert_eq!(ran, Vec::from_iter(1..=30));
    }
}

#[test]
fn a_helper_lasts_as_long_as_the_jobs_even_if_run_is_killed() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let helper =
        "--with 'trap \"echo ended >>log; exit 9\" TERM; echo $$ >helper; sleep 600 & wait'";
    let job = format!("'echo $$ >job; {WAIT}; echo done >>log'");
    for is_killed in [false, true] {
        sandbox.shell("rm -f go log helper job").status().unwrap();
        let run = sandbox.start(&format!("exec $C run {helper} {job}"));
        let (helper, _) = (sandbox.pid_in("helper"), sandbox.pid_in("job"));
        let status = sandbox.status_when("the job", |it| it["groups"][0]["pids"][0].is_u64());
        assert!(status["groups"][1].is_null() && !pids(&status, "job1").contains(&helper));
        if is_killed {
            kill(run, Signal::SIGKILL);
            sandbox.wait(run);
        }
        sandbox.write("go", "");
        assert!(is_killed || sandbox.wait(run).success() && !is_alive(helper));
        until("the helper's end", || !is_alive(helper) && named(&sandbox, "sleep").is_empty());
        assert_eq!(sandbox.read("log"), "done\nended\n");
    }
    let text = stderr(&sandbox.ok("run --with 'exit 4' 'sleep 0.3'"));
    assert!(text.contains("the helper `exit 4` has failed: status 4"), "{text}");
}
