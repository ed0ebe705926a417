//! A count that a program sets while its BLAS is narrow stands when the load has gone.

use super::support::*;
use crate::sandbox::*;

/// Runs a script that waits for the file `set` while it is narrow, and then makes `was-set`. The load then
/// goes. Returns what the script printed, and what `status` said.
fn after_the_load(script: &str) -> Option<(String, serde_json::Value)> {
    let mut sandbox = Sandbox::new();
    several_cpus().filter(|_| builds(&sandbox, BLAS))?;
    let hogs = hogs(&mut sandbox);
    let job = sandbox.start(&format!("exec $C fit {script}"));
    reported(&sandbox, job, "narrowing", |now| now["blas"]["threads"] == 1);
    sandbox.write("set", "");
    until("the count to be set", || sandbox.path("was-set").exists());
    end(hogs);
    let before = cpu_seconds(job);
    until("a second of work alone", || cpu_seconds(job) > before + 1.5);
    let story =
        find("its report", || fitted(&sandbox).into_iter().find(|story| story["pid"] == job));
    sandbox.write("end", "");
    assert!(sandbox.wait(job).success(), "{}", sandbox.read("err"));
    Some((sandbox.read("out").trim().into(), latest(&story)["blas"].clone()))
}

#[test]
fn a_count_that_equals_the_one_that_was_read_stands() {
    let _machine = own_machine();
    let script = "./blas until set save set 2 set 1 touch was-set until end width";
    if let Some((printed, report)) = after_the_load(script) {
        assert_eq!((&*printed, &report["reason"]), ("width 1", &"asked".into()));
    }
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn nested_and_local_limits_stand_and_one_that_is_lifted_does_not() {
    let _machine = own_machine();
    let (Some(wheels), Some(mkl), Some(cpus)) = (python("wheels"), python("mkl"), several_cpus())
    else {
        return;
    };
    for (python, way, count) in [
        (&wheels, "nested", Some(1)),
        (&wheels, "local", Some(1)),
        (&wheels, "lifted", Some(cpus)),
        (&mkl, "nested", Some(1)),
        // MKL's own width is that with which it started, and what we report must agree.
        (&mkl, "lifted", None),
    ] {
        let Some((printed, report)) =
            after_the_load(&format!("{python} {PROGRAMS}/limits.py {way}"))
        else {
            return;
        };
        assert_eq!(printed, report["threads"].to_string(), "{python} {way}");
        assert!(count.is_none_or(|count| report["threads"] == count), "{python} {way}: {report}");
    }
}
