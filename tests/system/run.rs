//! `run` and `exec`: output, exit status, job files, admission and signals.

use std::os::unix::process::ExitStatusExt;

use serde_json::{Value, json};

use crate::sandbox::*;

const TWO_JOBS: &str = "'echo $$ >one; exec sleep 600' 'echo $$ >two; exec sleep 600'";

#[test]
fn run_keeps_output_and_exits_as_the_first_listed_failure() {
    let _machine = share_machine();
    for sandbox in [Sandbox::new(), Sandbox::ordinary()] {
        let output = sandbox
            .cli("run --summary s.json 'echo out; echo err >&2' 'sleep 0.3; exit 3' 'kill -9 $$'");
        assert_eq!((output.status.code(), stdout(&output)), (Some(3), "out\n".into()));
        assert!(
            stderr(&output).contains("err\n")
                && stderr(&output).contains("No running job was made to wait")
        );
        let summary: Value = serde_json::from_str(&sandbox.read("s.json")).unwrap();
        let codes = ["job1", "job2", "job3"].map(|name| group(&summary, name)["exit_code"].clone());
        assert_eq!(codes, [0, 3, 137]);
        assert!(group(&summary, "job2")["wall_s"].as_f64().unwrap() >= 0.3);
        assert!(summary["schedule"].is_array() && summary.get("energy_source").is_some());
        until("every helper to end", || sandbox.processes().is_empty());
    }
}

#[test]
fn a_commands_text_cannot_drive_the_terminal() {
    let _machine = share_machine();
    let summary = stderr(&Sandbox::new().ok("run 'true # \x1b[2J'"));
    assert!(summary.contains("\\u{1b}[2J") && !summary.contains('\x1b'));
}

#[test]
fn job_files_read_the_same_however_they_were_saved() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    for text in ["echo a\necho b\n", "\u{feff}echo a\r\n\r\n  # note\r\n\techo b  "] {
        sandbox.write("jobs", text);
        assert_eq!(stdout(&sandbox.ok("run --jobs 1 --file jobs")), "a\nb\n");
    }
    for (bytes, cause) in [
        (&b"echo a\recho b\r"[..], "line 1"),
        (b"echo a\necho b \\\n c", "line 2"),
        (b"\xff\xfee\0c\0", "UTF-8"),
        (b"\n# nothing\n", "0 jobs"),
        (&b"true\n".repeat(10_001), "10001 jobs"),
    ] {
        sandbox.write("jobs", bytes);
        sandbox.refuses("run --file jobs", cause);
    }
}

/// The most jobs that ran at once, out of six.
fn most_at_once(sandbox: &Sandbox, flags: &str) -> (i32, String) {
    sandbox.write("log", "");
    sandbox.write("jobs", "echo 1 >>log; sleep 0.5; echo -1 >>log\n".repeat(6));
    let output = sandbox.ok(&format!("run --file jobs {flags}"));
    let log = sandbox.read("log");
    assert_eq!(log.lines().count(), 12);
    let counts = log.lines().scan(0, |running, line| {
        *running += line.parse::<i32>().unwrap();
        Some(*running)
    });
    (counts.max().unwrap(), stderr(&output))
}

#[test]
fn jobs_start_as_room_appears() {
    let _machine = own_machine();
    let sandbox = Sandbox::new();
    assert!(most_at_once(&sandbox, "").0 > 2);
    assert_eq!(most_at_once(&sandbox, "--jobs 2").0, 2);
    let (most, messages) = most_at_once(&sandbox, "--min-free 1000TiB");
    assert_eq!(most, 1);
    assert!(messages.contains("waiting for memory"));
}

#[test]
fn jobs_outlive_a_killed_run() {
    let _machine = share_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        let run =
            sandbox.start(&format!("exec $C run --gate {gate} --schedule job1/job2 {TWO_JOBS}"));
        let jobs = [sandbox.pid_in("one"), sandbox.pid_in("two")];
        until("a pause", || is_paused(jobs[0]));
        assert_eq!(sandbox.json("status")["schedule"], json!([["job1"], ["job2"]]));
        kill(run, Signal::SIGKILL);
        jobs.into_iter().for_each(|job| see_turns(job, 1));
        jobs.into_iter().for_each(|job| kill(job, Signal::SIGKILL));
        until("the private daemon to end", || sandbox.processes().is_empty());
        assert_eq!(std::fs::read_dir(sandbox.path("runtime")).unwrap().count(), 0);
    }
}

