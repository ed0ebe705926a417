//! What the tests of jobs share.

use crate::sandbox::*;

/// Groups `job1` and `b` take quick turns with `a`, which is idle. Returns the daemon.
pub fn take_turns(sandbox: &mut Sandbox, gate: &str, turn: &str) -> u32 {
    let settings = format!("schedule = [['a'], ['b', 'job1']]\ngrace = '0s'\ngamma = '{turn}'");
    let daemon = sandbox.daemon(gate, &settings);
    sandbox.job("a", IDLE);
    daemon
}

pub fn has(program: &str) -> bool {
    let found = Sandbox::new().shell(&format!("command -v {program}")).output().unwrap();
    if !found.status.success() {
        skip(format!("{program} is not installed"));
    }
    found.status.success()
}

pub fn parent(pid: u32) -> u32 {
    procfs::process::Process::new(pid as i32).unwrap().stat().unwrap().ppid as u32
}

/// The sandbox's processes that have this name.
pub fn named(sandbox: &Sandbox, name: &str) -> Vec<u32> {
    let is_it = |pid: &u32| {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        line.split(|&byte| byte == 0).next() == Some(name.as_bytes())
    };
    sandbox.processes().into_iter().filter(is_it).collect()
}

pub fn write_program(sandbox: &Sandbox, name: &str, text: &str) {
    // By another process: a descriptor of ours could leak into a fork and make the file busy.
    let mut shell = sandbox.shell("printf '%s\\n' \"$1\" >\"$0\" && chmod +x \"$0\"");
    assert!(shell.args([name, text]).status().unwrap().success());
}

/// Starts a command in a process group of its own, under a parent in the same session, as a shell at a
/// terminal does. Returns that parent, which ends as the command does, and the command.
pub fn start_controlled(sandbox: &mut Sandbox, command: &str) -> (u32, u32) {
    let shell = r#"exec perl -e 'unless ($p = fork) { setpgrp; exec @ARGV } open F, ">launcher"; print F $p;
        close F; waitpid $p, 0; $s = $? & 127 ? 128 + ($? & 127) : $? >> 8; exit $s'"#;
    (sandbox.start(&format!("{shell} {command}")), sandbox.pid_in("launcher"))
}

pub fn compile(sandbox: &Sandbox, program: &str) {
    let source = format!("{}/../../tests/programs/{program}.c", env!("CARGO_MANIFEST_DIR"));
    let built = sandbox.command("gcc").args(["-pthread", &source, "-o", program]).output().unwrap();
    assert!(built.status.success(), "{}", stderr(&built));
}
