//! `--resume` skips only the same work, and never starts a second copy of a job.

use super::support::*;
use crate::sandbox::*;

#[test]
fn results_from_before_a_fresh_run_do_not_count() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let sweep = |flags: &str, values: &str| {
        stdout(&sandbox.cli(&format!(
            "run -j1 --results r {flags} 'echo {{}}; [ ! -e fail{{}} ]' ::: {values}"
        )))
    };
    assert_eq!(sweep("", "1 2 3 4 5"), "1\n2\n3\n4\n5\n");
    sandbox.write("fail2", "");
    assert_eq!(sweep("--halt", "1 2 3 4"), "1\n2\n");
    assert_eq!(sweep("--resume", "1 2 3 4 5"), "2\n3\n4\n");
}

#[test]
fn a_result_from_another_directory_does_not_count() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let run_in = |dir: &str| {
        let script = format!(
            "mkdir -p {dir}; cd {dir}; $C run --results ../r --resume 'basename $(pwd -P)'"
        );
        sandbox.shell(&script).output().unwrap()
    };
    assert_eq!(stdout(&run_in("a")), "a\n");
    let other = run_in("b");
    assert!(stdout(&other) == "b\n" && stderr(&other).contains("another directory"), "{other:?}");
    std::os::unix::fs::symlink("b", sandbox.path("link")).unwrap();
    assert_eq!(stdout(&run_in("link")), "");
}

#[test]
fn a_script_or_an_input_that_has_changed_is_named_and_an_output_is_not() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    write_program(&sandbox, "model", "#!/bin/sh\ntouch $1");
    sandbox.write("step.sh", ":");
    sandbox.write("my input", "");
    std::fs::create_dir(sandbox.path("sub")).unwrap();
    sandbox.write("sub/inner", "");
    let jobs = "'A=1 nice model made >>log' 'sh ~/step.sh 2>> log' 'cd sub && cat inner' 'cat \"my input\"' 'sleep 0.1; echo >>log'";
    let resume = || {
        stderr(
            &sandbox
                .shell(&format!("PATH=$PWD:$PATH $C run --results r --resume {jobs}"))
                .output()
                .unwrap(),
        )
    };
    assert!(!resume().contains("changed") && !resume().contains("changed"));
    for file in ["model", "step.sh", "my input", "sub/inner"] {
        sandbox.shell(&format!("sleep 0.05; echo >>'{file}'")).status().unwrap();
        let said = resume();
        assert!(said.lines().any(|line| line.contains(file) && line.contains("changed")), "{said}");
    }
}

#[test]
fn a_job_that_outlives_its_launcher_and_its_keeper_is_waited_for() {
    let _machine = share_machine();
    let work = "echo $$ >job; echo start >>trail; until [ -e go ]; do echo busy; sleep 0.02; done; echo end >>trail";
    // The second has closed its output, the third has left its process group, and the last has done both.
    for job in [
        "sh work",
        "exec sh work >/dev/null 2>&1",
        "setsid -f sh work; sleep 0.5",
        "timeout 600 sh work >/dev/null 2>&1 &",
    ] {
        let mut sandbox = Sandbox::new();
        sandbox.write("work", work);
        let run = format!("exec $C run --results r --resume '{job}'");
        let first = sandbox.start(&run);
        sandbox.pid_in("job");
        until("its record", || sandbox.shell("test -s r/*/running").status().unwrap().success());
        until("the shell to end", || {
            !job.ends_with('&') || sandbox.read("err").contains("outlived")
        });
        [first]
            .into_iter()
            .chain(named(&sandbox, "cons-keeper"))
            .for_each(|pid| kill(pid, Signal::SIGKILL));
        sandbox.wait(first);
        let second = sandbox.start(&run);
        until("the message", || {
            sandbox.read("err").contains("waiting for a job of an earlier run")
        });
        sandbox.write("go", "");
        assert!(sandbox.wait(second).success());
        assert_eq!(sandbox.read("trail"), "start\nend\nstart\nend\n", "{job}");
    }
}
