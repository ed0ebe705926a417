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

#[test]
fn a_job_that_makes_its_own_process_group_keeps_the_keyboard() {
    let _machine = share_machine();
    for terminal in Terminal::each(BASH) {
        for (round, pipeline) in [(1, ""), (2, " | cat")] {
            terminal.0.shell("rm -f job").status().unwrap();
            terminal.enter(&format!("$C exec b -- timeout 600 sh echo{pipeline}"));
            let job = terminal.0.pid_in("job");
            terminal.enter("one");
            terminal.shows("got-one", round);
            terminal.tmux(&["send-keys", "C-z"]);
            terminal.shows("Stopped", round);
            terminal.enter("fg");
            until("the job to run", || !is_paused(job));
            terminal.enter("two");
            terminal.shows("got-two", round);
            terminal.tmux(&["send-keys", "C-c"]);
            until("the job to end", || !is_alive(job));
            terminal.enter("echo back-$((1+1))");
            terminal.shows("back-2", round);
        }
    }
}

#[test]
fn a_shell_that_suspends_itself_gives_the_outer_prompt() {
    let _machine = share_machine();
    for terminal in Terminal::each(BASH) {
        terminal.enter(&format!("LEVEL=inner $C exec b -- {BASH}"));
        terminal.enter("echo $$ >job");
        see_turns(terminal.0.pid_in("job"), 2);
        assert!(!terminal.screen().contains("Stopped"));
        terminal.enter("suspend");
        terminal.shows("Stopped", 1);
        terminal.enter("echo in-${LEVEL:-outer}; fg");
        terminal.shows("in-outer", 1);
        terminal.enter("echo in-$LEVEL; exit 5");
        terminal.shows("in-inner", 1);
        terminal.enter("echo status-$?");
        terminal.shows("status-5", 1);
    }
}

#[test]
fn the_progress_line_leaves_nothing_among_the_jobs_output() {
    let _machine = share_machine();
    let Some(terminal) = Terminal::open(Sandbox::new(), "signal", BASH) else { return };
    terminal.tmux(&["resize-window", "-x", "100", "-y", "12"]);
    let job = "for n in $(seq 30); do printf line; sleep 0.02; echo $n; done; until [ -e go ]; do sleep 0.05; done";
    terminal.0.write("jobs", format!("false\nsleep 0.5\n{job}\ntrue"));
    terminal.enter("$C run -j1 --file jobs; seq 101 130");
    terminal.shows("2 of 4 done, 1 failed, about", 1);
    terminal.shows("line30", 1);
    terminal.0.write("go", "");
    terminal.shows("130", 1);
    let all = terminal.tmux(&["capture-pane", "-p", "-S", "-"]);
    let lines: String = (1..=30).map(|n| format!("line{n}\n")).collect();
    assert!(
        all.contains(&(lines + "consolidator: finished")) && !all.contains("of 4 done"),
        "{all}"
    );
    assert_eq!(terminal.tmux(&["display", "-p", "#{scroll_region_lower}"]), "11\n");
}

#[test]
fn a_job_keeps_the_terminal_and_a_killed_run_gives_its_row_back() {
    let _machine = share_machine();
    let Some(terminal) = Terminal::open(Sandbox::new(), "signal", BASH) else { return };
    let last_row = || terminal.tmux(&["display", "-p", "#{scroll_region_lower}"]);
    terminal.enter("$C run '[ -t 1 -a -t 2 ] && ps -o ppid= $PPID >launcher; sleep 600' true");
    let launcher = terminal.0.pid_in("launcher");
    until("the row to be taken", || last_row() == "98\n");
    kill(launcher, Signal::SIGKILL);
    until("the row to be given back", || last_row() == "99\n");
}

#[test]
fn a_job_that_stops_for_the_terminal_is_reported_whatever_wraps_it() {
    let _machine = share_machine();
    for job in ["cat /dev/tty", "timeout 600 cat /dev/tty; :", "timeout 600 stty -F /dev/tty -echo"]
    {
        let Some(terminal) = Terminal::open(Sandbox::new(), "signal", BASH) else { return };
        terminal.enter(&format!("$C off; $C run '{job}'"));
        terminal.shows("has stopped to use the terminal", 1);
    }
}

#[test]
fn top_scrolls_to_the_jobs_that_wait() {
    let _machine = share_machine();
    let Some(mut terminal) = Terminal::open(Sandbox::new(), "signal", BASH) else { return };
    terminal.tmux(&["resize-window", "-x", "100", "-y", "20"]);
    terminal.0.start("exec $C run -j1 'sleep 6{}' ::: $(seq 10 60)");
    terminal.enter("$C top");
    terminal.shows("waiting", 2);
    assert!(terminal.screen().contains("sleep 610") && !terminal.screen().contains("sleep 660"));
    terminal.tmux(&["send-keys", "End"]);
    terminal.shows("sleep 660", 1);
}

#[test]
fn a_foreground_gang_is_frozen_unnoticed_or_else_left_with_the_reason() {
    use crate::gangs::support::{auto, barrier, family, holding};
    let _machine = own_machine();
    for mut terminal in Terminal::each(BASH).filter(|_| crate::scheduling::can_run(false)) {
        let config = terminal.0.read("config.toml");
        terminal.0.write("config.toml", config.lines().next().unwrap());
        kill(terminal.0.status()["daemon_pid"].as_u64().unwrap() as u32, Signal::SIGHUP);
        terminal.enter(&format!("echo $$ >shell; {}", barrier("front")));
        let rival = family(&mut terminal.0, &[barrier("rival")]);
        terminal.0.ok(&format!("register rival --pid {rival}"));
        let [shell, front] = ["shell", "front"].map(|name| terminal.0.pid_in(name));
        auto(&mut terminal.0, shell);
        if config.contains("freezer") {
            terminal.press_in_pause("C-z", front);
            terminal.shows("Stopped", 1);
            terminal.enter("fg");
            see_turns(front, 2);
            assert_eq!(terminal.screen().matches("Stopped").count(), 1);
        } else {
            let status = terminal.0.status_when("the reason", |status| {
                !holding(&status["left_alone"], front).is_null()
            });
            assert!(status["left_alone"][0]["reason"].as_str().unwrap().contains("foreground job"));
            assert!(
                status["gangs"].as_array().unwrap().is_empty()
                    && !terminal.screen().contains("Stopped")
            );
        }
        terminal.tmux(&["send-keys", "C-c"]);
        until("the job to end", || !is_alive(front));
    }
}
