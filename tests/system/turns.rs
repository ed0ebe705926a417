//! `--turn`, on two daemons that never talk.

use std::time::Duration;

use serde_json::json;

use crate::sandbox::*;

/// Of the looks that found either process running, the part that found both.
fn together(a: u32, b: u32) -> f64 {
    let look = |_| {
        std::thread::sleep(Duration::from_millis(7));
        [a, b].map(|pid| !is_paused(pid))
    };
    let seen: Vec<_> = (0..300).map(look).filter(|runs| runs.contains(&true)).collect();
    seen.iter().filter(|runs| **runs == [true; 2]).count() as f64 / seen.len() as f64
}

#[test]
fn the_halves_of_a_job_on_two_daemons_switch_together_and_outlive_one() {
    let (_machine, mut nodes) = (own_machine(), [Sandbox::new(), Sandbox::new()]);
    let daemons = nodes.each_mut().map(|node| node.daemon("auto", ""));
    let [first, second] = ["1/2", "2/2"].map(|turn| {
        nodes.each_mut().map(|node| {
            let name = &turn[..1];
            node.start(&format!(
                "exec $C exec job{name} --turn {turn} -- sh -c 'echo $$ >{name}; {BUSY}'"
            ));
            node.pid_in(name)
        })
    });
    first.into_iter().chain(second).for_each(|pid| see_turns(pid, 2));
    let (halves, rivals) = (together(first[0], first[1]), together(first[0], second[1]));
    assert!(halves > 0.8 && rivals < 0.2, "{halves} {rivals}");
    assert!(stdout(&nodes[0].ok("status")).contains(": turn 2/2"));

    kill(daemons[0], Signal::SIGKILL);
    until("its jobs to run", || !is_paused(first[0]) && !is_paused(second[0]));
    see_turns(first[1], 2);
    nodes[1].ok("off");
    assert!(!is_paused(first[1]) && !is_paused(second[1]));
}

#[test]
fn a_job_goes_on_while_two_nodes_disagree_and_is_in_step_once_they_agree() {
    let (_machine, mut nodes) = (own_machine(), [Sandbox::new(), Sandbox::new()]);
    let halves = nodes.each_mut().map(|node| {
        node.write("config.toml", "trust_clock = true\n");
        node.daemon_again();
        // A rival leaves the job no room outside its turn.
        let wide = "exec $C workload $(nproc) 1000000000";
        [node.job("a", wide), node.job("b", wide)][0]
    });
    let assign = |node: &Sandbox, a: &str, b: &str| {
        let request =
            json!({"version": 1, "request": "turns", "turns": {"a": a, "b": b}, "lease": "60s"});
        assert!(node.ask(&request.to_string())["error"].is_null());
        node.status_when("the turn", |status| group(status, "a")["turn"] == a);
    };
    assign(&nodes[0], "1/2", "2/2");
    assign(&nodes[1], "2/2", "1/2");
    halves.into_iter().for_each(|half| see_turns(half, 2));
    assign(&nodes[1], "1/2", "2/2");
    see_turns(halves[1], 1);
    let share = together(halves[0], halves[1]);
    assert!(share > 0.7, "{share}");
}

#[test]
fn bad_turns_are_refused() {
    let sandbox = Sandbox::new();
    for turn in ["0/2", "3/2", "1/17", "1", "a/b"] {
        sandbox.refuses(&format!("exec a --turn {turn} -- echo ran"), "a turn is I/N");
    }
    sandbox.refuses("exec a --turn 1/2 --never-pause -- echo ran", "a group with a turn");
}
