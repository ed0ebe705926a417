//! Real Docker and Podman containers as groups.

use crate::machine::*;
use crate::sandbox::*;

fn start(runtime: &str, name: &str) -> u32 {
    sh(&format!(
        "{runtime} run --detach --network none --name {name} localhost/box /busybox sleep 600"
    ));
    sh(&format!("{runtime} inspect --format '{{{{.State.Pid}}}}' {name}")).parse().unwrap()
}

fn containers_take_turns(runtime: &str) {
    let _machine = Machine::with(
        "gate = 'auto'\n[scheduler]\nschedule = [['one'], ['web@web-1']]\ngrace = '0s'\ngamma = '60s'\nmax_pause = '8s'\n\
         [[rule]]\nname = 'web'\ncontainer = 'web-*'\neach = true\n",
    );
    sh(&format!("tar -C /bin -c busybox | {runtime} import - localhost/box"));
    let one = start(runtime, "first");
    assert_eq!(try_sh("consolidator register one --container second").status.code(), Some(2));
    sh("consolidator register one --container first");
    let web = start(runtime, "web-1");
    assert_eq!([pid_of("one"), pid_of("web@web-1")], [one, web]);
    see_turns(web, 1);
    // Its runtime does not take it for paused, and so would still run its health checks.
    until("a pause", || is_paused(one));
    assert_eq!(sh(&format!("{runtime} inspect --format '{{{{.State.Status}}}}' first")), "running");

    sh("consolidator unregister one");
    assert!(!is_paused(one));

    // The priority gate's cgroups do not keep the runtime from starting a command.
    sh(&format!("{runtime} exec --detach first /busybox sh -c '{BUSY}'"));
    sh("consolidator register one --container first --gate priority");
    until("a pause", || pids(&status(), "one").into_iter().any(is_held));
    assert_eq!(sh(&format!("{runtime} exec first /busybox echo ran")), "ran");
    sh("consolidator unregister one");
    sh(&format!(
        "consolidator register again --container $({runtime} ps --quiet --filter name=first)"
    ));
    assert_eq!(pid_of("again"), one);
    sh(&format!("{runtime} kill first web-1"));
    until("the groups to go", || status()["phase"] == "idle");
}

#[test]
fn docker_containers_take_turns() {
    assert!(in_guest());
    sh("systemctl start docker");
    containers_take_turns("docker");
    sh("systemctl stop docker.socket docker containerd");
}

#[test]
fn podman_containers_take_turns() {
    containers_take_turns("podman");
}
