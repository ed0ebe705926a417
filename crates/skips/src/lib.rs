//! How a test says that it, or a part of it, did not run. Only tests use this crate.
//!
//! The test harness hides what a passing test prints, so these go straight to standard error. They
//! are also appended to the file that `CONSOLIDATOR_SKIPS` names, which `tests/run` lists at its end.

use std::env::var_os;
use std::fmt::Display;
use std::io::Write;

/// For want of something that can be installed or granted. Under `tests/run --all`, which sets
/// `CONSOLIDATOR_TESTS_ALL`, the test fails instead.
#[track_caller]
pub fn skip(reason: impl Display) {
    assert!(var_os("CONSOLIDATOR_TESTS_ALL").is_none(), "a full run may not skip this: {reason}");
    note(reason);
}

/// For want of hardware, or of a feature that the kernel offers only on some hardware.
#[track_caller]
pub fn skip_for_hardware(reason: impl Display) {
    note(format!("{reason} (hardware)"));
}

#[track_caller]
fn note(reason: impl Display) {
    // A guest is built to have all that its tests need.
    assert!(var_os("CONSOLIDATOR_TESTS_IN_GUEST").is_none(), "skipped in the guest: {reason}");
    let thread = std::thread::current();
    let line = format!("skipped in {}: {reason}\n", thread.name().unwrap_or("a test"));
    let mut written = std::io::stderr().write_all(line.as_bytes());
    if let Some(path) = var_os("CONSOLIDATOR_SKIPS") {
        let list = std::fs::File::options().append(true).create(true).open(path);
        written = list.and_then(|mut list| list.write_all(line.as_bytes()));
    }
    assert!(written.is_ok(), "cannot record a skip: {written:?}");
}
