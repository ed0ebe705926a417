//! Faults that similar tools have shipped when pausing processes.

use serde_json::json;

use crate::sandbox::*;

/// Runs its arguments, and stops itself whenever they stop, as `su` does.
const FOLLOWER: &str = r#"exec perl -e '$p = fork or exec @ARGV;
    while (waitpid($p, 2) > 0 && (${^CHILD_ERROR_NATIVE} & 255) == 127) { kill STOP => $$; kill CONT => $p }'"#;
/// Answers every stop with SIGCONT, as tmux does.
const WAKER: &str = r#"exec perl -e '$p = fork or exec @ARGV;
    while (waitpid($p, 2) > 0 && (${^CHILD_ERROR_NATIVE} & 255) == 127) { kill CONT => $p }'"#;
const CHILD: &str = "sh -c 'echo $$ >child; exec sleep 600'";

/// A daemon whose group `a` is idle, and takes turns with `b` once that exists.
fn turns(gate: &str) -> (Sandbox, u32) {
    let mut sandbox = Sandbox::new();
    sandbox.daemon(gate, TURNS);
    let partner = sandbox.job("a", IDLE);
    (sandbox, partner)
}

fn not_pausable(sandbox: &Sandbox, reason: &str) {
    sandbox.status_when(reason, |status| group(status, "b")["exempt"].to_string().contains(reason));
}

#[test]
fn a_stopped_child_whose_parent_exits_stays_in_its_group() {
    let _machine = share_machine();
    for gate in gates() {
        let (mut sandbox, _) = turns(gate);
        let parent = sandbox.job("b", &format!("{CHILD} & wait"));
        let child = sandbox.pid_in("child");
        until("a pause", || is_paused(child));
        kill(parent, Signal::SIGKILL);
        sandbox.wait(parent);
        see_turns(child, 3);
        assert_eq!(pids(&sandbox.status(), "b"), [child]);
    }
}

#[test]
fn a_job_that_we_launch_is_not_hung_up_when_its_shell_exits_during_a_pause() {
    let _machine = share_machine();
    for launch in ["exec b --", "run"] {
        let mut sandbox = Sandbox::new();
        sandbox
            .daemon("signal", "schedule = [['a'], ['b', 'job1']]\ngrace = '0s'\ngamma = '300ms'");
        sandbox.job("a", IDLE);
        sandbox.write("job", "#!/bin/sh\necho $$ >child; exec sleep 600");
        let shell = sandbox
            .start(&format!("chmod +x job; exec bash -c 'set -m; $C {launch} ./job & wait'"));
        let child = sandbox.pid_in("child");
        see_turns(child, 1);
        until("a pause", || is_paused(child));
        kill(shell, Signal::SIGKILL);
        see_turns(child, 2);
    }
}

#[test]
fn registering_a_job_that_could_be_hung_up_warns_or_uses_the_freezer() {
    let _machine = share_machine();
    for gate in gates() {
        let (mut sandbox, _) = turns(if gate == "freezer" { "auto" } else { gate });
        sandbox.write("job", format!("set -m; {CHILD} & sleep 600"));
        sandbox.start("exec bash job");
        let output = sandbox.ok(&format!("register b --pid {}", sandbox.pid_in("child")));
        assert_eq!(stderr(&output).contains("hangs the job up"), gate == "signal");
        assert_eq!(group(&sandbox.status(), "b")["gate"], gate);
    }
}

#[test]
fn a_wrapper_in_the_group_never_sees_its_child_stop() {
    let _machine = share_machine();
    let (mut sandbox, _) = turns("signal");
    let wrapper = sandbox.job("b", &format!("{FOLLOWER} {CHILD}"));
    let child = sandbox.pid_in("child");
    see_turns(wrapper, 15);
    sandbox.ok("unregister b");
    assert!(!is_paused(wrapper) && !is_paused(child));
}

#[test]
fn a_wrapper_above_the_group_that_stops_itself_is_resumed() {
    let _machine = share_machine();
    let (mut sandbox, _) = turns("signal");
    let wrapper = sandbox.start(&format!("{FOLLOWER} {CHILD}"));
    let child = sandbox.pid_in("child");
    sandbox.ok(&format!("register b --pid {child}"));
    not_pausable(&sandbox, "stops itself whenever its child does");
    assert!(!is_paused(wrapper) && !is_paused(child));
}

