//! `run` runs what the user wrote, or nothing.

use super::support::*;
use crate::sandbox::*;

#[test]
fn the_words_after_a_program_are_its_own() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    write_program(&sandbox, "tool", "#!/bin/sh\necho \"$@\"");
    sandbox.write("notes", "mine");
    for flags in [
        "build --tag",
        "-j 4",
        "--summary notes",
        "--help",
        "-- -x",
        "--dry-run",
        "--results notes",
    ] {
        assert_eq!(
            stdout(&sandbox.ok(&format!("run -j1 ./tool {flags} {{}} ::: a"))),
            format!("{flags} a\n")
        );
    }
    for unclear in
        ["./tool --summary notes", "./tool a --report notes", "'./tool {}' --summary notes ::: a"]
    {
        sandbox.refuses(&format!("run {unclear}"), "put ours before");
    }
    assert_eq!(sandbox.read("notes"), "mine");
    assert_eq!(stdout(&sandbox.ok("run './tool a' --tag")), "job1\ta\n");
}

#[test]
fn gnu_parallels_syntax_that_we_lack_is_refused_with_what_to_write() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    sandbox.write("list", "touch ran\n");
    sandbox.write("params.csv", "touch ran\n");
    for (arguments, instead) in [
        ("touch ran {/.}", "through a pipe"),
        ("'touch ran {}' --file list", "not read from --file"),
        ("--file list 'touch ran \"{rate}\"'", "not read from --file"),
        ("--file params.csv", "is a table"),
        ("'touch ran {1} {2}' ::: a", "from 1 to 1"),
        ("'touch ran \"{1} {2/}\"' ::: a", "from 1 to 1"),
        ("'touch ran {lr}' ::: a", "the placeholders are"),
        ("'touch ran; python3 train.py --out \"run_{lr}\" {}' ::: a", "the placeholders are"),
        ("'touch ran {..} {}' ::: a", "the placeholders are"),
        ("'touch ran {+/}' ::: a", "the placeholders are"),
        ("'touch ran {%.gz}' ::: a", "the placeholders are"),
        ("'touch ran {= s/a/b/ =}' ::: a", "let the shell"),
        ("'touch ran; A=1 python -u train.py \"{lr}\"' ::: a", "the placeholders are"),
        ("'touch ran; grep x {} > \"{2}.out\"' ::: a", "from 1 to 1"),
        ("'touch ran; grep x {} | ./tool \"{2}\"' ::: a", "from 1 to 1"),
        ("'touch ran; find {1} -name {2}' ::: a", "from 1 to 1"),
        ("'touch ran; /data/parallel/train me@{2}' ::: a", "from 1 to 1"),
        ("'touch ran; awk \"{= s/a/b/ =}\"' ::: a", "let the shell"),
        ("--joblog log touch ::: ran", "--resume"),
        ("--timeout 10 touch ::: ran", "10s"),
        ("--halt 2 touch ::: ran", "--halt=now"),
        ("--halt=now,fail=1 touch ::: ran", "--halt=now"),
    ] {
        sandbox.refuses(&format!("run {arguments}"), instead);
    }
    assert!(!sandbox.path("ran").exists());
    let shared = sandbox.shell("exec <list; $C run 'true a'; :").output().unwrap();
    assert!(stderr(&shared).contains("standard input is not read"));
}

#[test]
fn braces_that_are_not_ours_pass() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    sandbox.write("f", "aa 1\n");
    for (command, printed) in [
        ("awk '{print}' f", "aa 1"),
        ("awk \"{print \\$2}\" f", "1"),
        ("find f -exec echo {} \\;", "f"),
        ("echo x | xargs -I{} echo {}{}", "xx"),
        ("echo {a,b} {1..3} {a..c} ${x:-y} ${#}; { echo z; }", "a b 1 2 3 a b c y 0\nz"),
        ("grep -Ec 'a{2}' f; echo '[0-9]{3}' git HEAD^{} @{u}", "1\n[0-9]{3} git HEAD^{} @{u}"),
        ("echo '{}' '{\"a\": 1}' \\{} {{x}}", "{} {\"a\": 1} {} {{x}}"),
        ("exec {fd}>&1; perl -e 'print $ENV{NONE}, 7'", "7"),
    ] {
        let run = |template: &str, values: &[&str]| {
            let output = sandbox
                .command(&sandbox.binary)
                .args(["run", "--shell", "bash", template])
                .args(values)
                .output()
                .unwrap();
            assert_eq!(stdout(&output).trim_end(), printed, "{template}: {}", stderr(&output));
        };
        run(command, &[]);
        if !command.contains("{}") {
            run(&format!(": {{}}; {command}"), &[":::", "a"]);
        }
    }
}

#[test]
fn a_dry_run_prints_what_would_run_and_touches_nothing() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let sweep = "--results r --resume --summary s 'touch {}' ::: a";
    assert_eq!(
        stdout(&sandbox.ok(&format!("run --dry-run {sweep} 'b c'"))),
        "touch a\ntouch 'b c'\n"
    );
    assert_eq!(std::fs::read_dir(sandbox.path("")).unwrap().count(), 0);
    sandbox.ok(&format!("run {sweep}"));
    assert_eq!(stdout(&sandbox.ok(&format!("run --dry-run {sweep} b"))), "touch b\n");
    assert!(
        stderr(&sandbox.ok("run --observe 'sleep 0.3; touch seen'")).contains("a dry run")
            && sandbox.path("seen").exists()
    );
    assert!(stdout(&sandbox.ok("daemon --help")).contains("--dry-run"));
}

#[test]
fn a_template_past_a_limit_is_refused_before_it_is_filled_in() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let (many, long) = ("$(printf '{}%.0s' $(seq 30000))", "$(printf %0120000d 0)");
    for (arguments, limit) in [
        (format!("{many} ::: {long}"), "128 KiB"),
        (format!("true ::: {long} ::: $(seq 9000)"), "64 MiB"),
    ] {
        let output =
            sandbox.shell(&format!("ulimit -v 1000000; exec $C run {arguments}")).output().unwrap();
        assert!(
            output.status.code() == Some(2) && stderr(&output).contains(limit),
            "{}",
            stderr(&output)
        );
    }
}
