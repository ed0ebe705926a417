//! `compare`. These commands sleep for times that depend on their way, so the right answer is known.

use serde_json::{Value, json};

use crate::sandbox::*;

/// It is quick only with one thread. It writes its file in two steps, and notes being asked to end.
const PICKY: &str = "trap 'echo >>asked; exit 1' TERM; echo begun >file
    if [ \"$OMP_NUM_THREADS\" ]; then sleep 0.1; elif [ -e warm ]; then sleep 600 & wait; fi
    : >warm; echo whole >>file";

fn way<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["ways"].as_array().unwrap().iter().find(|way| way["name"] == name).unwrap()
}

#[test]
fn the_winner_is_named_though_it_is_not_ours_and_a_cut_run_is_never_the_last() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    sandbox.write("<b>.sh", PICKY);
    let output = sandbox.ok("compare --report page.html sh '<b>.sh'");
    assert!(stderr(&output).starts_with("This runs the command repeatedly"), "{}", stderr(&output));
    let text = stdout(&output);
    let [line, _, verdict] = text.lines().rev().take(3).collect::<Vec<_>>()[..] else { panic!() };
    assert!(verdict.starts_with("One thread for each pool was fastest: over "), "{text}");
    assert!(verdict.ends_with("and faster than `fit`."), "{text}");
    assert_eq!((&*sandbox.read("file"), sandbox.read("asked").len()), ("begun\nwhole\n", 4));
    assert_eq!(sandbox.processes(), [0; 0]);
    assert!(
        sandbox.shell(&format!("rm file; {line}; grep -q whole file")).status().unwrap().success()
    );
    let page = sandbox.read("page.html");
    assert!(page.contains("&lt;b&gt;.sh") && !page.contains("<b>") && page.contains("<svg"));
}

#[test]
fn nothing_is_named_for_a_command_that_nothing_helps_and_each_run_has_its_input() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    sandbox.write("input", "word\n");
    let output = sandbox.ok("compare --json --time 3s 'sleep 0.1; grep word' <input");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&report["winner"], &report["notes"]), (&Value::Null, &json!([])), "{report:#}");
    for name in ["plain", "fit", "one-thread", "calm"] {
        assert!(way(&report, name)["runs_s"][1].as_f64() > Some(0.1), "{report:#}");
    }
}

#[test]
fn output_that_depends_on_the_way_is_told_from_output_that_always_changes() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let report = |command: &str| -> Value {
        serde_json::from_slice(&sandbox.ok(&format!("compare --json {command}")).stdout).unwrap()
    };
    let by_way = report("sh -c 'echo $OMP_NUM_THREADS'");
    let same = ["fit", "one-thread"].map(|name| way(&by_way, name)["same_output"].clone());
    assert_eq!(same, [true, false], "{by_way:#}");
    assert!(by_way["notes"][0].as_str().unwrap().contains("different output"));
    let always = report("date +%N");
    assert_eq!(way(&always, "fit")["same_output"], Value::Null);
    assert!(always["notes"][0].as_str().unwrap().contains("from run to run"));
}

#[test]
fn a_failure_a_signal_or_the_time_stops_it_and_nothing_is_left_running() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let failed =
        sandbox.cli("compare 'echo >>runs; [ $(wc -l <runs) != 3 ] || { echo why >&2; exit 7; }'");
    assert_eq!((failed.status.code(), sandbox.read("runs").len()), (Some(1), 3));
    assert!(stderr(&failed).contains("status 7") && stderr(&failed).contains("\nwhy\n"));
    let failed = sandbox.cli("compare --batch true 'exit 3'");
    assert!(stderr(&failed).contains("status 3"), "{}", stderr(&failed));

    let text = stdout(&sandbox.ok("compare --time 200ms sleep 600"));
    assert!(text.contains("too few runs") && text.contains("may be incomplete"), "{text}");
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        sandbox.write("job", "");
        let compare = sandbox.start("exec $C compare 'setsid sleep 600 & echo $! >job; wait'");
        let job = sandbox.pid_in("job");
        kill(compare, signal);
        assert!(!sandbox.wait(compare).success());
        until("the job to end", || !is_alive(job));
    }
    for (arguments, cause) in [
        ("no-such-program", "is not a program"),
        ("--skip plain true", "--skip takes"),
        ("--time 0s true", "--time is 0"),
        ("--batch true", "from 2 to"),
        ("--batch true true --json", "would be run as a job"),
    ] {
        sandbox.refuses(&format!("compare {arguments}"), cause);
    }
}

#[test]
fn a_batch_runs_in_four_ways_and_each_line_does_what_was_timed() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let jobs = "'(sleep 0.2; echo a)' \"sleep 0.2\necho 'b c' # a remark\"";
    let output = sandbox.ok(&format!("compare --json --time 4s --batch {jobs}"));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(way(&report, "loop")["runs_s"][0].as_f64() > Some(0.4), "{report:#}");
    for name in ["plain", "loop", "run", "fit"] {
        assert_eq!(way(&report, name)["same_output"], true, "{report:#}");
        let line = way(&report, name)["line"].as_str().unwrap();
        let mut bash = sandbox.shell("PATH=$(dirname $C):$PATH; bash -c \"$LINE\" | sort");
        let typed = bash.env("LINE", line).output();
        assert_eq!(stdout(&typed.unwrap()), "a\nb c\n", "{line}");
    }
}
