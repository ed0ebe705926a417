//! What a release leaves in the runtime directory and the cache, for the next one to take up.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use fit::ledger::{ARRIVALS, FILE, LOADS, LoadEntry, WIDTH_LOGS};
use fit::width_log::{Change, Reason, Runtime, Width};
use regex_lite::{Captures, Regex};
use serde_json::{Value, json};

use super::support::*;
use crate::sandbox::*;

/// Stands in for a keeper, whose group is only its descendants.
fn keeper(sandbox: &mut Sandbox) -> u32 {
    let pid = sandbox.start("sleep 600 & echo $! >kept$$; wait");
    sandbox.pid_in(&format!("kept{pid}"));
    pid
}

/// Starts a process for each one in a record. Returns the record as it would be for those, and
/// their PIDs by the recorded ones.
fn with_live_processes(record: &str, sandbox: &mut Sandbox) -> (String, BTreeMap<u32, u32>) {
    let process = Regex::new(r#""pid": ?(\d+)([^}]*)"start": ?\d+"#).unwrap();
    let mut live = BTreeMap::new();
    let record = process.replace_all(record, |found: &Captures| {
        let between = &found[2];
        let start = || {
            if between.contains(r#""keeper": true"#) {
                keeper(sandbox)
            } else {
                sandbox.start(IDLE)
            }
        };
        let pid = *live.entry(found[1].parse().unwrap()).or_insert_with(start);
        let start = procfs::process::Process::new(pid as i32).unwrap().stat().unwrap().starttime;
        format!(r#""pid":{pid}{between}"start":{start}"#)
    });
    (record.into(), live)
}

/// Leaves an undo log as a crash would, with its `length` made true again.
fn leave_undo_log(sandbox: &Sandbox, log: &str) {
    let with_length = |length: usize| with_field(log, "length", &format!("{length:12}"));
    fs::create_dir(sandbox.path("runtime")).unwrap();
    sandbox.write("runtime/undo.jsonl", with_length(with_length(0).len()));
}

/// Its undo log, with the cgroups that it names in the sandbox, where there are none.
fn undo_log(release: Release, sandbox: &Sandbox) -> String {
    let log = release.as_of_now("undo.jsonl", sandbox);
    log.replace("/sys/fs/cgroup/cpuset/", sandbox.path("").to_str().unwrap())
}

#[test]
fn an_undo_log_resumes_the_jobs_left_paused_and_a_mark_reports_lost_isolation() {
    // The stop of 28005 is recorded as undone, so its present one is someone else's.
    for (release, stays_paused) in [(CF30238, None), (DFDD0B5, Some(28005))] {
        let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
        let (log, live) = with_live_processes(&undo_log(release, &sandbox), &mut sandbox);
        for &pid in live.values() {
            kill(pid, Signal::SIGSTOP);
            until("the stop", || is_paused(pid));
        }
        leave_undo_log(&sandbox, &log);
        sandbox.write("runtime/isolated", release.text("isolated"));
        assert!(stderr(&sandbox.ok("restore")).contains("isolation of secret was lost"));
        for (recorded, pid) in live {
            assert_eq!(is_paused(pid), Some(recorded) == stays_paused, "{recorded}");
        }
        assert!(!sandbox.path("runtime/undo.jsonl").exists());
    }
}

#[test]
fn an_undo_log_puts_a_value_back() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let (log, _) = with_live_processes(&undo_log(DFDD0B5, &sandbox), &mut sandbox);
    fs::create_dir(sandbox.path("limited")).unwrap();
    sandbox.write("limited/cpuset.cpus", "0");
    let inode = fs::metadata(sandbox.path("limited")).unwrap().ino();
    let recorded = r#"consolidator-28001-113124-group1/cpuset.cpus",148"#;
    leave_undo_log(&sandbox, &log.replace(recorded, &format!(r#"limited/cpuset.cpus",{inode}"#)));
    sandbox.ok("restore");
    assert_eq!(sandbox.read("limited/cpuset.cpus").trim(), "0-1");
}

#[test]
fn groups_and_rules_are_taken_up_and_saved_again_whole() {
    for release in RELEASES {
        let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
        let (groups, _) =
            with_live_processes(&release.as_of_now("groups.json", &sandbox), &mut sandbox);
        let rules = release.as_of_now("rules.json", &sandbox);
        fs::create_dir(sandbox.path("runtime")).unwrap();
        sandbox.write("runtime/groups.json", &groups);
        sandbox.write("runtime/rules.json", &rules);
        sandbox.write("progress", "1\n");
        sandbox.write("latency", "850us 12000\n");
        sandbox.daemon("signal", "");
        let (status, groups, rules) = (sandbox.status(), parse(&groups), parse(&rules));
        assert_eq!(json!(pids(&status, "solver")), json!([groups["groups"][0]["roots"][0]["pid"]]));
        assert_eq!(status["phase"], "off");
        release.assert_fields_kept("status.json", &sandbox.json("status"));

        // One more of each has both files written anew.
        sandbox.job("later", IDLE);
        sandbox.ok("register later-rule --exe example-later");
        for (list, part, old) in [("groups", "spec", groups), ("rules", "rule", rules)] {
            let saved = find(list, || {
                let text = sandbox.read(&format!("runtime/{list}.json"));
                text.contains("\"later").then(|| parse(&text)[list].take())
            });
            for old in old[list].as_array().unwrap() {
                let name = &old[part]["name"];
                let kept = saved.as_array().unwrap().iter().find(|new| new[part]["name"] == *name);
                assert_values_kept(old, kept.unwrap_or(&Value::Null), &name.to_string());
            }
        }
    }
}

/// Puts one of its files in the user's cache, and returns what that holds.
fn cache(release: Release, name: &str, sandbox: &Sandbox) -> Value {
    let text = release.as_of_now(name, sandbox);
    fs::create_dir_all(sandbox.path(".cache/consolidator")).unwrap();
    sandbox.write(&format!(".cache/consolidator/{name}"), &text);
    parse(&text)
}

#[test]
fn remembered_programs_are_recalled() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let old = cache(DFDD0B5, "programs.json", &sandbox);
    sandbox.ok("run --record trace true");
    let trace = sandbox.read("trace");
    let mut recalls = trace.lines().map(|line| parse(line)["event"]["recall"].clone());
    assert_values_kept(&old["programs"], &recalls.find(Value::is_array).unwrap(), "programs");
}

#[test]
fn the_last_explanation_is_given_whole() {
    let sandbox = Sandbox::new();
    let mut old = cache(DFDD0B5, "explanation.json", &sandbox);
    old.as_object_mut().unwrap().retain(|key, _| key != "runtime_dir" && key != "boot_id");
    let new = sandbox.json("explain");
    assert_values_kept(&old, &new, "explanation");
    DFDD0B5.assert_fields_kept("explain.json", &new);
}

/// A record's words. The ledger was written on a little-endian machine.
fn record<const WORDS: usize>(ledger: &[u8], offset: u64) -> [u64; WORDS] {
    let words = ledger[offset as usize..].as_chunks::<8>().0;
    std::array::from_fn(|at| u64::from_le_bytes(words[at]))
}

/// Processes of two releases share a ledger for as long as it has the same name.
#[test]
fn a_ledger_of_the_same_name_has_the_same_layout() {
    let mut gunzip = std::process::Command::new("gzip");
    let unpacked = gunzip.arg("-dc").arg(DFDD0B5.path(&format!("{FILE}.gz"))).output().unwrap();
    assert!(unpacked.status.success(), "{}", stderr(&unpacked));
    let ledger = unpacked.stdout;
    let (fixed, busy) = (27912, 27917);
    for (pid, threads, reason) in [(fixed, 3, Reason::Fixed), (busy, 2, Reason::Alone)] {
        assert_eq!(record::<2>(&ledger, ARRIVALS.offset(pid))[1], u64::from(pid));
        let change = Change::read(record(&ledger, WIDTH_LOGS.offset(pid))).unwrap();
        assert_eq!((change.pid, &change.name[..5]), (pid, &b"team\0"[..]));
        assert_eq!((change.blas, change.openmp), (None, Some(Width { threads, reason })));
        assert!(change.runtimes().eq([Runtime::Gomp]));
    }
    let then = 1_124_166_299;
    let loads =
        (0..LOADS.rows).filter_map(|row| LoadEntry::read(record(&ledger, LOADS.offset(row)), then));
    let loads: Vec<_> = loads.map(|entry| (entry.pid, entry.used, entry.wish)).collect();
    assert_eq!(loads, [(busy, 999, 1)]);
}
