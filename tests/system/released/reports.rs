//! JSON that only users' scripts read.

use super::support::*;
use crate::sandbox::*;
use crate::scheduling::{barrier, can_run};

#[test]
fn reports_keep_their_fields() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    sandbox.ok("run --summary summary.json 'sleep 1' 'sleep 1'");
    let job = sandbox.start(BUSY);
    sandbox.write(
        "writes.json",
        sandbox.ok(&format!("writes --pid {job} --duration 200ms --json")).stdout,
    );
    let mut files = vec!["summary.json", "writes.json"];
    if sandbox.cli("stat --json --output stat.json -- true").status.success() {
        files.push("stat.json");
    } else {
        skip("perf is denied");
    }
    for release in RELEASES {
        for file in &files {
            release.assert_fields_kept(file, &parse(&sandbox.read(file)));
        }
    }
}

#[test]
fn a_dry_run_of_auto_keeps_its_fields() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let mut sandbox = Sandbox::new();
    let parent = sandbox.start(&format!("{0} & {0} & wait", barrier()));
    let survey = find("a gang", || {
        Some(sandbox.json(&format!("auto --dry-run --duration 1s --below {parent}")))
            .filter(|survey| survey["gangs"][0].is_object())
    });
    DFDD0B5.assert_fields_kept("auto.json", &survey);
}

#[test]
fn a_bundle_is_read_whole() {
    for release in RELEASES {
        let bundle: pmu::Description = serde_json::from_str(&release.text("bundle.json")).unwrap();
        assert_eq!(serde_json::to_value(bundle).unwrap(), release.json("bundle.json"));
    }
}
