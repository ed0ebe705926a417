//! `auto`: what it takes for a gang, what takes precedence, and its dry run.

use serde_json::json;

use super::support::*;
use crate::sandbox::*;
use crate::scheduling::can_run;

#[test]
fn gangs_below_a_process_take_turns_until_it_is_interrupted_and_no_other_is_touched() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let default = has_priority_gate().then(|| (Sandbox::new(), ""));
    let stopping = [Sandbox::new(), Sandbox::ordinary()].map(|sandbox| (sandbox, "--gate auto"));
    for (mut sandbox, flags) in default.into_iter().chain(stopping) {
        let parent = family(
            &mut sandbox,
            &[barrier("a"), barrier("b"), format!("sh -c 'echo $$ >narrow; {BUSY}'")],
        );
        family(&mut sandbox, &[barrier("stranger")]);
        let [a, b, narrow, stranger] =
            ["a", "b", "narrow", "stranger"].map(|name| sandbox.pid_in(name));
        let (home, auto) = (cgroup(a), auto_with(&mut sandbox, parent, flags));
        [a, b].into_iter().for_each(|gang| see_turns(gang, 1));
        let status = found(&sandbox, &[a, b]);
        assert_eq!((status["gangs"].as_array().unwrap().len(), &status["groups"]), (2, &json!([])));
        assert!(
            [parent, narrow, stranger]
                .into_iter()
                .all(|pid| cgroup(pid) == home && !is_paused(pid))
        );
        [narrow, stranger].into_iter().for_each(|pid| kill(pid, Signal::SIGKILL));
        let lines =
            [format!("found consolidator#{a} (pid {a}, uid"), "taking turns: consolidator#".into()];
        until("its lines", || lines.iter().all(|line| sandbox.read("lines").contains(line)));
        sandbox.refuses(&format!("unregister 'consolidator#{a}'"), "is a gang");

        until("a pause", || is_paused(a));
        kill(auto, Signal::SIGINT);
        assert!(sandbox.wait(auto).success());
        until("the daemon to end", || !sandbox.path("runtime/socket").exists());
        assert!([a, b].into_iter().all(|pid| cgroup(pid) == home && !is_paused(pid)));
    }
}

#[test]
fn ranks_and_siblings_that_share_memory_are_one_gang_each() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let mut sandbox = Sandbox::new();
    let rank = format!("{} sh -c 'echo $$ >rank$OMPI_COMM_WORLD_RANK; {BUSY}'", on_two());
    let launch = format!(
        "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo -np 2 {rank}"
    );
    let commands = [launch, wide(&sandbox, "shares")];
    let parent = family(&mut sandbox, &commands);
    let ranks = ["rank0", "rank1"].map(|name| sandbox.pid_in(name));
    auto(&mut sandbox, parent);
    let status = sandbox.status_when("two gangs of two", |status| {
        let sizes = status["gangs"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|gang| gang["pids"].as_array().unwrap().len());
        sizes.eq([2, 2])
    });
    assert_eq!(holding(&status["gangs"], ranks[0]), holding(&status["gangs"], ranks[1]));
}

#[test]
fn a_registration_takes_a_gang_over_and_a_gangs_child_stays_outside() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        sandbox.daemon(gate, "");
        let commands = [barrier("a"), wide(&sandbox, "forks")];
        let parent = family(&mut sandbox, &commands);
        let [a, forks] = ["a", "forks"].map(|name| sandbox.pid_in(name));
        auto(&mut sandbox, parent);
        found(&sandbox, &[a, forks]);
        sandbox.write("fork", "");
        let child = sandbox.pid_in("child");
        until("the child to be outside", || cgroup(child) == cgroup(parent));
        assert_eq!(holding(&found(&sandbox, &[forks])["gangs"], forks)["pids"], json!([forks]));

        sandbox.ok(&format!("register mine --pid {a}"));
        let status = sandbox.status();
        assert!(
            pids(&status, "mine") == [a] && holding(&status["gangs"], a).is_null(),
            "{status:#}"
        );
        until("the line", || sandbox.read("lines").contains("a registration takes precedence"));
        sandbox.ok("off");
        sandbox.status_when("no gang", |status| status["gangs"] == json!([]));
    }
}

#[test]
fn a_dry_run_tells_what_spins_from_what_works_and_changes_nothing() {
    let _machine = own_machine();
    if !can_run(true) {
        return;
    }
    let mut sandbox = Sandbox::new();
    let commands = [barrier("a"), barrier("b"), wide(&sandbox, "works")];
    let parent = family(&mut sandbox, &commands);
    let [a, b, works] = ["a", "b", "works"].map(|name| sandbox.pid_in(name));
    let survey = sandbox.json(&format!("auto --dry-run --duration 2s --below {parent}"));
    let spinning =
        [a, b, works].map(|pid| holding(&survey["gangs"], pid)["spinning"].as_f64().unwrap());
    assert!(spinning[0] > 0.2 && spinning[1] > 0.2 && spinning[2] < 0.05, "{survey:#}");
    let text = stdout(&sandbox.ok(&format!("auto --dry-run --duration 1s --below {parent}")));
    assert!(
        text.starts_with("3 parallel programs compete for CPUs, and 2 of them are spinning"),
        "{text}"
    );
    assert!(!sandbox.path("runtime").exists() && cgroup(a) == cgroup(parent));
}

#[test]
fn bad_lists_and_arguments_are_refused_with_the_cause() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    for (text, cause) in [
        (
            "[auto_exclude]\nusers = ['no such user']",
            "line 2, key auto_exclude.users: there is no user",
        ),
        ("[auto_include]\nprograms = ['bin/x']", "must be an absolute path or a bare name"),
        ("[auto_include]\nunit = ['x']", "unknown field `unit`"),
    ] {
        sandbox.write("config.toml", text);
        sandbox.refuses("check-config config.toml", cause);
    }
    sandbox.write(
        "config.toml",
        "\u{feff}auto = true\r\n[auto_exclude]\r\nusers = [0, '7', 'root']\r\n",
    );
    sandbox.ok("check-config config.toml");
    sandbox.refuses("auto --below 2147483647", "there is no process");
    sandbox.refuses("auto --dry-run --duration 0s", "--duration must be");
}
