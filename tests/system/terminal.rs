//! Job control in a real terminal: an interactive shell under tmux.

use crate::sandbox::*;

struct Terminal(Sandbox);

impl Terminal {
    /// With a daemon that makes `b` and `job1` take turns with `a` and `job2`.
    fn open(mut sandbox: Sandbox, gate: &str, shell: &str) -> Option<Self> {
        if sandbox.command("tmux").arg("-V").output().is_err() {
            skip("tmux is not installed");
            return None;
        }
        sandbox.daemon(
            gate,
            "schedule = [['a', 'job2'], ['b', 'job1']]\ngrace = '50ms'\ngamma = '300ms'",
        );
        sandbox.job("a", IDLE);
        sandbox.write("echo", "echo $$ >job; while read line; do echo got-$line; done");
        let terminal = Self(sandbox);
        terminal.tmux(&["new-session", "-d", "-x", "150", "-y", "100", &format!("exec {shell}")]);
        terminal.enter("echo ready-$?");
        terminal.shows("ready-0", 1);
        Some(terminal)
    }

    /// With root and each gate, and without root.
    fn each(shell: &str) -> impl Iterator<Item = Self> {
        let privileged = gates().into_iter().map(|gate| (Sandbox::new(), gate));
        let all = privileged.chain(std::iter::once_with(|| (Sandbox::ordinary(), "auto")));
        all.filter_map(move |(sandbox, gate)| Self::open(sandbox, gate, shell))
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut tmux = self.0.command("tmux");
        tmux.env("SHELL", "/bin/sh").env("LC_ALL", "C.UTF-8").env_remove("TMUX");
        let output = tmux.args(["-f", "/dev/null", "-S", "tmux"]).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        stdout(&output)
    }

    fn enter(&self, line: &str) {
        self.tmux(&["send-keys", line, "Enter"]);
    }

    fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p"])
    }

    #[track_caller]
    fn shows(&self, text: &str, times: usize) {
        until(text, || self.screen().matches(text).count() >= times);
    }

    /// Presses a key just after a pause of `job` has begun.
    fn press_in_pause(&self, key: &str, job: u32) {
        see_turns(job, 1);
        until("a pause", || is_paused(job));
        self.tmux(&["send-keys", key]);
    }
}

const BASH: &str = "bash --norc --noprofile";

#[test]
fn exec_keeps_input_ctrl_z_fg_and_ctrl_c() {
    let _machine = share_machine();
    for terminal in Terminal::each(BASH) {
        terminal.enter("$C exec b -- sh echo");
        let job = terminal.0.pid_in("job");
        see_turns(job, 2);
        terminal.enter("one");
        terminal.shows("got-one", 1);
        assert!(!terminal.screen().contains("Stopped"));

        terminal.press_in_pause("C-z", job);
        terminal.shows("Stopped", 1);
        until("the job to stop", || state(job) == Some('T'));
        terminal.enter("sleep 1; echo slept-$?");
        terminal.shows("slept-0", 1);
        assert_eq!(state(job), Some('T'));

        terminal.enter("fg");
        until("the job to run", || !is_paused(job));
        terminal.enter("two");
        terminal.shows("got-two", 1);
        terminal.press_in_pause("C-c", job);
        until("the job to end", || !is_alive(job));
        terminal.enter("echo status-$?");
        terminal.shows("status-130", 1);
    }
}

#[test]
fn run_shows_progress_and_passes_on_ctrl_z_and_ctrl_c() {
    let _machine = share_machine();
    for terminal in Terminal::each(BASH) {
        terminal.enter("$C run 'echo $$ >one; sleep 600' 'echo $$ >two; sleep 600'");
        let jobs = [terminal.0.pid_in("one"), terminal.0.pid_in("two")];
        terminal.shows("0 of 2 done; enforcing", 1);
        terminal.press_in_pause("C-z", jobs[0]);
        terminal.shows("Stopped", 1);
        terminal.enter("sleep 1; echo slept-$?");
        terminal.shows("slept-0", 1);
        assert_eq!(jobs.map(state), [Some('T'); 2]);

        terminal.enter("fg");
        see_turns(jobs[1], 2);
        terminal.press_in_pause("C-c", jobs[0]);
        terminal.shows("finished in", 1);
        assert!(!jobs.into_iter().any(is_alive));
    }
}