#[test]
fn a_signal_to_run_reaches_paused_jobs_and_cancels_waiting_ones() {
    let _machine = share_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        sandbox.write("config.toml", "[scheduler]\ngamma = '60s'\nmax_pause = '600s'");
        let flags = format!("--config config.toml --gate {gate} --schedule job1/job2 --jobs 2");
        let run = sandbox.start(&format!("exec $C run {flags} {TWO_JOBS} 'touch third'"));
        let jobs = [sandbox.pid_in("one"), sandbox.pid_in("two")];
        until("a pause", || jobs.into_iter().any(is_paused));
        kill(run, Signal::SIGTERM);
        assert_eq!(sandbox.wait(run).code(), Some(143));
        assert!(!jobs.into_iter().any(is_alive) && !sandbox.path("third").exists());
    }
}

#[test]
fn run_resumes_its_jobs_if_daemon_and_guardian_both_die() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.start(&format!("exec $C run --gate signal --schedule job1/job2 {TWO_JOBS}"));
    let jobs = [sandbox.pid_in("one"), sandbox.pid_in("two")];
    until("a pause", || is_paused(jobs[0]));
    let status = sandbox.json("status");
    let [daemon, guardian] =
        ["daemon_pid", "guardian_pid"].map(|key| status[key].as_u64().unwrap() as u32);
    kill(guardian, Signal::SIGSTOP);
    kill(daemon, Signal::SIGKILL);
    kill(guardian, Signal::SIGKILL);
    until("the warning", || sandbox.read("err").contains("go on under plain Linux"));
    until("the jobs to run", || !jobs.into_iter().any(is_paused));
}

#[test]
fn exec_passes_on_input_status_and_signals() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let output = sandbox
        .shell("echo in | $C exec a -- sh -c 'cat; $C status --json; exit 7'")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert!(stdout(&output).starts_with("in\n") && stdout(&output).contains(r#""name": "a""#));
    assert_eq!(sandbox.cli("exec a -- ./missing").status.code(), Some(127));

    let exec = sandbox.start("exec $C exec a -- sh -c 'echo $$ >job; exec sleep 600'");
    let job = sandbox.pid_in("job");
    kill(exec, Signal::SIGTERM);
    assert_eq!(sandbox.wait(exec).signal(), Some(Signal::SIGTERM as i32));
    assert!(!is_alive(job));
}

#[test]
fn without_a_daemon_the_command_runs_anyway() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    sandbox.write("runtime", "not a directory");
    for arguments in ["exec a -- echo ran", "run 'echo ran'"] {
        let output = sandbox.ok(arguments);
        assert_eq!(stdout(&output), "ran\n");
        assert!(stderr(&output).contains("cannot create"));
    }
}

#[test]
fn exec_does_not_repeat_a_signal_that_was_sent_to_its_whole_group() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.write("job", "$| = 1; $SIG{$_} = sub { print qq($_[0]\\n) } for qw(USR1 USR2); print qq(up\\n); sleep 1 while 1");
    let exec = sandbox.start("exec $C exec a -- perl job");
    until("the job", || sandbox.read("out") == "up\n");
    nix::sys::signal::killpg(nix::unistd::Pid::from_raw(exec as i32), Signal::SIGUSR1).unwrap();
    until("the first signal", || sandbox.read("out").contains("USR1"));
    kill(exec, Signal::SIGUSR2);
    until("the second signal", || sandbox.read("out").contains("USR2"));
    assert_eq!(sandbox.read("out"), "up\nUSR1\nUSR2\n");
}

#[test]
fn off_reaches_every_daemon() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.job("a", IDLE);
    sandbox.start(&format!("exec $C run --gate auto --schedule job1/job2 {TWO_JOBS}"));
    let jobs = [sandbox.pid_in("one"), sandbox.pid_in("two")];
    until("a pause", || is_paused(jobs[0]));
    sandbox.ok("off");
    assert!(!jobs.into_iter().any(is_paused));
    assert_eq!(sandbox.status()["phase"], "off");
}
