//! A job is its whole process tree, and its line means what it does in the user's shell.

use serde_json::Value;

use super::support::*;
use crate::sandbox::*;

/// On SIGTERM it takes a while to save.
const SAVER: &str = "#!/bin/sh
trap 'sleep 0.7; echo saved >checkpoint; exit 0' TERM
echo $$ >ready; while :; do sleep 0.05; done 2>/dev/null";

#[test]
fn a_program_under_any_wrapper_is_given_time_to_save() {
    let _machine = share_machine();
    let mut launches = [
        "run './saver; true'",
        "run 'setsid -w ./saver; true'",
        "run '(./saver &)'",
        "exec b -- sh -c './saver; true'",
    ]
    .map(|launch| format!("$C {launch}"))
    .to_vec();
    match Sandbox::new().shell("unshare -pf --mount-proc true").output().unwrap().status.success() {
        true => {
            launches.extend([0, 3].map(|at| format!("unshare -pf --mount-proc {}", launches[at])))
        }
        false => skip("a PID namespace cannot be made"),
    }
    std::thread::scope(|scope| {
        for launch in &launches {
            scope.spawn(move || {
                let mut sandbox = Sandbox::new();
                write_program(&sandbox, "saver", SAVER);
                let started = sandbox.start(&format!("exec {launch}"));
                sandbox.pid_in("ready");
                // In a container of its own, it is the first process.
                let inside =
                    || named(&sandbox, BINARY).into_iter().find(|pid| parent(*pid) == started);
                kill(
                    if launch.starts_with("unshare") { inside().unwrap() } else { started },
                    Signal::SIGTERM,
                );
                sandbox.wait(started);
                assert_eq!(sandbox.read("checkpoint"), "saved\n", "{launch}");
            });
        }
    });
}

#[test]
fn an_interrupt_ends_jobs_in_other_groups_and_a_hang_up_spares_other_sessions() {
    let _machine = share_machine();
    for (line, signal, survives) in [
        ("timeout 600 ./job; true", Signal::SIGINT, false),
        ("./job & wait", Signal::SIGINT, false),
        ("setsid -w ./job; true", Signal::SIGINT, false),
        ("timeout 600 ./job; true", Signal::SIGHUP, false),
        ("setsid -w ./job; true", Signal::SIGHUP, true),
    ] {
        let mut sandbox = Sandbox::new();
        write_program(&sandbox, "job", "#!/bin/sh\necho $$ >pid; exec sleep 600");
        let run = sandbox.start(&format!("exec $C run --linger 200ms '{line}'"));
        let job = sandbox.pid_in("pid");
        kill(run, signal);
        assert!(!sandbox.wait(run).success());
        assert_eq!(is_alive(job), survives, "{line}, {signal}");
    }
}

#[test]
fn a_second_interrupt_ends_what_has_shrugged_off_the_first() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    write_program(
        &sandbox,
        "job",
        "#!/usr/bin/perl\n$SIG{INT} = sub {}; `echo $$ >pid`; sleep 1 while 1",
    );
    let run = sandbox.start("exec $C run './job & wait'");
    let job = sandbox.pid_in("pid");
    kill(run, Signal::SIGINT);
    until("the message", || sandbox.read("err").contains("was told to end, and is waiting"));
    kill(run, Signal::SIGINT);
    assert!(!sandbox.wait(run).success() && !is_alive(job));
}

#[test]
fn a_suspension_stops_the_whole_tree_and_status_says_so() {
    let _machine = share_machine();
    for launch in ["run", "exec job1 -- sh -c"] {
        let mut sandbox = Sandbox::new();
        write_program(&sandbox, "job", "#!/bin/sh\necho $$ >$1; exec sleep 600");
        let line = "setsid ./job one & timeout 600 ./job two; true";
        let (_, launcher) = start_controlled(&mut sandbox, &format!("$C {launch} '{line}'"));
        let all = [launcher, sandbox.pid_in("one"), sandbox.pid_in("two")];
        kill(launcher, Signal::SIGTSTP);
        until("all to stop", || all.map(state) == [Some('T'); 3]);
        let text = stdout(&sandbox.ok("status"));
        assert!(
            text.lines().any(|row| row.contains("setsid ./job one") && row.ends_with("stopped")),
            "{text}"
        );
        kill(launcher, Signal::SIGCONT);
        until("all to go on", || !all.into_iter().any(is_paused));
        assert_eq!(group(&sandbox.json("status"), "job1")["stopped"], false);
    }
}