/// Bash hangs up its jobs itself. Dash leaves suspended ones to the kernel.
#[test]
fn a_closed_terminal_leaves_nothing_stopped() {
    let _machine = share_machine();
    for (shell, launch, suspend) in [
        (BASH, "exec b -- sh echo", false),
        (BASH, "run 'echo $$ >job; exec sleep 600'", true),
        ("sh -i", "exec b -- sh echo", true),
    ] {
        for terminal in Terminal::each(shell) {
            terminal.enter(&format!("$C {launch}"));
            let job = terminal.0.pid_in("job");
            terminal.press_in_pause(if suspend { "C-z" } else { "x" }, job);
            if suspend {
                terminal.shows("Stopped", 1);
            }
            terminal.tmux(&["kill-server"]);
            until("the job to be hung up", || !is_alive(job));
            until("nothing to be stopped", || !terminal.0.processes().into_iter().any(is_paused));
        }
    }
}

#[test]
fn a_foreground_job_is_frozen_or_refused_and_never_sent_to_the_background() {
    let _machine = share_machine();
    for terminal in Terminal::each(BASH) {
        terminal.enter("sh echo");
        let job = terminal.0.pid_in("job");
        let output = terminal.0.cli(&format!("register b --pid {job}"));
        if output.status.success() {
            assert_eq!(group(&terminal.0.status(), "b")["gate"], "freezer");
            see_turns(job, 2);
        } else {
            assert!(stderr(&output).contains("foreground job"), "{}", stderr(&output));
        }
        terminal.enter("one");
        terminal.shows("got-one", 1);
        assert!(!terminal.screen().contains("Stopped"));
    }
}

#[test]
fn top_shows_the_turns_outlasts_the_daemon_and_gives_the_terminal_back() {
    let _machine = share_machine();
    let Some(mut terminal) = Terminal::open(Sandbox::new(), "signal", BASH) else { return };
    let odd = terminal.0.copy("/bin/sleep", "\x1b[2Jx\ny");
    let job = terminal.0.adopt(terminal.0.command(odd).arg("600"));
    terminal.0.ok(&format!("register b --pid {job}"));
    terminal.0.refuses("top", "needs a terminal");
    terminal.enter("before=$(stty -g); $C top; echo ended-$?-$([ $before = $(stty -g) ]; echo $?)");
    let strip = |screen: &str, name: &str| {
        let row = screen.lines().find(|line| line.starts_with(name)).unwrap_or_default();
        row.chars().filter(|c| "█▒░·".contains(*c)).collect::<Vec<char>>()
    };
    let screen = find("turns", || {
        let screen = terminal.screen();
        let pairs: Vec<_> = strip(&screen, "a ").into_iter().zip(strip(&screen, "b ")).collect();
        [('█', '·'), ('·', '█')].iter().all(|pair| pairs.contains(pair)).then_some(screen)
    });
    for shown in ["enforcing", "a / b", "gain", "power", "speed", r"\u{1b}[2Jx\n"] {
        assert!(screen.contains(shown), "{shown} in {screen}");
    }
    for (width, height) in [("8", "3"), ("80", "24")] {
        terminal.tmux(&["resize-window", "-x", width, "-y", height]);
        terminal.tmux(&["send-keys", "Down", "Down", "PageDown"]);
    }
    let daemon = terminal.0.status()["daemon_pid"].as_u64().unwrap() as u32;
    kill(daemon, Signal::SIGTERM);
    terminal.shows("no daemon answers", 1);
    terminal.0.daemon_again();
    terminal.shows("a / b", 1);
    terminal.tmux(&["send-keys", "q"]);
    terminal.shows("ended-0-0", 1);
}
