//! What is left alone, and what is paused only briefly.

use serde_json::json;

use super::support::*;
use crate::sandbox::*;
use crate::scheduling::can_run;

#[test]
fn each_kind_that_a_pause_could_harm_is_left_alone_with_its_reason() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let mut sandbox = Sandbox::new();
    sandbox.write("config.toml", "gate = 'auto'\n[auto_exclude]\nprograms = ['excluded']");
    sandbox.copy(BINARY, "excluded");
    let mut kinds = vec![
        ("audio", "audio"),
        ("display", "display server"),
        ("traced", "traced"),
        ("serves", "serving requests"),
    ];
    match sandbox.shell("chrt -f 1 true").status().unwrap().success() {
        true => kinds.push(("real-time", "real-time")),
        false => skip_for_hardware("real-time threads are not permitted here"),
    }
    let mut commands: Vec<String> = kinds.iter().map(|(kind, _)| wide(&sandbox, kind)).collect();
    commands.extend([
        format!("CONSOLIDATOR=off {}", barrier("off")),
        format!("OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=1 {}", barrier("remote")),
        format!("C=./excluded {}", barrier("named")),
    ]);
    kinds.extend([
        ("off", "CONSOLIDATOR=off"),
        ("remote", "other machines"),
        ("named", "auto_exclude"),
    ]);
    let parent = family(&mut sandbox, &commands);
    sandbox.daemon_again();
    auto(&mut sandbox, parent);
    for (kind, reason) in kinds {
        let pid = sandbox.pid_in(kind);
        sandbox.status_when(kind, |status| {
            assert_eq!(status["gangs"], json!([]));
            holding(&status["left_alone"], pid)["reason"]
                .as_str()
                .is_some_and(|given| given.contains(reason))
        });
        until("its line", || sandbox.read("lines").contains(&format!("(pid {pid},")));
    }
}

#[test]
fn beside_gangs_a_server_is_never_stopped_and_a_listener_only_briefly() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let mut sandbox = Sandbox::new();
    let commands =
        [barrier("a"), barrier("b"), wide(&sandbox, "serves"), wide(&sandbox, "listens")];
    let parent = family(&mut sandbox, &commands);
    let [a, b, serves, listens] = ["a", "b", "serves", "listens"].map(|name| sandbox.pid_in(name));
    auto_with(&mut sandbox, parent, "--gate auto");
    let status = found(&sandbox, &[a, b, listens]);
    assert_eq!(
        [a, listens].map(|pid| holding(&status["gangs"], pid)["max_pause_s"].as_f64()),
        [Some(2.0), Some(0.2)]
    );
    sandbox.status_when("many turns", |status| {
        assert!(holding(&status["gangs"], serves).is_null() && !is_paused(serves));
        holding(&status["gangs"], a)["paused_s"].as_f64() > Some(1.0)
    });
}