#[test]
fn a_line_means_what_it_does_in_the_users_shell() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    sandbox.write("activate", "WHICH=right");
    write_program(&sandbox, "fish", "#!/bin/sh\necho fishy \"$@\"");
    let run = |shell: &str, arguments: &str| {
        sandbox.shell(&format!("{shell} $C run {arguments}")).output().unwrap()
    };
    for shell in ["bash", "zsh"].into_iter().filter(|shell| has(shell)) {
        let shell = format!("SHELL=/bin/{shell}");
        assert_eq!(run(&shell, "-j 1 'sh -c \"sleep 0.1; exit 4\" &> log'").status.code(), Some(4));
        assert_eq!(stdout(&run(&shell, "'source ./activate; echo $WHICH x[1]'")), "right x[1]\n");
    }
    // With no variable, it is the shell that starts us.
    let started =
        sandbox.shell("env -u SHELL bash -c '$C run \"echo {1..2}\"; true'").output().unwrap();
    assert_eq!(stdout(&started), "1 2\n");
    for shell in ["SHELL=./fish", "SHELL=/usr/sbin/nologin", "SHELL=/missing/bash"] {
        let output = run(shell, "'for x in a; do echo $x; done'");
        assert_eq!(
            (stdout(&output), stderr(&output).contains("--shell")),
            ("a\n".into(), shell.contains("fish"))
        );
    }
    assert_eq!(stdout(&run("SHELL=/bin/bash", "--shell ./fish line")), "fishy -c line\n");
    sandbox.refuses("run --shell missing true", "missing is not a program");
}

#[test]
fn background_work_is_waited_for_and_a_service_is_named_and_left_running() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    let output = sandbox.ok("run -j 1 '(sleep 0.3; echo first; exit 4) &' 'echo second'");
    assert_eq!(stdout(&output), "first\nsecond\n");
    assert!(stderr(&output).contains("exited with 4"));
    for flags in ["--linger 1500ms", "--linger 0s --tag"] {
        let service = "setsid sh -c \"echo \\$\\$ >service; until [ -e go ]; do sleep 0.5; done; echo late\" &";
        let mut sandbox = Sandbox::new();
        let run = sandbox.start(&format!("exec $C run {flags} '{service}'"));
        assert!(sandbox.wait(run).success());
        let (service, messages) = (sandbox.pid_in("service"), sandbox.read("err"));
        assert!(
            is_alive(service)
                && messages.contains("has left")
                && messages.contains(&format!("pid {service}"))
        );
        assert_eq!(messages.contains("is waiting for"), !flags.contains("0s"), "{messages}");
        sandbox.write("go", "");
        until("its output", || sandbox.read("out").ends_with("late\n"));
    }
}

#[test]
fn what_a_job_uses_counts_for_whoever_times_it() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    write_program(
        &sandbox,
        "work",
        "#!/usr/bin/perl\n$x = 'x' x $ARGV[0]; 1 while (times)[0] < 0.2",
    );
    for launch in [
        "exec a -- ./work 50000000",
        "exec a -- sh -c 'sleep 600 & ./work 50000000'",
        "run --results r './work 50000000 &'",
    ] {
        let pid = sandbox
            .shell(&format!("exec $C {launch} >/dev/null 2>&1"))
            .spawn()
            .map(|child| child.id())
            .unwrap();
        // SAFETY: zeros make a valid rusage, and wait4 writes only to that.
        let used = unsafe {
            let mut used: libc::rusage = std::mem::zeroed();
            libc::wait4(pid as i32, std::ptr::null_mut(), 0, &mut used);
            used
        };
        let user = used.ru_utime.tv_sec as f64 + used.ru_utime.tv_usec as f64 / 1e6;
        assert!(
            user >= 0.19 && used.ru_maxrss > 48_000,
            "{launch}: {user} s, {} KiB",
            used.ru_maxrss
        );
    }
    let record: Value =
        serde_json::from_slice(&sandbox.shell("cat r/*/result.json").output().unwrap().stdout)
            .unwrap();
    assert!(
        record["user_s"].as_f64().unwrap() >= 0.19
            && record["peak_bytes"].as_u64().unwrap() > 50_000_000
    );
}
