//! A job's output arrives whole, or the job fails.

use super::support::*;
use crate::sandbox::*;

#[track_caller]
fn shell(sandbox: &Sandbox, script: &str) -> String {
    stdout(&sandbox.shell(script).output().unwrap())
}

#[test]
fn lines_of_jobs_that_run_together_stay_whole_and_in_order() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let emit = "#!/bin/sh\nawk -v job=$1 'BEGIN { for (i = 0; i < 100000; i++) printf \"%s,%09d,end\\n\", job, i }' >&$2";
    write_program(&sandbox, "emit", emit);
    let jobs = "'./emit a 1' './emit b 1' './emit c 2' './emit d 2' 'exit 1'";
    for (flags, to) in [
        ("", ">all 2>&1"),
        ("", "2>&1 | cat >all"),
        ("--results r", ">all 2>&1"),
        ("--retries 50", "2>&1 | cat >all"),
    ] {
        shell(&sandbox, &format!("$C run {flags} {jobs} {to}"));
        let all = sandbox.read("all");
        for job in ["a,", "b,", "c,", "d,"] {
            let lines = all.lines().filter(|line| line.starts_with(job));
            assert!(
                lines.eq((0..100_000).map(|n| format!("{job}{n:09},end"))),
                "{flags} {to}: {job}"
            );
        }
    }
}

#[test]
fn a_line_of_any_length_takes_little_memory_and_holds_up_no_other_job() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    // Each has half a line out before either goes on, and they end only when both have.
    let job = "half() { head -c 30000000 /dev/zero | tr '\\0' $1; }; half $1; touch half$1
        until [ -e halfa -a -e halfb ]; do sleep 0.01; done; half $1; echo
        for relay in $(cat /proc/$(ps -o ppid= $PPID | tr -d ' ')/task/*/children); do
            grep -q cons-relay /proc/$relay/comm && grep VmHWM /proc/$relay/status >peak$1; done; :";
    sandbox.write("job", job);
    for (flags, tag) in [("", 0), ("--tag", "job1\t".len())] {
        let script = format!("rm -f half*; $C run {flags} 'set a; . ./job' 'set b; . ./job'");
        let output = shell(&sandbox, &script);
        let mut lines: Vec<&str> = output.lines().map(|line| &line[tag..]).collect();
        lines.sort();
        assert!(lines == ["a", "b"].map(|letter| letter.repeat(60_000_000)), "{flags}");
        let kib: u64 = sandbox.read("peaka").split_whitespace().nth(1).unwrap().parse().unwrap();
        assert!(kib < 25_000, "{kib} KiB");
    }
}

#[test]
fn one_job_at_a_time_is_passed_on_as_it_comes_and_keeps_the_order_of_its_streams() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let run = sandbox.start("exec $C run 'printf half; until [ -e go ]; do sleep 0.02; done'");
    until("the half line", || sandbox.read("out") == "half");
    sandbox.write("go", "");
    assert!(sandbox.wait(run).success());
    let both =
        shell(&sandbox, "$C run 'for n in $(seq 500); do echo $n; echo $n >&2; done' true 2>&1");
    assert!(
        both.starts_with(&(1..=500).map(|n| format!("{n}\n{n}\n")).collect::<String>()),
        "{both}"
    );
}

#[test]
fn output_that_cannot_be_written_fails_its_job() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    for flags in ["", "--tag", "-j1", "--results r --resume", "--results r --resume"] {
        let output =
            sandbox.cli(&format!("run {flags} 'echo a; true' 'printf b; true' true >/dev/full"));
        let said = stderr(&output);
        assert!(
            output.status.code() == Some(1)
                && said.contains("2 failed")
                && said.contains("No space"),
            "{flags}: {said}"
        );
    }
    assert_eq!(sandbox.cli("run yes >/dev/full").status.code(), Some(141));
    assert_eq!(sandbox.cli("run 'echo a >&2; true' 2>/dev/full").status.code(), Some(1));
    let limited = sandbox
        .shell("$C run true; ulimit -f 100; exec $C run 'seq 100000; true' >big")
        .output()
        .unwrap();
    assert!(
        limited.status.code() == Some(1) && stderr(&limited).contains("too large"),
        "{limited:?}"
    );
}

#[test]
fn a_long_line_is_whole_even_with_no_place_for_a_temporary_file() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let long = "head -c 1000000 /dev/zero";
    let spilt =
        sandbox.shell(&format!("TMPDIR=/absent exec $C run '{long}' true")).output().unwrap();
    assert_eq!(
        (spilt.status.code(), spilt.stdout.len()),
        (Some(0), 1_000_000),
        "{}",
        stderr(&spilt)
    );
}

#[test]
fn a_batch_whose_reader_has_gone_starts_no_more_jobs() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    for flags in ["", "--tag", "--results r", "--retries 3"] {
        let job = "'echo {} | tee -a ran; until [ -e gone ]; do sleep 0.02; done'";
        let run = format!("$C run -j1 {flags} {job} ::: $(seq 50); echo $? >code");
        shell(
            &sandbox,
            &format!("rm -f ran gone; {{ {run}; }} | {{ read _; exec <&-; touch gone; }}"),
        );
        assert_eq!([sandbox.read("ran"), sandbox.read("code")], ["1\n", "141\n"], "{flags}");
    }
}

#[test]
fn a_signal_ends_a_run_whose_reader_has_stalled_and_the_output_still_arrives() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    sandbox.start("mkfifo pipe go; { read _ <go; wc -l; } <pipe");
    until("the pipe", || sandbox.path("go").exists());
    let run = sandbox.start("exec $C run 'seq 20000; touch written' >pipe");
    until("the job to end", || sandbox.path("written").exists());
    kill(run, Signal::SIGTERM);
    sandbox.wait(run);
    sandbox.write("go", "\n");
    until("the rest", || sandbox.read("out") == "20000\n");
}

#[test]
fn a_job_goes_on_writing_and_gets_its_result_when_its_keeper_is_killed() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let run = "run --results r --resume --retries 1 'echo $PPID >keeper; echo one; until [ -e go ]; do sleep 0.02; done; echo two'";
    let launcher = sandbox.start(&format!("exec $C {run}"));
    until("the first line", || sandbox.read("out") == "one\n");
    sandbox.status_when("the job", |status| !pids(status, "job1").is_empty());
    kill(sandbox.pid_in("keeper"), Signal::SIGKILL);
    until("the remark", || sandbox.read("err").contains("lost its keeper"));
    sandbox.write("go", "");
    assert!(sandbox.wait(launcher).success(), "{}", sandbox.read("err"));
    assert_eq!([sandbox.read("out"), shell(&sandbox, "cat r/*/stdout")], ["one\ntwo\n"; 2]);
    assert_eq!(stdout(&sandbox.ok(run)), "");
}

#[test]
fn a_killed_relay_fails_the_batch() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let run = sandbox.start(
        "exec $C run -j1 'touch began; until [ -e go ]; do sleep 0.02; done' 'touch second'",
    );
    until("the job", || sandbox.path("began").exists());
    let relay = named(&sandbox, "cons-relay")[0];
    kill(relay, Signal::SIGKILL);
    until("it to end", || !is_alive(relay));
    sandbox.write("go", "");
    assert_eq!(sandbox.wait(run).code(), Some(1));
    assert!(sandbox.read("err").contains("cons-relay") && !sandbox.path("second").exists());
}
