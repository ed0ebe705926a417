//! Standard streams, pipes and odd names work wherever a file is asked for.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::Value;

use super::support::*;
use crate::sandbox::*;

#[test]
fn output_that_goes_to_one_of_our_own_streams_is_appended() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    for (flags, mark) in [
        ("--summary /dev/stdout", "\"wall_s\""),
        ("--summary -", "\"wall_s\""),
        ("--summary log", "\"wall_s\""),
        ("--summary /dev/fd/7 7>&1", "\"wall_s\""),
        ("--report /dev/stdout", "</html>"),
        ("--record -", "trace_version"),
    ] {
        sandbox.write("log", "earlier\n");
        sandbox.ok(&format!("run 'echo RESULT' >>log {flags}"));
        let log = sandbox.read("log");
        assert!(
            log.starts_with("earlier\n") && log.contains("RESULT\n") && log.contains(mark),
            "{flags}: {log}"
        );
    }
    assert!(!sandbox.path("-").exists());
    sandbox.write("summary", "x".repeat(100_000));
    sandbox.ok("run --summary summary true");
    assert!(serde_json::from_str::<Value>(&sandbox.read("summary")).is_ok());
}

#[test]
fn jobs_come_from_a_pipe_and_a_trace_goes_through_one() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    sandbox.write("one", "\u{feff}echo a\r\n");
    sandbox.write("two", "\u{feff}echo b; cat");
    let script = "cat one two | $C run -j 1 --file - --record >(gzip >t.gz; touch done)";
    let output = sandbox.command("bash").args(["-c", script]).output().unwrap();
    assert_eq!(
        (output.status.code(), stdout(&output)),
        (Some(0), "a\nb\n".into()),
        "{}",
        stderr(&output)
    );
    until("the trace", || sandbox.path("done").exists());
    assert!(
        stdout(&sandbox.shell("zcat t.gz | $C replay -").output().unwrap())
            .contains("every plan equals")
    );
    sandbox.shell("cat two one >joined").status().unwrap();
    sandbox.refuses("run --file joined", "line 1 of joined has a byte order mark");
}

#[test]
fn a_full_disk_is_reported_with_the_file_and_harms_no_job() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    let output = sandbox.ok("run --record /dev/full 'echo ran'");
    assert!(
        stdout(&output) == "ran\n"
            && stderr(&output).contains("the trace /dev/full is cut short: No space"),
        "{output:?}"
    );
    sandbox.ok("run --results r 'seq 100000'");
    sandbox.shell("cd r/*/ && ln -sf /dev/full stdout").status().unwrap();
    let output = sandbox.cli("run --results r 'seq 100000'");
    assert_eq!((output.status.code(), stdout(&output).lines().count()), (Some(1), 100_000));
    assert!(stderr(&output).contains("could not be saved in r/seq_100000"), "{}", stderr(&output));
    assert!(!sandbox.shell("ls r/*/result.json").output().unwrap().status.success());
}

#[test]
fn a_directory_whose_name_is_not_utf_8_works() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let dir = sandbox.path("").join(OsStr::from_bytes(b"caf\xe9"));
    std::fs::create_dir(&dir).unwrap();
    let experiment =
        "repeats = 1\ncool_down = '0s'\n[[workload]]\nname = 'w'\ncommand = 'touch \"$HERE/seen\"'";
    std::fs::write(dir.join("e.toml"), experiment).unwrap();
    let script = "cd caf*/ && $C run --record trace --results r --progress-file count 'cat {}' ::: ../caf*/e.toml \
        && $C replay trace && $C experiment run e.toml";
    let output = sandbox.shell(script).output().unwrap();
    assert!(
        output.status.success()
            && !stderr(&output).contains("unscheduled")
            && dir.join("seen").exists(),
        "{output:?}"
    );

    std::fs::write(dir.join("count"), "7").unwrap();
    let daemon = sandbox.daemon("signal", "");
    let job = sandbox.start(IDLE);
    sandbox.ok(&format!("register a --pid {job} --progress-file caf*/count"));
    kill(daemon, Signal::SIGTERM);
    sandbox.wait(daemon);
    sandbox.daemon_again();
    sandbox.status_when("it to be read", |s| {
        pids(s, "a") == [job] && !s["notes"].to_string().contains("written no")
    });
}

#[test]
fn a_trace_with_a_huge_time_anywhere_is_refused_with_its_line() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    sandbox.ok("run --record trace 'sleep 0.3' 'sleep 0.3'");
    let trace = sandbox.read("trace");
    let (number, line) =
        (1..).zip(trace.lines()).find(|(_, line)| line.contains("\"cpu\"")).unwrap();
    assert!(line.matches("\"secs\":0").count() > 3);
    for (at, old) in line.match_indices("\"secs\":0") {
        let edited = format!("{}\"secs\":{}{}", &line[..at], u64::MAX, &line[at + old.len()..]);
        sandbox.write("edited", trace.replace(line, &edited));
        sandbox.refuses("replay edited", &format!("line {number}: a time of more than"));
    }
}

#[test]
fn a_script_is_matched_by_its_name_or_path_and_a_program_that_only_reads_it_is_not() {
    let _machine = share_machine();
    for by_path in [false, true] {
        let mut sandbox = Sandbox::new();
        let name = format!("solve-{}-{by_path}.pl", std::process::id());
        write_program(
            &sandbox,
            &name,
            "#!/usr/bin/env -S perl -w\nopen F, '>ready'; chdir '/'; print F $$; close F; sleep 600",
        );
        sandbox.start(&format!("exec tail -f {name}"));
        sandbox.start(&format!("exec ./{name}"));
        let script = sandbox.pid_in("ready");
        sandbox.ok(&format!("register a --exe {}{name}", if by_path { "./" } else { "" }));
        assert_eq!(pids(&sandbox.status(), "a"), [script]);
    }
}
