//! The ways in, and what the user is told.

use std::os::unix::process::ExitStatusExt;

use super::support::*;
use crate::sandbox::*;

#[test]
fn the_command_keeps_its_input_arguments_status_and_signals() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    for fit in ["fit", "fit --", "fit -v"] {
        let output = sandbox
            .shell(&format!("echo in | $C {fit} sh -c 'cat; echo \"$@\"; exit 7' sh -v --env"))
            .output()
            .unwrap();
        assert_eq!(
            (stdout(&output).as_str(), output.status.code()),
            ("in\n-v --env\n", Some(7)),
            "{fit}"
        );
        assert_eq!(
            sandbox.cli(&format!("{fit} sh -c 'kill -USR1 $$'")).status.signal(),
            Some(libc::SIGUSR1)
        );

        sandbox.write("ready", "");
        let job = sandbox.start(&format!("exec $C {fit} sh -c 'trap \"exit 9\" TERM; echo $$ >ready; while sleep 0.05; do :; done'"));
        assert_eq!(sandbox.pid_in("ready") == job, fit != "fit -v");
        kill(job, Signal::SIGTERM);
        assert_eq!(sandbox.wait(job).code(), Some(9));
    }
    // A closed descriptor and an ignored signal are passed on too.
    let seen = |prefix: &str| {
        said(
            &sandbox,
            &format!(
                "trap '' PIPE; {prefix} sh -c 'grep -E \"Sig(Ign|Blk)\" /proc/self/status; ls /proc/$$/fd' <&-"
            ),
        )
    };
    assert_eq!(seen("$C fit"), seen(""));
}

#[test]
fn a_bad_command_or_flag_is_refused_with_its_cause() {
    let sandbox = Sandbox::new();
    sandbox.write("text", "");
    for fit in ["fit", "fit -v"] {
        for (command, code, cause) in
            [("absent", 127, "No such file"), ("./text", 126, "Permission denied")]
        {
            let output = sandbox.cli(&format!("{fit} {command}"));
            assert_eq!(output.status.code(), Some(code));
            assert!(
                stderr(&output).contains(&format!("cannot run {command}: {cause}")),
                "{output:?}"
            );
        }
    }
    sandbox.refuses("fit", "<CMD>");
    sandbox.refuses("fit --threads 0 true", "1..=1024");
    sandbox.refuses("fit --threads 2 --steady true", "cannot be used with");
    sandbox.refuses("fit --env true", "cannot be used with");
}

#[test]
fn a_shell_takes_the_settings_any_number_of_times_and_keeps_the_users_own() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    if !builds(&sandbox, GOMP) {
        return;
    }
    let own = "export XDG_CACHE_HOME=\"$HOME/it's\\`x\\`\" LD_PRELOAD=libm.so.6 OPENBLAS_THREAD_TIMEOUT=9";
    let twice = "eval \"$($C fit --threads 3 --env)\"; ".repeat(2);
    let seen = said(
        &sandbox,
        &format!("{own}; {twice} ./team; echo $OPENBLAS_THREAD_TIMEOUT $LD_PRELOAD"),
    );
    assert!(
        seen.starts_with("3 ") && seen.contains("\n9 libm.so.6:/") && seen.contains("/it's`x`/"),
        "{seen}"
    );
    assert_eq!(seen.matches("libconsolidator-fit.so").count(), 1);

    let mut kernel = sandbox.command("./team");
    let settings = sandbox.json("fit --threads 5 --env");
    kernel.envs(
        settings.as_object().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap())),
    );
    assert!(stdout(&kernel.output().unwrap()).starts_with("5 "));
    assert!(settings.as_object().unwrap().keys().all(|name| !name.starts_with("OMP_")));
}

#[test]
fn run_and_exec_fit_by_flag_or_by_the_users_config() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let fits = |flags: &str| {
        let job = "printenv CONSOLIDATOR_FIT";
        let seen = [format!("run {flags} '{job}'"), format!("exec job {flags} -- {job}")];
        seen.map(|arguments| stdout(&sandbox.ok(&arguments)) == "follow\n")
    };
    assert_eq!([fits(""), fits("--fit")], [[false; 2], [true; 2]]);
    std::fs::create_dir_all(sandbox.path(".config/consolidator")).unwrap();
    sandbox.write(".config/consolidator/user.toml", "\u{feff}version = 1\r\n\r\nfit = true\r\n");
    assert_eq!([fits(""), fits("--no-fit")], [[true; 2], [false; 2]]);
    for (text, cause) in
        [("fitt = true", "unknown field `fitt`"), ("version = 2", "this release reads 1")]
    {
        sandbox.write(".config/consolidator/user.toml", text);
        sandbox.refuses("run true", cause);
    }
}

#[test]
fn verbose_and_status_list_each_process_with_names_kept_as_text() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    if !builds(&sandbox, GOMP) {
        return;
    }
    sandbox.copy(sandbox.path("team").to_str().unwrap(), "a\x1b[2Jb");
    let report = stderr(&sandbox.ok("fit -v --threads 3 sh -c './a*b; OMP_NUM_THREADS=1 ./team'"));
    for part in
        ["a\\u{1b}[2Jb", "GNU OpenMP", "3 (--threads)", "1 (the user or the program chose it)"]
    {
        assert!(report.contains(part), "{part}: {report}");
    }
    assert!(stderr(&sandbox.ok("fit -v true")).contains("no process loaded a runtime"));
    assert_eq!(said(&sandbox, "ls runtime"), "fit-1.ledger");

    let job = sandbox.start("exec $C fit --threads 1 ./team 1");
    reported(&sandbox, job, "a width", |now| now["openmp"]["reason"] == "fixed");
    sandbox.daemon("signal", "");
    let status = stdout(&sandbox.ok("status"));
    assert!(status.contains("1 (--threads)") && !status.contains("no daemon"), "{status}");
    kill(job, Signal::SIGKILL);
    until("the process to go", || fitted(&sandbox).is_empty());
}

#[test]
fn run_advises_fitting_only_where_pools_crowd_each_other() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    if several_cpus().is_none() || !builds(&sandbox, BLAS) {
        return;
    }
    let advises = |flags: &str, work: &str| {
        let job = format!(
            "rm -f end; for _ in 1 2 3 $(seq $(nproc)); do {work} & done; sleep 2; touch end; wait"
        );
        stderr(&sandbox.ok(&format!("run {flags} '{job}'"))).contains("`run --fit` would")
    };
    assert!(advises("", "./blas until end"));
    assert!(!advises("--fit", "./blas until end") && !advises("", "until [ -e end ]; do :; done"));
}
