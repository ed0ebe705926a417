//! The results of jobs and of experiments, which a later release resumes and reports.

use std::fs;

use super::support::*;
use crate::sandbox::*;

/// Each folder of `results`, in the order of `jobs.txt`, and whether its job succeeded.
const JOBS: [(&str, bool); 6] = [
    ("echo_one-99042a50ae98d390", true),
    ("echo_twice-9c541b11e0959168", true),
    ("echo_twice-9c541b11e0959168-2", true),
    ("echo_failed_2_exit_3-42c0a829c94ccc71", false),
    ("echo_slow_test_n_QUICK_sleep_60-d9de6a3e5db3d9bd", false),
    // At its second attempt.
    ("echo_tried_test_date_s_ge_READY_0_sleep_1.2_exit_1-624e6249201df087", true),
];

/// Resumes the list, and returns the lines that its jobs print. The one that timed out now succeeds.
fn resume(sandbox: &Sandbox) -> Vec<String> {
    let script = "QUICK=1 exec $C run --results results --resume --file jobs.txt";
    let output = sandbox.shell(script).output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{}", stderr(&output));
    stdout(&output).lines().map(str::to_owned).collect()
}

fn with_results() -> Sandbox {
    let sandbox = Sandbox::new();
    DFDD0B5.copy("jobs.txt", &sandbox);
    DFDD0B5.copy("results", &sandbox);
    sandbox
}

#[test]
fn resuming_skips_exactly_the_jobs_that_succeeded() {
    let (_machine, sandbox) = (share_machine(), with_results());
    assert_eq!(resume(&sandbox), ["slow"]);
    for (folder, succeeded) in JOBS {
        let files = ["result.json", "stdout", "stderr"].map(|f| format!("results/{folder}/{f}"));
        let is_untouched = files.iter().all(|file| sandbox.read(file) == DFDD0B5.text(file));
        assert_eq!(is_untouched, succeeded, "{folder}");
        DFDD0B5.assert_fields_kept(&files[0], &parse(&sandbox.read(&files[0])));
    }
    for (folder, code) in [(JOBS[3].0, 3), (JOBS[4].0, 0)] {
        let result = parse(&sandbox.read(&format!("results/{folder}/result.json")));
        assert!(result["exit_code"] == code && result["cut_short"].is_null(), "{result}");
    }
    let entries = fs::read_dir(sandbox.path("results")).unwrap();
    assert_eq!(entries.filter(|entry| entry.as_ref().unwrap().path().is_dir()).count(), JOBS.len());
}

#[test]
fn a_command_that_is_listed_twice_has_a_result_for_each_time() {
    let (_machine, sandbox) = (share_machine(), with_results());
    let second = format!("results/{}/result.json", JOBS[2].0);
    fs::remove_file(sandbox.path(&second)).unwrap();
    let mut printed = resume(&sandbox);
    printed.sort();
    assert_eq!(printed, ["slow", "twice"]);
    assert_eq!(parse(&sandbox.read(&second))["exit_code"], 0);
}

#[test]
fn an_experiments_results_give_the_same_measurements() {
    let sandbox = Sandbox::new();
    DFDD0B5.copy("experiment", &sandbox);
    let old = DFDD0B5.json("experiment.report.json");
    let new = sandbox.json("experiment report experiment");
    DFDD0B5.assert_fields_kept("experiment.report.json", &new);
    for key in ["title", "machine", "trials", "failed"] {
        assert_values_kept(&old[key], &new[key], key);
    }
    for (at, old) in old["mixes"][0]["rows"].as_array().unwrap().iter().enumerate() {
        for key in ["strategy", "rounds", "seconds", "workloads"] {
            assert_values_kept(&old[key], &new["mixes"][0]["rows"][at][key], key);
        }
    }
}

#[test]
fn a_finished_experiment_has_no_trial_left_to_run() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    DFDD0B5.copy("experiment.toml", &sandbox);
    DFDD0B5.copy("experiment", &sandbox);
    // Results are resumed only on as many CPUs as they were scaled to.
    let cpus = (host::cpus("/proc".as_ref()).unwrap().1.0.ceil() as usize).to_string();
    let saved = "experiment/experiment.json";
    sandbox.write(saved, with_field(&DFDD0B5.text(saved), "cpus", &cpus));
    sandbox.ok("experiment run experiment.toml --out experiment");
    let trials = fs::read_dir(sandbox.path("experiment/trials")).unwrap();
    for trial in trials.map(|entry| entry.unwrap().file_name()) {
        let file = format!("experiment/trials/{}", trial.to_str().unwrap());
        assert_eq!(sandbox.read(&file), DFDD0B5.text(&file));
    }
}