#[test]
fn a_wrapper_that_is_starved_of_cpu_time_is_not_left_stopped() {
    let _machine = own_machine();
    let cpus: Vec<u32> = allowed(std::process::id()).iter().collect();
    let [first, .., last] = cpus[..] else { return skip("it needs two CPUs") };
    for is_member in [true, false] {
        let (mut sandbox, _) = turns("signal");
        // Linux shares a CPU among sessions first, so the hogs must be in the wrapper's.
        let hogs = format!(
            "for n in 1 2 3; do (taskset -c {first} sh -c '{BUSY}' & echo $! >hog$n); done"
        );
        let wrapper = sandbox.start(&format!("{hogs}; {FOLLOWER} taskset -c {last} {CHILD}"));
        let child = sandbox.pid_in("child");
        let starve = format!("taskset -pc {first} {wrapper} && chrt --idle -p 0 {wrapper}");
        assert!(sandbox.shell(&starve).output().unwrap().status.success());
        let hogs = ["hog1", "hog2", "hog3"].map(|name| sandbox.pid_in(name));
        sandbox.ok(&format!("register b --pid {}", if is_member { wrapper } else { child }));
        // It is fed for a moment now and then, so that it acts on what it has seen.
        for signal in
            [Signal::SIGSTOP, Signal::SIGCONT].repeat(4).into_iter().chain([Signal::SIGKILL])
        {
            std::thread::sleep(std::time::Duration::from_millis(330));
            hogs.iter().for_each(|hog| kill(*hog, signal));
        }
        std::thread::sleep(std::time::Duration::from_millis(300));
        kill(child, Signal::SIGKILL);
        sandbox.wait(wrapper);
    }
}

#[test]
fn a_group_that_something_keeps_resuming_is_reported_as_not_pausable() {
    let _machine = share_machine();
    let (mut sandbox, partner) = turns("signal");
    sandbox.start(&format!("{WAKER} {CHILD}"));
    sandbox.ok(&format!("register b --pid {}", sandbox.pid_in("child")));
    not_pausable(&sandbox, "does not stay paused");
    assert!(!is_paused(partner));
}

#[test]
fn an_idle_supervisor_that_handles_sigcont_is_not_sent_it() {
    let _machine = share_machine();
    let (mut sandbox, _) = turns("signal");
    let script = r#"exec perl -e '$| = 1; $SIG{CONT} = sub { print "forwarding\n" }; fork or exec @ARGV; sleep 600 while 1'"#;
    sandbox.job("b", &format!("{script} {CHILD}"));
    let child = sandbox.pid_in("child");
    see_turns(child, 3);
    let before = sandbox.read("out");
    see_turns(child, 5);
    assert_eq!(sandbox.read("out"), before);
}

#[test]
fn a_stop_that_someone_else_made_is_theirs_to_lift() {
    let _machine = share_machine();
    for during_our_pause in [true, false] {
        let mut sandbox = Sandbox::new();
        sandbox.daemon("signal", &TURNS.replace("60ms", "200ms"));
        let (partner, job) = (sandbox.job("a", IDLE), sandbox.job("b", IDLE));
        until("the other state", || is_paused(job) != during_our_pause);
        until("the moment", || is_paused(job) == during_our_pause);
        kill(job, Signal::SIGSTOP);
        see_turns(partner, 3);
        sandbox.ok("unregister b");
        assert_eq!(state(job), Some('T'));
    }
}

#[test]
fn a_tree_that_contains_the_daemon_is_paused_without_it() {
    let _machine = share_machine();
    for gate in gates() {
        let mut sandbox = Sandbox::new();
        sandbox.write("config.toml", format!("gate = '{gate}'\n[scheduler]\n{TURNS}"));
        let shell = sandbox.start("$C daemon --config config.toml & wait");
        let status = sandbox.status_when("the daemon", |status| status["guardian_pid"].is_u64());
        sandbox.job("a", IDLE);
        sandbox.ok(&format!("register b --pid {shell}"));
        see_turns(shell, 3);
        assert_eq!(pids(&sandbox.status(), "b"), [shell]);
        for ours in ["daemon_pid", "guardian_pid"] {
            sandbox.refuses(&format!("register c --pid {}", status[ours]), "part of this daemon");
        }
    }
}

