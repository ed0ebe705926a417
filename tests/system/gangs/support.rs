//! Jobs that contend for the same two CPUs, however many the machine has.

use serde_json::Value;

use crate::sandbox::*;

/// Begins a command that is held to two CPUs.
pub fn on_two() -> String {
    let two: types::CpuSet = host::cpus("/proc".as_ref()).unwrap().0.iter().take(2).collect();
    format!("taskset -c {two}")
}

/// A barrier job that never ends, and writes its PID to the file `name`.
pub fn barrier(name: &str) -> String {
    format!("sh -c 'echo $$ >{name}; exec {} $C workload 2 1000000000'", on_two())
}

/// The program `wide.py`, which writes its PID to the file `kind`.
pub fn wide(sandbox: &Sandbox, kind: &str) -> String {
    sandbox.write("wide.py", include_str!("../../programs/wide.py"));
    format!("{} /usr/bin/python3 wide.py {kind}", on_two())
}

/// Starts these commands under one idle parent, and returns that.
pub fn family(sandbox: &mut Sandbox, commands: &[String]) -> u32 {
    sandbox.start(&format!("{} & wait", commands.join(" & ")))
}

/// Starts `auto` for a process's descendants. Its lines go to the file `lines`.
pub fn auto(sandbox: &mut Sandbox, below: u32) -> u32 {
    auto_with(sandbox, below, "")
}

pub fn auto_with(sandbox: &mut Sandbox, below: u32, flags: &str) -> u32 {
    sandbox.start(&format!("exec $C auto --below {below} {flags} >lines"))
}

/// The entry of a list of gangs that has this process.
pub fn holding(list: &Value, pid: u32) -> &Value {
    let has = |gang: &&Value| gang["pids"].as_array().unwrap().contains(&pid.into());
    list.as_array().into_iter().flatten().find(has).unwrap_or(&Value::Null)
}

/// Waits for these processes to be in gangs.
#[track_caller]
pub fn found(sandbox: &Sandbox, pids: &[u32]) -> Value {
    sandbox.status_when("the gangs", |status| {
        pids.iter().all(|pid| !holding(&status["gangs"], *pid).is_null())
    })
}
