//! A job's processes, whatever process groups and sessions they have made, and signals to them all.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use api::base::tame_line;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid, getpgrp, getsid};
use procfs::process::{Process, Stat, Status};

/// How long a suspension waits, in all, for parents to stop before their children do.
const PARENT_PATIENCE: Duration = Duration::from_millis(200);
/// So many processes are named in a message.
const NAMED: usize = 3;

/// As they were when it was read, parents first.
pub struct Tree(pub Vec<Stat>);

fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).ok()?.stat().ok()
}

fn children(parent: &Stat) -> Vec<i32> {
    let tasks = Process::new(parent.pid).and_then(|process| process.tasks());
    let lists = tasks.into_iter().flatten().flatten().filter_map(|task| task.children().ok());
    lists.flatten().map(|pid| pid as i32).collect()
}

/// A job can have started a daemon while none was running. That is no part of the job.
fn is_daemon(stat: &Stat) -> bool {
    let arguments = || Process::new(stat.pid).and_then(|process| process.cmdline());
    stat.session == stat.pid
        && stat.comm == "consolidator"
        && arguments().is_ok_and(|words| words.get(1).is_some_and(|word| word == "daemon"))
}

fn has(process: &Stat, signal: Signal, mask: fn(Status) -> u64) -> bool {
    let status = Process::new(process.pid).and_then(|process| process.status());
    status.is_ok_and(|status| mask(status) >> (signal as i32 - 1) & 1 == 1)
}

pub fn ignores(process: &Stat, signal: Signal) -> bool {
    has(process, signal, |status| status.sigign)
}

/// How many of its threads are on a CPU, or are waiting for one or for a disk.
pub fn busy_threads(process: &Stat) -> usize {
    let is_busy = |thread: &Stat| matches!(thread.state, 'R' | 'D');
    if process.num_threads == 1 {
        return usize::from(is_busy(process));
    }
    let tasks = Process::new(process.pid).and_then(|process| process.tasks());
    tasks
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|task| task.stat().ok())
        .filter(is_busy)
        .count()
}

/// It may have just ended, or have become another user's.
fn send(process: &Stat, signal: Signal) {
    let _ = kill(Pid::from_raw(process.pid), signal);
}

/// A process leaves the session in order to outlive the terminal, so a hang-up is not for it.
fn is_meant_for(process: &Stat, signal: Signal) -> bool {
    signal != Signal::SIGHUP || getsid(None).is_ok_and(|ours| ours.as_raw() == process.session)
}

impl Tree {
    /// This process and its live descendants.
    pub fn of(root: i32) -> Self {
        let (mut all, mut next) = (Vec::from_iter(stat(root)), 0);
        while let Some(parent) = all.get(next) {
            let found = children(parent).into_iter().filter_map(stat);
            all.extend(found.filter(|child| !is_daemon(child)));
            next += 1;
        }
        // One whose main thread has exited shows as a zombie too.
        all.retain(|process| process.state != 'Z' || process.num_threads > 1);
        Self(all)
    }

    /// The live descendants of a keeper.
    pub fn below(keeper: i32) -> Self {
        Self::of(keeper).only(|process| process.pid != keeper)
    }

    pub fn only(mut self, wanted: impl Fn(&Stat) -> bool) -> Self {
        self.0.retain(wanted);
        self
    }

    /// Those that can be expected to act on this signal.
    pub fn heeding(self, signal: Signal) -> Self {
        self.only(|process| is_meant_for(process, signal) && !ignores(process, signal))
    }

    /// Whether one has been stopped for using the terminal from the background. The kernel shows the
    /// signal in the place of an exit status.
    pub fn waits_for_terminal(&self) -> bool {
        let is_for_terminal =
            |process: &Stat| matches!(process.exit_code, Some(libc::SIGTTIN | libc::SIGTTOU));
        self.0.iter().any(|process| process.state == 'T' && is_for_terminal(process))
    }

    /// The first few, for a message.
    pub fn names(&self) -> String {
        let name = |process: &Stat| format!("{} (pid {})", tame_line(&process.comm), process.pid);
        let mut names: Vec<String> = self.0.iter().take(NAMED).map(name).collect();
        names.extend((self.0.len() > NAMED).then(|| format!("{} more", self.0.len() - NAMED)));
        names.join(", ")
    }

    fn parent(&self, process: &Stat) -> Option<&Stat> {
        self.0.iter().find(|other| other.pid == process.ppid)
    }

    /// A launcher such as `mpirun` passes the user's own signals on, and they must not arrive twice.
    fn gets_it_from_above(&self, process: &Stat, signal: Signal) -> bool {
        let mut above = std::iter::successors(self.parent(process), |up| self.parent(up));
        [Signal::SIGUSR1, Signal::SIGUSR2].contains(&signal)
            && above.any(|up| up.pgrp != process.pgrp && has(up, signal, |status| status.sigcgt))
    }

    /// Signals each process once, parents first. A process group of the job's own is signalled as a
    /// whole, which also reaches the children that were born since the tree was read.
    pub fn signal(&self, signal: Signal) {
        let mut signalled = BTreeSet::new();
        let targets = self.0.iter().filter(|process| is_meant_for(process, signal));
        for process in targets.filter(|process| !self.gets_it_from_above(process, signal)) {
            // It may have moved since.
            let Ok(group) = getpgid(Some(Pid::from_raw(process.pid))) else { continue };
            let is_led = self.0.iter().any(|leader| leader.pid == group.as_raw());
            match is_led && group != getpgrp() {
                true if signalled.insert(group) => _ = killpg(group, signal),
                true => {}
                false => send(process, signal),
            }
        }
    }

    /// Sends SIGTSTP to the process group `front`, as a terminal would. The other processes are
    /// stopped once their parents have, so that no parent sees it. One with a terminal of its own is
    /// left running, since a wrapper such as `script` would never recover from the notice.
    pub fn suspend(&self, front: i32) {
        match self.0.iter().any(|leader| leader.pid == front) {
            true => _ = killpg(Pid::from_raw(front), Signal::SIGTSTP),
            false => {
                self.0.iter().filter(|p| p.pgrp == front).for_each(|p| send(p, Signal::SIGTSTP))
            }
        }
        let began = Instant::now();
        let is_halted = |parent: &Stat| loop {
            match stat(parent.pid).is_none_or(|now| now.state == 'T') {
                false if began.elapsed() < PARENT_PATIENCE => {
                    std::thread::sleep(PARENT_PATIENCE / 200)
                }
                halted => break halted,
            }
        };
        for process in self.0.iter().filter(|process| process.pgrp != front) {
            let has_own_terminal = process.session == process.pid && process.tty_nr != 0;
            if !has_own_terminal && self.parent(process).is_none_or(is_halted) {
                send(process, Signal::SIGSTOP);
            }
        }
    }

    /// Resumes them all, children first.
    pub fn resume(&self) {
        self.0.iter().rev().for_each(|process| send(process, Signal::SIGCONT));
    }

    /// Signals them, and resumes those that are stopped, so that they can act on it.
    pub fn end_with(self, signal: Signal) {
        self.signal(signal);
        self.only(|process| matches!(process.state, 'T' | 'Z')).resume();
    }
}
