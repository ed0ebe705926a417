//! Templates, results, and what is done about failures.

use serde_json::{Value, json};

use super::support::*;
use crate::sandbox::*;

/// A file of the job whose folder's name begins like this.
fn kept(sandbox: &Sandbox, stem: &str, file: &str) -> String {
    stdout(&sandbox.shell(&format!("cat r/{stem}*/{file}")).output().unwrap())
}

fn result(sandbox: &Sandbox, stem: &str) -> Value {
    serde_json::from_str(&kept(sandbox, stem, "result.json")).unwrap_or_default()
}

#[test]
fn values_stay_text_wherever_they_are_put() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    let values = [
        "a b",
        "it's",
        "\"",
        "$(touch hacked)",
        "`touch hacked`",
        "; touch hacked",
        "*",
        "\\",
        "",
        "-n",
        "x\ny",
        "{}",
        "~",
    ];
    for shell in ["/bin/sh", "/bin/bash"] {
        for template in [
            "printf '<%s>' {}",
            "printf '<%s>'",
            "printf %s \"<{}>\"",
            "printf %s '<{}>'",
            "printf %s \"$(printf '<%s>' \"{}\")\"",
        ] {
            let mut run = sandbox.command(&sandbox.binary);
            let output = run
                .args(["run", "-j1", "--shell", shell, template, ":::"])
                .args(values)
                .output()
                .unwrap();
            assert_eq!(
                stdout(&output),
                values.map(|value| format!("<{value}>")).concat(),
                "{template}: {}",
                stderr(&output)
            );
        }
    }
    assert!(!sandbox.path("hacked").exists());
    assert_eq!(
        stdout(&sandbox.ok("run -j1 echo {#}:{2}{1} ::: a b ::: -1 -2")),
        "1:-1a\n2:-2a\n3:-1b\n4:-2b\n"
    );
    assert_eq!(stdout(&sandbox.ok("run -- 'printf %s' ::: --tag")), "--tag");
    for (arguments, cause) in [
        ("'touch {}' :::", "no values"),
        ("'touch {}' ::: a --tag", "--tag comes after :::"),
        ("'touch {}' ::: a -j4", "-j4 comes after :::"),
        ("'touch `echo {}`' ::: 'a b'", "quoted safely"),
        ("touch ::: $(seq 101) ::: $(seq 100)", "more than 10000"),
        ("--halt now,fail=1 'touch a'", "--halt=now"),
        ("--resume 'touch a'", "--results"),
    ] {
        sandbox.refuses(&format!("run {arguments}"), cause);
    }
    assert!(!sandbox.path("a").exists());
}

#[test]
fn tagged_lines_are_whole_and_keep_their_streams() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    let output =
        sandbox.ok("run --tag 'printf {}; sleep 0.1; seq 3000; echo oops >&2; printf end' ::: a b");
    for value in ["a", "b"] {
        let (text, prefix) = (stdout(&output), format!("{value}\t"));
        let lines: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix(&prefix)).collect();
        let numbers: Vec<String> = (1..=3000).map(|n| n.to_string()).collect();
        assert_eq!(lines.join(" "), format!("{value}{} end", numbers.join(" ")));
        assert!(stderr(&output).contains(&format!("{value}\toops\n")));
    }
    assert_eq!(stdout(&sandbox.ok("run --tag 'echo x'")), "job1\tx\n");
    // With nobody to read it, the job gets its SIGPIPE.
    assert_eq!(
        stdout(&sandbox.shell("$C run --tag yes | head -n 1").output().unwrap()),
        "job1\ty\n"
    );
}

#[test]
fn results_are_kept_and_resume_runs_only_what_has_not_succeeded() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    let good = "echo good; echo one >&2; echo two >/dev/stderr";
    sandbox
        .write("jobs", format!("{good}\ntest -e fixed && echo mended\necho twice\necho twice\n"));
    let run = || sandbox.cli("run -j1 --file jobs --results r --resume --summary s.json");
    let first = run();
    assert_eq!((first.status.code(), stdout(&first)), (Some(1), "good\ntwice\ntwice\n".into()));
    assert!(
        stderr(&first).contains("the logs of job2 are in r/test_e_fixed"),
        "{}",
        stderr(&first)
    );
    assert_eq!(
        ["stdout", "stderr"].map(|log| kept(&sandbox, "echo_good", log)),
        ["good\n", "one\ntwo\n"]
    );
    let record = result(&sandbox, "echo_good");
    assert_eq!(
        [&record["version"], &record["command"], &record["exit_code"]],
        [&json!(1), &json!(good), &json!(0)]
    );

    sandbox.write("fixed", "");
    sandbox.write(
        "jobs",
        format!(
            "echo new\r\necho twice\n\ntest -e fixed && echo mended\necho twice\n{good}\necho twice"
        ),
    );
    assert_eq!(stdout(&run()), "new\nmended\ntwice\n");
    let last = run();
    assert!(
        last.status.success()
            && stdout(&last).is_empty()
            && stderr(&last).contains("6 had succeeded before")
    );
    sandbox.shell("cd r/echo_new*/ && truncate -s 20 result.json").status().unwrap();
    assert_eq!(stdout(&run()), "new\n");
    sandbox.shell("cd r/echo_new*/ && echo '{\"version\": 2}' >result.json").status().unwrap();
    sandbox.refuses("run --file jobs --results r", "has version 2");
    assert_eq!(stdout(&sandbox.ok("run --results r 'echo twice'")), "twice\n");
}

