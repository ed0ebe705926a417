//! Other projects' test suites give the same outcomes under `fit`. tests/suites has the program.

use std::path::Path;

use super::support::*;
use crate::sandbox::*;

const COMPARE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/suites/compare.py");

/// `last` is the environment of this form that is installed last.
fn compare(form: &str, last: &str) {
    let _machine = own_machine();
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    if !target.join(last).join("ready").exists() {
        return skip(format!("{} is not installed", target.join(last).display()));
    }
    if several_cpus().is_none() {
        return;
    }
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("/usr/bin/python3");
    // The runs' runtime directories are then in the sandbox, by which it knows their processes.
    command.env("TMPDIR", sandbox.path(""));
    let output = command.args([COMPARE, BINARY, form, "--target"]).arg(target).output().unwrap();
    note(&stdout(&output));
    assert!(output.status.success(), "{}", stderr(&output));
    assert_eq!(sandbox.processes(), [0; 0], "processes were left behind");
}

#[test]
#[ignore = "it needs large downloads; `tests/run --all` runs it"]
fn the_short_suites_give_the_same_outcomes_under_changing_load() {
    compare("short", "numpy-2.4.6");
}

#[test]
#[ignore = "it is long, and needs large downloads; `tests/run --long` runs it"]
fn the_long_suites_give_the_same_outcomes_under_changing_load() {
    compare("long", "torch");
}
