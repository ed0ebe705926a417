//! A runtime directory of its own for each test, and the clearing away of all that it started.

#[path = "cgroups.rs"]
mod cgroups;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub use cgroups::*;
pub use nix::sys::signal::Signal;
pub use skips::{skip, skip_for_hardware};

pub const BINARY: &str = env!("CARGO_BIN_EXE_consolidator");
pub const NOBODY: u32 = 65534;
/// Jobs that use no CPU, and all that they can get.
pub const IDLE: &str = "exec sleep 600";
pub const BUSY: &str = "while :; do :; done";
/// Groups `a` and `b` take quick turns from the moment that both are registered.
pub const TURNS: &str = "schedule = [['a'], ['b']]\ngrace = '0s'\ngamma = '60ms'\n";
const PATIENCE: Duration = Duration::from_secs(60);

/// Tests that judge CPU time need the machine to themselves.
static MACHINE: RwLock<()> = RwLock::new(());

pub fn share_machine() -> RwLockReadGuard<'static, ()> {
    MACHINE.read().unwrap_or_else(|poisoned| poisoned.into_inner())
}

pub fn own_machine() -> RwLockWriteGuard<'static, ()> {
    MACHINE.write().unwrap_or_else(|poisoned| poisoned.into_inner())
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Prints past the capture of test output.
pub fn note(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// With the priority gate, which holds only threads that are busy.
pub fn all_gates() -> Vec<&'static str> {
    gates().into_iter().chain(has_priority_gate().then_some("priority")).collect()
}

/// The gates that work here, of those that stop a job.
pub fn gates() -> Vec<&'static str> {
    match host::controls("/proc".as_ref()).0 {
        Ok(()) => vec!["signal", "freezer"],
        Err(error) => {
            skip(format!("the freezer: {error}"));
            vec!["signal"]
        }
    }
}

/// Whether Perl has its fine clocks, which Debian's smallest installation leaves out.
pub fn has_perl_clocks() -> bool {
    let tried = Command::new("perl").args(["-MTime::HiRes", "-e1"]).output();
    let has = tried.is_ok_and(|output| output.status.success());
    if !has {
        skip("perl and its Time::HiRes are not installed");
    }
    has
}

#[track_caller]
pub fn within<T>(limit: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        let late = began.elapsed() > limit;
        if let Some(found) = look() {
            return found;
        }
        assert!(!late, "waited {limit:?} for {what}");
        std::thread::sleep(
            (began.elapsed() / 50).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
}

#[track_caller]
pub fn find<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    within(PATIENCE, what, look)
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    find(what, || holds().then_some(()));
}

#[track_caller]
pub fn kill(pid: u32, signal: Signal) {
    // systemd gives 0 for a unit with no process, and to kill(2) that means the tests themselves.
    assert_ne!(pid, 0, "there is no process to signal");
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn state(pid: u32) -> Option<char> {
    Some(procfs::process::Process::new(pid as i32).ok()?.stat().ok()?.state)
}

pub fn is_alive(pid: u32) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

/// Where its first thread may run.
pub fn allowed(pid: u32) -> types::CpuSet {
    let mask =
        rustix::thread::sched_getaffinity(rustix::process::Pid::from_raw(pid as i32)).unwrap();
    (0..rustix::thread::CpuSet::MAX_CPU)
        .filter(|cpu| mask.is_set(*cpu))
        .map(|cpu| cpu as u32)
        .collect()
}

/// Of one thread, by the scheduler's own count.
pub fn cpu_seconds(tid: u32) -> f64 {
    procfs::process::Process::new(tid as i32).unwrap().schedstat().unwrap().sum_exec_runtime as f64
        / 1e9
}

/// By any gate, as the kernel has it.
pub fn is_paused(pid: u32) -> bool {
    let freeze = || fs::read_to_string(cgroup(pid)?.join("cgroup.freeze")).ok();
    state(pid) == Some('T') || freeze().is_some_and(|value| value == "1\n") || is_held(pid)
}

/// Waits for a process to be paused and resumed this many times.
#[track_caller]
pub fn see_turns(pid: u32, turns: u32) {
    for _ in 0..turns {
        until("a pause", || is_paused(pid));
        until("a turn", || !is_paused(pid));
    }
}

/// Stops a daemon at a moment when `paused` holds, as it then goes on doing.
#[track_caller]
pub fn stop_in_a_pause(daemon: u32, paused: impl Fn() -> bool) {
    until("the daemon to stop in a pause", || {
        kill(daemon, Signal::SIGCONT);
        until("a pause", &paused);
        kill(daemon, Signal::SIGSTOP);
        until("the daemon to stop", || state(daemon) == Some('T'));
        paused()
    });
}

fn send_to(socket: &Path, line: &str) -> Option<BufReader<UnixStream>> {
    let mut stream = UnixStream::connect(socket).ok()?;
    // The daemon may refuse a long line before it has all been sent.
    let _ = stream.write_all(format!("{line}\n").as_bytes());
    Some(BufReader::new(stream))
}

/// Null if nothing answers.
pub fn ask_at(socket: &Path, line: &str) -> Value {
    let answer = send_to(socket, line).and_then(|stream| stream.lines().next()?.ok());
    answer.map_or(Value::Null, |line| serde_json::from_str(&line).unwrap())
}

pub fn stdout(output: &Output) -> String {
    String::from_utf8_lossy(&output.stdout).into()
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

pub fn group<'a>(status: &'a Value, name: &str) -> &'a Value {
    let mut groups = status["groups"].as_array().into_iter().flatten();
    groups.find(|group| group["name"] == name).unwrap_or(&Value::Null)
}

