//! Files that users write, and that a release accepted.

use std::fs;

use super::support::*;
use crate::sandbox::*;

#[test]
fn a_config_has_the_same_meaning() {
    for release in RELEASES {
        let sandbox = Sandbox::new();
        release.copy("config.toml", &sandbox);
        let config = sandbox.json("check-config config.toml");
        // The files leave this out, and the changelog gives its new default.
        let mut then = release.json("config.json");
        then["scheduler"]["grace"] = "100ms".into();
        assert_values_kept(&then, &config, release.0);
    }
}

#[test]
fn a_users_config_still_has_jobs_fitted() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    fs::create_dir_all(sandbox.path(".config/consolidator")).unwrap();
    sandbox.write(".config/consolidator/user.toml", DFDD0B5.text("user.toml"));
    sandbox.ok("run 'grep -q consolidator-fit /proc/self/maps'");
}

#[test]
fn recorded_counts_give_the_same_thresholds() {
    let sandbox = Sandbox::new();
    DFDD0B5.copy("counts.jsonl", &sandbox);
    let thresholds = stdout(&sandbox.ok("calibrate --from counts.jsonl"));
    for line in DFDD0B5.text("thresholds.toml").lines() {
        assert!(thresholds.lines().any(|new| new == line), "{line}: {thresholds}");
    }
    sandbox.write("config.toml", DFDD0B5.text("thresholds.toml"));
    assert_eq!(sandbox.json("check-config config.toml")["detector"]["thresholds"]["tlb_low"], 0.33);
}

#[test]
fn an_experiment_file_has_the_same_trials() {
    let sandbox = Sandbox::new();
    DFDD0B5.copy("experiment.toml", &sandbox);
    let mut old = DFDD0B5.json("experiment.check.json");
    old.as_object_mut().unwrap().remove("machine");
    assert_values_kept(&old, &sandbox.json("experiment check experiment.toml"), "check");
}
