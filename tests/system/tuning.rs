//! The manual's table of the constants that steer decisions is the code's.

use std::collections::BTreeSet;

fn names(file: &str, pattern: &str) -> BTreeSet<String> {
    let text =
        std::fs::read_to_string(format!("{}/../../{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let pattern = regex_lite::Regex::new(pattern).unwrap();
    pattern.captures_iter(&text).map(|found| found[1].to_owned()).collect()
}

#[test]
fn every_constant_has_its_row_and_they_are_under_30() {
    let code = names("crates/engine/src/input/tuning.rs", r"const ([A-Z_]+):");
    assert_eq!(code, names("docs/architecture.md", r"\n\| `([A-Z_]+)` \|"));
    assert!((1..30).contains(&code.len()));
}
