//! Recorded traces.

use std::collections::BTreeSet;
use std::fs;

use super::support::*;
use crate::sandbox::*;

/// A later scheduler may decide otherwise, but it must read every event of an earlier trace. `replay`
/// allows it to differ only once the trace version has risen.
#[test]
fn traces_of_every_release_open_whole() {
    let sandbox = Sandbox::new();
    for trace in [
        "version-1",
        "version-2",
        "cf30238/batch",
        "cf30238/policies",
        "dfdd0b5/batch",
        "dfdd0b5/service",
    ] {
        let trace = data(&format!("{trace}.trace"));
        let replay = sandbox.json(&format!("replay {}", trace.display()));
        for release in RELEASES {
            release.assert_fields_kept("batch.replay.json", &replay);
        }
        assert_eq!(replay["events"], fs::read_to_string(trace).unwrap().lines().count() - 1);
    }
}

/// Counting the events would not show a field that is passed over.
#[test]
fn no_value_in_an_event_of_version_5_is_lost() {
    let mut kinds = BTreeSet::new();
    for trace in ["batch.trace", "service.trace"] {
        for (number, line) in (1..).zip(DFDD0B5.text(trace).lines()).skip(1) {
            let old = parse(line)["event"].take();
            let event: scheduler::Event = serde_json::from_value(old.clone()).unwrap();
            let new = parse(&serde_json::to_string(&event).unwrap());
            assert_values_kept(&old, &new, &format!("{trace}:{number}"));
            let tag = old.as_object().and_then(|event| event.keys().next()).map(String::as_str);
            kinds.insert(tag.or(old.as_str()).unwrap().to_owned());
        }
    }
    let recorded = "arrive clock discover enable hold identify latency leave protection recall \
                    sample settings survey suspect topology turns unapplied";
    assert_eq!(Vec::from_iter(kinds).join(" "), recorded);
}