pub fn pids(status: &Value, name: &str) -> Vec<u32> {
    serde_json::from_value(group(status, name)["pids"].clone()).unwrap_or_default()
}

pub struct Sandbox {
    dir: TempDir,
    pub binary: PathBuf,
    uid: Option<u32>,
    children: Vec<Child>,
}

impl Sandbox {
    pub fn new() -> Self {
        Self {
            dir: TempDir::new().unwrap(),
            binary: BINARY.into(),
            uid: None,
            children: Vec::new(),
        }
    }

    /// Any user may enter it and run its binary.
    pub fn public() -> Self {
        Self::public_with(BINARY)
    }

    fn public_with(binary: &str) -> Self {
        let mut sandbox = Self::new();
        sandbox.binary = sandbox.copy(binary, "consolidator");
        fs::set_permissions(sandbox.dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        sandbox
    }

    /// Copies a program into it.
    pub fn copy(&self, program: &str, name: &str) -> PathBuf {
        // By another process: a descriptor of ours could leak into a fork and make the copy busy.
        assert!(Command::new("cp").arg(program).arg(self.path(name)).status().unwrap().success());
        self.path(name)
    }

    /// Its commands run without root, even if the tests have it.
    pub fn ordinary() -> Self {
        if is_root() { Self::ordinary_with(BINARY) } else { Self::new() }
    }

    /// The same with another build. The tests must have root.
    pub fn ordinary_with(binary: &str) -> Self {
        let mut sandbox = Self::public_with(binary);
        std::os::unix::fs::chown(sandbox.dir.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        sandbox.uid = Some(NOBODY);
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Waits for a job to write its PID to this file.
    #[track_caller]
    pub fn pid_in(&self, name: &str) -> u32 {
        find(name, || self.read(name).trim().parse().ok())
    }

    /// In a session of its own, so that no terminal of the developer's is involved.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir.path()).stdin(Stdio::null());
        command
            .env("CONSOLIDATOR_RUNTIME_DIR", self.path("runtime"))
            .env("C", &self.binary)
            .env("HOME", self.dir.path())
            .env("XDG_CACHE_HOME", self.path(".cache"))
            .env("SHELL", "/bin/sh")
            .env_remove("XDG_CONFIG_HOME");
        // The tests may themselves be run by a service.
        command.env_remove("NOTIFY_SOCKET").env_remove("STATE_DIRECTORY");
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        // SAFETY: both calls are async-signal-safe, and no handler is installed.
        unsafe {
            command.pre_exec(|| {
                // `nohup` and a script's `&` leave these ignored.
                for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(rustix::process::setsid().map(drop)?)
            })
        };
        command
    }

    /// A shell command, in which `$C` is the binary.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("/bin/sh");
        command.args(["-c", script]);
        command
    }

    pub fn adopt(&mut self, command: &mut Command) -> u32 {
        self.children.push(command.spawn().unwrap());
        self.children.last().unwrap().id()
    }

    /// Starts a script, with its output in the files `out` and `err`.
    pub fn start(&mut self, script: &str) -> u32 {
        self.adopt(&mut self.shell(&format!("exec >>out 2>>err; {script}")))
    }

    #[track_caller]
    pub fn wait(&mut self, pid: u32) -> std::process::ExitStatus {
        let child = self.children.iter_mut().find(|child| child.id() == pid).unwrap();
        find("a process to end", || child.try_wait().unwrap())
    }

    /// Runs the binary with arguments as a shell reads them.
    pub fn cli(&self, arguments: &str) -> Output {
        self.shell(&format!("exec $C {arguments}")).output().unwrap()
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> Output {
        let output = self.cli(arguments);
        assert!(output.status.success(), "{arguments}: {}", stderr(&output));
        output
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_slice(&self.ok(&format!("{arguments} --json")).stdout).unwrap()
    }

    #[track_caller]
    pub fn refuses(&self, arguments: &str, cause: &str) {
        let output = self.cli(arguments);
        assert_eq!(output.status.code(), Some(2), "{arguments}: {}", stderr(&output));
        assert!(stderr(&output).contains(cause), "{arguments}: {}", stderr(&output));
        assert_eq!(stdout(&output), "");
    }

    /// Starts a daemon with these `[scheduler]` settings.
    pub fn daemon(&mut self, gate: &str, settings: &str) -> u32 {
        self.write("config.toml", format!("gate = '{gate}'\n[scheduler]\n{settings}"));
        self.daemon_again()
    }

    /// Starts a daemon with `config.toml` as it is.
    pub fn daemon_again(&mut self) -> u32 {
        let pid = self.start("exec $C daemon --config config.toml");
        until("the daemon", || self.status()["daemon_pid"] == pid);
        pid
    }

    /// Sends a line to the daemon, and does not wait for the answer.
    pub fn send(&self, line: &str) -> Option<BufReader<UnixStream>> {
        send_to(&self.path("runtime/socket"), line)
    }

    pub fn ask(&self, line: &str) -> Value {
        ask_at(&self.path("runtime/socket"), line)
    }

    /// Null if no daemon answers.
    pub fn status(&self) -> Value {
        self.ask(&json!({"version": 1, "request": "status"}).to_string())["ok"].take()
    }

    /// Waits for a status that passes a test.
    #[track_caller]
    pub fn status_when(&self, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        let began = Instant::now();
        loop {
            let status = self.status();
            if test(&status) {
                return status;
            }
            assert!(
                began.elapsed() < PATIENCE,
                "waited for {what}: {status:#}\n{}",
                self.read("err")
            );
            std::thread::sleep(Duration::from_millis(25));
        }
    }

    /// The same for a private daemon too.
    #[track_caller]
    pub fn any_status_when(&self, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        find(what, || serde_json::from_slice(&self.cli("status --json").stdout).ok().filter(&test))
    }

    /// Starts a script and registers it.
    pub fn job(&mut self, name: &str, script: &str) -> u32 {
        let pid = self.start(script);
        self.ok(&format!("register {name} --pid {pid}"));
        pid
    }

    /// Every live process that this sandbox started, or that one of those did.
    pub fn processes(&self) -> Vec<u32> {
        let mark = format!("CONSOLIDATOR_RUNTIME_DIR={}", self.path("").display());
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|e| e.ok()?.file_name().to_str()?.parse().ok());
        let ours = |pid: &u32| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|entry| entry.starts_with(mark.as_bytes()))
        };
        pids.filter(ours).collect()
    }

    pub fn end_processes(&mut self) {
        for child in &mut self.children {
            let _ = (child.kill(), child.wait());
        }
        until("the test's processes to end", || {
            let left = self.processes();
            let handles = left.iter().filter_map(|&pid| host::Process::open(pid as i32).ok());
            for process in handles {
                let _ = process.signal(rustix::process::Signal::KILL);
                process.ends_within(Duration::from_secs(1));
            }
            left.is_empty()
        });
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.end_processes();
        self.cli("restore");
    }
}
