//! The order in which a batch finishes, what is said about it afterwards, and what is remembered.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use crate::sandbox::*;
use crate::scheduling::{barrier, can_run};

const MEMORY: &str = ".cache/consolidator/programs.json";

/// Runs two barrier jobs until `enough` holds of the status, ends them, and returns the summary.
fn batch(sandbox: &mut Sandbox, flags: &str, enough: impl Fn(&Value) -> bool) -> Value {
    let run = sandbox
        .start(&format!("exec $C run {flags} --summary summary.json '{0}' '{0}' 2>err", barrier()));
    let daemon =
        sandbox.any_status_when("the batch", enough)["daemon_pid"].as_u64().unwrap() as u32;
    kill(run, Signal::SIGTERM);
    sandbox.wait(run);
    until("the daemon to end", || !is_alive(daemon));
    serde_json::from_str(&sandbox.read("summary.json")).unwrap()
}

fn has_turns(status: &Value) -> bool {
    status["phase"] == "enforcing"
        && status["groups"].as_array().unwrap().iter().filter(|it| it["speed"].is_f64()).count()
            == 2
}

#[test]
fn the_first_listed_job_gets_the_time_unless_the_order_is_fair() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    for (flags, is_queue) in
        [("", true), ("--order fifo", true), ("--order fair", false), ("--config fair.toml", false)]
    {
        let mut sandbox = Sandbox::new();
        sandbox.write("fair.toml", "[scheduler]\norder = 'fair'\n");
        sandbox.start(&format!("exec $C run {flags} '{0}' '{0}'", barrier()));
        // In a queue, the last job has at least a third of the half that plain Linux would give it.
        let expected = if is_queue { 0.166..0.3 } else { 0.45..0.55 };
        sandbox.any_status_when(&format!("turns with a share of {expected:?}"), |status| {
            let share = status["shares"][1].as_f64().unwrap_or_default();
            status["phase"] == "enforcing"
                && status["schedule"] == json!([["job1"], ["job2"]])
                && expected.contains(&share)
        });
    }
}

#[test]
fn a_batch_is_explained_and_remembered_after_its_daemon_has_gone() {
    let _machine = own_machine();
    if !can_run(true) {
        return;
    }
    let mut sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path(MEMORY).parent().unwrap()).unwrap();
    sandbox.write(MEMORY, "{\"version\": 1, \"programs\": [{\"us");
    let summary = batch(&mut sandbox, "", |status| {
        has_turns(status) && status["gain_over_serial"].is_object()
    });
    let gain = &summary["gain_over_serial"];
    let [low, ratio, high] = ["low", "ratio", "high"].map(|key| gain[key].as_f64().unwrap());
    assert!(low < ratio && ratio < high, "{gain}");
    assert!(sandbox.read("err").contains(" s for others"), "{}", sandbox.read("err"));
    let text = stdout(&sandbox.ok("explain"));
    assert!(
        text.starts_with(
            "The jobs take turns, and the earlier ones finish first: job1 and job2. Running all"
        ),
        "{text}"
    );
    assert!(sandbox.json("explain")["ended"].is_string());

    let saved: Value = serde_json::from_str(&sandbox.read(MEMORY)).unwrap();
    assert_eq!((&saved["version"], saved["programs"].as_array().unwrap().len()), (&json!(1), 1));
    assert_eq!(fs::metadata(sandbox.path(MEMORY)).unwrap().mode() & 0o777, 0o600);

    // What the next daemon is told shows in its trace.
    let has_begun = |status: &Value| status["groups"].as_array().unwrap().len() == 2;
    let program = saved["programs"][0]["program"].to_string();
    batch(&mut sandbox, "--record trace", has_begun);
    assert!(
        sandbox
            .read("trace")
            .lines()
            .any(|line| line.contains("recall") && line.contains(&program))
    );
    fs::remove_file(sandbox.path(MEMORY)).unwrap();
    batch(&mut sandbox, "--record trace --no-memory", has_turns);
    assert!(!sandbox.read("trace").contains("recall") && !sandbox.path(MEMORY).exists());

    let later = "{\"version\": 2, \"programs\": 7}";
    sandbox.write(MEMORY, later);
    batch(&mut sandbox, "", has_turns);
    assert_eq!(sandbox.read(MEMORY), later);
}

#[test]
fn no_gain_is_claimed_for_jobs_that_were_never_paused_or_never_ran_together() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let summary = |flags: &str| {
        let text = stderr(
            &sandbox.ok(&format!("run {flags} --summary summary.json 'sleep 0.5' 'sleep 0.5'")),
        );
        (text, serde_json::from_str::<Value>(&sandbox.read("summary.json")).unwrap())
    };
    for flags in ["", "-j 1"] {
        let (text, summary) = summary(flags);
        assert_eq!([&summary["gain"], &summary["gain_over_serial"]], [&Value::Null; 2]);
        assert!(
            text.contains("No running job was made to wait") && !text.contains("fast"),
            "{text}"
        );
    }
}
