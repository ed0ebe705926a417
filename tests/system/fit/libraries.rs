//! The libraries that people use, as PyPI, conda-forge and Debian ship them.

use serde_json::Value;

use super::support::*;
use crate::sandbox::*;

/// Waits for a process that has this runtime, and whose state passes a test.
#[track_caller]
fn see(sandbox: &Sandbox, what: &str, runtime: &str, test: impl Fn(&Value) -> bool) {
    let has = |story: &Value| story["runtimes"].as_array().unwrap().contains(&runtime.into());
    until(what, || {
        assert_eq!(sandbox.read("err"), "", "{what}");
        fitted(sandbox).iter().any(|story| has(story) && test(latest(story)))
    });
}

#[track_caller]
fn assert_ends_well(mut sandbox: Sandbox, job: u32) {
    sandbox.write("end", "");
    assert!(sandbox.wait(job).success(), "{}", sandbox.read("err"));
    assert_eq!((sandbox.read("out").as_str(), sandbox.read("err").as_str()), ("True\n", ""));
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn each_blas_follows_the_load_down_and_up() {
    let _machine = own_machine();
    let (Some(wheels), Some(conda), Some(cpus)) =
        (python("wheels"), python("conda"), several_cpus())
    else {
        return;
    };
    let r = "Rscript -e 'a <- matrix(1, 400, 400); while (!file.exists(\"end\")) stopifnot(a %*% a == 400); cat(\"True\\n\")'";
    let programs = [
        (format!("{wheels} {PROGRAMS}/models.py scipy end"), "OpenBLAS"),
        (format!("{conda} {PROGRAMS}/models.py numpy end"), "MKL"),
        (r.into(), "OpenBLAS"),
    ];
    for (program, runtime) in programs {
        let mut sandbox = Sandbox::new();
        let hogs = hogs(&mut sandbox);
        let job = sandbox.start(&format!("exec $C fit {program}"));
        see(&sandbox, &program, runtime, |now| now["blas"]["reason"] == "outside");
        end(hogs);
        see(&sandbox, &program, runtime, |now| now["blas"]["threads"] == cpus);
        assert_ends_well(sandbox, job);
    }
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn openmp_libraries_start_narrow_in_a_crowd() {
    let _machine = own_machine();
    let (Some(wheels), Some(conda), Some(_)) = (python("wheels"), python("conda"), several_cpus())
    else {
        return;
    };
    let mut crowd = Sandbox::new();
    hogs(&mut crowd);
    let libraries = [
        (&wheels, "sklearn", "GNU OpenMP"),
        (&wheels, "xgboost", "GNU OpenMP"),
        (&wheels, "lightgbm", "GNU OpenMP"),
        (&conda, "torch", "LLVM OpenMP"),
    ];
    let started = libraries.map(|(python, library, runtime)| {
        let mut sandbox = Sandbox::new();
        let job =
            sandbox.start(&format!("exec $C fit {python} {PROGRAMS}/models.py {library} end"));
        (sandbox, job, library, runtime)
    });
    for (sandbox, job, library, runtime) in started {
        see(&sandbox, library, runtime, |now| now["openmp"]["threads"] == 1);
        assert_ends_well(sandbox, job);
    }
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn workers_of_every_kind_share_the_cpus() {
    let _machine = own_machine();
    let (Some(wheels), Some(_)) = (python("wheels"), several_cpus()) else { return };
    // joblib chooses a count for its workers.
    for (way, reason) in [
        ("fork", "peers"),
        ("spawn", "peers"),
        ("forkserver", "peers"),
        ("threads", "callers"),
        ("joblib", "asked"),
    ] {
        let mut sandbox = Sandbox::new();
        let job =
            sandbox.start(&format!("exec $C fit {wheels} -W error {PROGRAMS}/models.py {way} end"));
        see(&sandbox, way, "OpenBLAS", |now| now["blas"]["reason"] == reason);
        assert_ends_well(sandbox, job);
    }
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn blis_is_left_with_its_one_thread() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    if builds(&sandbox, "gcc -fopenmp $P/team.c -Wl,--no-as-needed -l:libblis.so.4 -o team") {
        let report = stderr(&sandbox.ok("fit -v --threads 2 ./team"));
        assert!(report.contains("BLIS") && report.contains(" 1 (the CPUs are free)"), "{report}");
    }
}