/// The folder is written out by hand, so this pins version 1 of the format, and how folders are named.
#[test]
fn a_result_of_version_1_is_found_and_read() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    std::fs::create_dir_all(sandbox.path("r/a-af63dc4c8601ec8c")).unwrap();
    let record = json!({"version": 1, "name": "job1", "command": "a", "exit_code": 0, "signal": null,
        "cut_short": null, "attempt": 1, "started": "2026-01-02T03:04:05Z", "wall_s": 1.5, "user_s": 1.0,
        "system_s": 0.1, "peak_bytes": 4096});
    sandbox.write("r/a-af63dc4c8601ec8c/result.json", record.to_string());
    let summary: Value =
        serde_json::from_slice(&sandbox.ok("run --results r --resume --summary - a").stdout)
            .unwrap();
    assert_eq!(
        (&summary["groups"][0]["wall_s"], &summary["groups"][0]["attempts"]),
        (&json!(1.5), &json!(0))
    );
}

#[test]
fn resume_after_a_crash_waits_for_the_job_that_lived_on_and_reruns_one_that_was_told_to_end() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    write_program(
        &sandbox,
        "work",
        "#!/bin/sh\ntrap 'exit 0' TERM; echo $1; echo $$ >pid$1; until [ -e go$1 ]; do sleep 0.02; done",
    );
    let start = |sandbox: &mut Sandbox| {
        sandbox.start("exec $C run -j1 --results r --resume 'exec ./work {}' ::: 1 2")
    };
    let run = start(&mut sandbox);
    sandbox.pid_in("pid1");
    kill(run, Signal::SIGKILL);
    sandbox.wait(run);
    let run = start(&mut sandbox);
    until("the message", || sandbox.read("err").contains("waiting for the jobs of an earlier run"));
    sandbox.write("go1", "");
    sandbox.pid_in("pid2");
    kill(run, Signal::SIGTERM);
    sandbox.wait(run);
    let record = result(&sandbox, "exec_work_2");
    assert_eq!((&record["exit_code"], &record["cut_short"]), (&json!(0), &json!("signal")));
    sandbox.write("go2", "");
    let run = start(&mut sandbox);
    assert!(sandbox.wait(run).success());
    assert_eq!(sandbox.read("out"), "1\n2\n2\n");
}

#[test]
fn a_timeout_ends_the_whole_job_by_force_if_need_be() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let deaf = "'trap \"\" TERM; setsid sleep 600 & echo $! >deaf; wait'";
    let output = sandbox.cli(&format!("run --timeout 1s --results r true {deaf} 'sleep 600'"));
    assert!(
        output.status.code() == Some(124) && stderr(&output).contains("timed out"),
        "{output:?}"
    );
    assert!(!is_alive(sandbox.pid_in("deaf")));
    let ends = ["true", "trap", "sleep"]
        .map(|stem| result(&sandbox, stem))
        .map(|r| json!([r["exit_code"], r["signal"]]));
    assert_eq!(ends, [json!([0, null]), json!([124, 9]), json!([124, 15])]);
}

#[test]
fn a_job_that_has_ended_does_not_time_out_while_its_output_is_read() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let script = "{ $C run --tag --timeout 1500ms 'seq 10000'; echo $? >code; } | (sleep 2; wc -l)";
    assert_eq!(stdout(&sandbox.shell(script).output().unwrap()), "10000\n");
    assert_eq!(sandbox.read("code"), "0\n");
}

#[test]
fn a_pause_does_not_count_towards_a_timeout() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    sandbox.daemon(
        "auto",
        "schedule = [['a'], ['job1']]\ngrace = '0s'\ngamma = '60s'\nmax_pause = '600s'",
    );
    sandbox.job("a", IDLE);
    let run = sandbox.start("exec $C run --timeout 1s 'sleep 0.3'");
    sandbox.status_when("a pause", |status| group(status, "job1")["paused"] == true);
    let paused = std::time::Instant::now();
    until("the limit to pass", || paused.elapsed().as_millis() > 1500);
    sandbox.ok("off");
    assert!(sandbox.wait(run).success(), "{}", sandbox.read("err"));
}

#[test]
fn failures_are_retried_or_halt_the_batch() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let flaky = "'echo try | tee -a tries; [ $(wc -l <tries) = 3 ]'";
    assert_eq!(sandbox.cli(&format!("run --retries 1 {flaky}")).status.code(), Some(1));
    sandbox.write("tries", "");
    sandbox.ok(&format!("run --retries 5 --halt --results r {flaky}"));
    assert_eq!(
        (&result(&sandbox, "echo")["attempt"], kept(&sandbox, "echo", "stdout")),
        (&json!(3), "try\n".repeat(3))
    );
    let soon = sandbox.cli("run -j2 --halt 'until [ -e failed ]; do :; done; sleep 0.5; echo on' 'touch failed; exit 5' 'echo never'");
    assert_eq!((soon.status.code(), stdout(&soon)), (Some(5), "on\n".into()));
    assert_eq!(sandbox.cli("run --halt=now 'sleep 600' 'exit 5'").status.code(), Some(5));
}

#[test]
fn a_long_batch_ends_with_its_failures_alone() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let output = sandbox.cli("run --results r 'test {} != 77' ::: $(seq 300)");
    let text = stderr(&output);
    assert!(output.status.code() == Some(1) && text.lines().count() < 15, "{text}");
    for shown in [
        "299 succeeded, 1 failed",
        "test 77 != 77",
        "the logs of job77 are in r/test_77_77-",
        "--resume",
    ] {
        assert!(text.contains(shown), "{shown} in {text}");
    }
}