#[test]
fn a_new_group_is_not_paused_during_its_grace_period() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.daemon("signal", &TURNS.replace("'0s'", "'700ms'"));
    sandbox.job("a", IDLE);
    let before = std::time::Instant::now();
    let job = sandbox.job("b", IDLE);
    until("a pause", || is_paused(job));
    assert!(before.elapsed().as_millis() >= 700);
}

/// The slots would last a minute, so each turn that is seen is the pause limit's doing.
#[test]
fn pause_limits_hold_for_the_daemon_for_a_group_and_for_a_virtual_machine() {
    let _machine = own_machine();
    // With so many files to search, it is known for a VM only once its first pause has begun.
    let vm = "ln -s /bin/sleep qemu-system-x86
        exec bash -c 'for _ in {1..900}; do exec {file}</dev/null; done; exec ./qemu-system-x86 600'";
    for (setting, flag, script, limit) in [
        ("max_pause = '400ms'", "", IDLE, 0.4),
        ("", "--max-pause 300ms", IDLE, 0.3),
        ("", "", vm, 0.2),
    ] {
        let mut sandbox = Sandbox::new();
        sandbox.daemon("signal", &(TURNS.replace("60ms", "60s") + setting));
        sandbox.job("a", IDLE);
        let job = sandbox.start(script);
        until("the job to start", || {
            std::fs::read_link(format!("/proc/{job}/exe")).is_ok_and(|path| path.ends_with("sleep"))
        });
        sandbox.ok(&format!("register b --pid {job} {flag}"));
        see_turns(job, 4);
        let longest = group(&sandbox.status(), "b")["longest_pause_s"].as_f64().unwrap();
        assert!((limit / 2.0..=limit).contains(&longest), "{longest} s against {limit} s");
    }
}

#[test]
fn a_virtual_machine_that_a_group_starts_later_has_its_short_pauses_at_once() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    sandbox.daemon("signal", &TURNS.replace("60ms", "1200ms"));
    sandbox.job("a", IDLE);
    let script = "ln -s /bin/sleep qemu-system-x86; mkfifo go; read -r _ <go
        ./qemu-system-x86 600 & echo $! >vm; wait";
    // By then its files are seldom searched.
    see_turns(sandbox.job("b", script), 3);
    sandbox.write("go", "\n");
    let vm = sandbox.pid_in("vm");
    until("a pause", || is_paused(vm));
    let began = std::time::Instant::now();
    until("a turn", || !is_paused(vm));
    assert!(began.elapsed().as_millis() < 600, "{:?}", began.elapsed());
}

#[test]
fn a_never_pause_group_runs_in_every_slot() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.daemon("signal", &TURNS.replace("['b']", "['b'], ['service']"));
    let service = sandbox.start(IDLE);
    sandbox.ok(&format!("register service --pid {service} --never-pause"));
    sandbox.job("a", IDLE);
    see_turns(sandbox.job("b", IDLE), 3);
    let status = sandbox.status();
    assert_eq!(status["schedule"], json!([["service", "a"], ["service", "b"]]));
    assert_eq!(group(&status, "service")["paused_s"], 0.0);
}

#[test]
fn a_second_controller_refuses_and_names_the_first() {
    let _machine = share_machine();
    for gate in gates() {
        let (mut first, second) = (Sandbox::new(), Sandbox::new());
        let daemon = first.daemon(gate, "");
        let parent = first.job("a", &format!("{CHILD} & wait"));
        for pid in [parent, first.pid_in("child")] {
            second.refuses(&format!("register b --pid {pid}"), &format!("daemon (pid {daemon})"));
        }
        first.ok("unregister a");
        second.ok(&format!("register b --pid {parent}"));
    }
}

#[test]
fn exec_in_a_script_without_a_shell_above_it_gets_nobody_hung_up() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    sandbox.daemon("signal", &TURNS.replace("60ms", "1s"));
    let script = format!(
        "{CHILD} & $C register a --pid $!; $C exec b -- sh -c 'until grep -q stopped /proc/$0/status; do :; done' $!; echo survived"
    );
    let shell = sandbox.start(&script);
    assert!(sandbox.wait(shell).success() && is_alive(sandbox.pid_in("child")));
}
