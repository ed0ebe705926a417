//! Files that the released build wrote still open whole, and its JSON keeps every field.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::sandbox::*;

fn data(name: &str) -> PathBuf {
    PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data")).join(name)
}

fn released(name: &str) -> String {
    fs::read_to_string(data("cf30238").join(name)).unwrap()
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Every field of `old` is in `new`, with the same type unless one of them is null.
#[track_caller]
fn assert_fields_kept(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, value) in old {
                assert!(new.contains_key(key), "{path}.{key} has gone");
                assert_fields_kept(value, &new[key], &format!("{path}.{key}"));
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            old.iter().zip(new).for_each(|(old, new)| assert_fields_kept(old, new, path));
        }
        (Value::Null, _) | (_, Value::Null) => {}
        _ => assert_eq!(std::mem::discriminant(old), std::mem::discriminant(new), "{path}"),
    }
}

/// Every value of `old` is in `new`, which may have more fields.
#[track_caller]
fn assert_values_kept(old: &Value, new: &Value) {
    match old {
        Value::Object(old) => old.iter().for_each(|(key, old)| assert_values_kept(old, &new[key])),
        Value::Array(old) => {
            assert_eq!(Some(old.len()), new.as_array().map(Vec::len), "{new}");
            old.iter().enumerate().for_each(|(at, old)| assert_values_kept(old, &new[at]));
        }
        _ => assert_eq!(old, new),
    }
}

/// Gives a record this boot and this user, and makes each process in it `pid`.
fn as_of_now(text: &str, pid: u32) -> String {
    let start = procfs::process::Process::new(pid as i32).unwrap().stat().unwrap().starttime;
    let boot = format!("{:?}", procfs::sys::kernel::random::boot_id().unwrap());
    let user = rustix::process::geteuid().as_raw().to_string();
    let fields =
        [("pid", pid.to_string()), ("start", start.to_string()), ("boot_id", boot), ("user", user)];
    fields.iter().fold(text.to_owned(), |text, (key, value)| {
        let field = regex_lite::Regex::new(&format!(r#""{key}": ?[^,}}\n]+"#)).unwrap();
        field.replace_all(&text, format!(r#""{key}":{value}"#)).into()
    })
}

/// A later engine may decide otherwise, but it must read every event of an earlier trace.
#[test]
fn traces_of_earlier_versions_open_whole() {
    let sandbox = Sandbox::new();
    for trace in ["version-1", "version-2", "cf30238/batch", "cf30238/policies"] {
        let trace = data(&format!("{trace}.trace"));
        let replay = sandbox.json(&format!("replay {}", trace.display()));
        assert_fields_kept(&parse(&released("batch.replay.json")), &replay, "replay");
        assert_eq!(replay["events"], fs::read_to_string(trace).unwrap().lines().count() - 1);
    }
}

#[test]
fn its_config_has_the_same_meaning() {
    let sandbox = Sandbox::new();
    sandbox.write("config.toml", released("config.toml"));
    assert_values_kept(&parse(&released("config.json")), &sandbox.json("check-config config.toml"));
}

#[test]
fn its_undo_log_resumes_a_job_and_its_mark_reports_lost_isolation() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let pid = sandbox.start(IDLE);
    kill(pid, Signal::SIGSTOP);
    until("the stop", || is_paused(pid));
    fs::create_dir(sandbox.path("runtime")).unwrap();
    sandbox.write("runtime/undo.jsonl", as_of_now(&released("undo.jsonl"), pid));
    sandbox.write("runtime/isolated", released("isolated"));
    assert!(stderr(&sandbox.ok("restore")).contains("isolation of secret was lost"));
    assert!(!is_paused(pid) && !sandbox.path("runtime/undo.jsonl").exists());
}

#[test]
fn its_groups_and_rules_are_taken_up_and_saved_again_whole() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let pid = sandbox.start(IDLE);
    fs::create_dir(sandbox.path("runtime")).unwrap();
    let groups = as_of_now(&released("groups.json"), pid);
    sandbox.write("runtime/groups.json", &groups);
    sandbox.write("runtime/rules.json", released("rules.json"));
    sandbox.daemon("signal", "");
    let status = sandbox.status();
    assert_eq!((pids(&status, "solver"), &status["phase"]), (vec![pid], &json!("off")));
    assert_fields_kept(&parse(&released("status.json")), &status, "status");

    // One more of each has both files written anew.
    sandbox.job("later", IDLE);
    sandbox.ok("register last --exe /bin/true");
    for (file, list, old) in
        [("groups.json", "groups", groups), ("rules.json", "rules", released("rules.json"))]
    {
        let saved = find(file, || {
            Some(parse(&sandbox.read(&format!("runtime/{file}")))[list].take())
                .filter(|saved| saved.as_array().unwrap().len() == 2)
        });
        let kept = saved.as_array().unwrap().iter().find(|entry| {
            !entry.to_string().contains("\"later\"") && !entry.to_string().contains("\"last\"")
        });
        assert_values_kept(&parse(&old)[list][0], kept.unwrap());
    }
}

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
    for file in files {
        assert_fields_kept(&parse(&released(file)), &parse(&sandbox.read(file)), file);
    }
    let bundle: pmu::Description = serde_json::from_str(&released("bundle.json")).unwrap();
    assert_eq!(serde_json::to_value(bundle).unwrap(), parse(&released("bundle.json")));
}
