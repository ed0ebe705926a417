//! The guest, with the package installed and the service fresh for each test.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::sandbox::*;

pub const CONFIG: &str = "/etc/consolidator/consolidator.toml";
pub const INSTALLED: &str = "/usr/bin/consolidator";
/// Uses a little CPU, so that it can be seen to run.
pub const TICKING: &str = "while :; do sleep 0.2; done";

/// Emulation can stall the daemon for seconds, which under the usual limit would pass for a hang.
pub const UNHURRIED: &str = "max_pause = '10s'\n";

pub fn try_sh(script: &str) -> Output {
    Command::new("sh").args(["-ec", script]).output().unwrap()
}

#[track_caller]
pub fn sh(script: &str) -> String {
    let output = try_sh(script);
    assert!(output.status.success(), "{script}: {}{}", stdout(&output), stderr(&output));
    stdout(&output).trim().into()
}

pub fn property(unit: &str, name: &str) -> String {
    sh(&format!("systemctl show --value -p {name} {unit}"))
}

pub fn main_pid(unit: &str) -> u32 {
    property(unit, "MainPID").parse().unwrap()
}

/// Starts a script as the service `job-NAME`, and returns its PID.
pub fn service(name: &str, script: &str) -> u32 {
    sh(&format!(
        "systemd-run --quiet --collect --service-type exec --unit job-{name} sh -c '{script}'"
    ));
    main_pid(&format!("job-{name}"))
}

/// Waits for a process to use some CPU time.
#[track_caller]
pub fn see_it_run(pid: u32) {
    let ran =
        || procfs::process::Process::new(pid as i32).unwrap().schedstat().unwrap().sum_exec_runtime;
    let before = ran();
    until("the job to run", || ran() > before + 1_000_000 && !is_paused(pid));
}

/// Null if the service does not answer.
pub fn status() -> Value {
    ask_at(
        "/run/consolidator/socket".as_ref(),
        &json!({"version": 1, "request": "status"}).to_string(),
    )["ok"]
        .take()
}

#[track_caller]
pub fn pid_of(name: &str) -> u32 {
    find(&format!("a process in {name}"), || pids(&status(), name).first().copied())
}

/// Every cgroup but the service's own, with the settings that a scheduler could have touched.
pub fn settings() -> BTreeMap<PathBuf, String> {
    let (mut found, mut dirs) = (BTreeMap::new(), vec![PathBuf::from("/sys/fs/cgroup")]);
    while let Some(dir) = dirs.pop() {
        for path in fs::read_dir(&dir).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let files =
                ["cgroup.freeze", "cgroup.subtree_control", "cpu.max", "cpu.weight", "cpuset.cpus"];
            if path.is_dir() && !path.ends_with("consolidator.service") {
                dirs.push(path);
            } else if files.iter().any(|file| path.ends_with(file)) {
                found.insert(path.clone(), fs::read_to_string(path).unwrap_or_default());
            }
        }
    }
    let perf = Path::new("/proc/sys/kernel/perf_event_paranoid");
    found.insert(perf.into(), fs::read_to_string(perf).unwrap());
    found
}

pub struct Machine;

impl Machine {
    /// Installs the package if need be, with the service stopped, and returns the program.
    pub fn install() -> &'static str {
        assert!(in_guest(), "these tests change the machine; start them with tests/guest/run");
        if !Path::new(INSTALLED).exists() {
            sh("dpkg -i /payload/consolidator.deb; systemctl stop consolidator");
            // The tests restart it more often than systemd would allow.
            sh("mkdir -p /run/systemd/system/consolidator.service.d; cd /run/systemd/system/consolidator.service.d
                printf '[Unit]\nStartLimitIntervalSec=0\n' >often.conf; systemctl daemon-reload");
        }
        INSTALLED
    }

    /// The service runs with this config.
    pub fn with(config: &str) -> Self {
        Self::install();
        fs::write(CONFIG, config).unwrap();
        sh("systemctl start consolidator");
        Self
    }

    /// The slots take turns behind the gates that stop them, and each pause is long enough to act in.
    pub fn taking_turns(slots: &str) -> Self {
        Self::with(&format!(
            "gate = 'auto'\n[scheduler]\nschedule = {slots}\ngrace = '0s'\ngamma = '1500ms'\n{UNHURRIED}"
        ))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}\n{}", status(), stdout(&try_sh("journalctl -n 30 --no-pager")));
        }
        try_sh(
            "set +e; systemctl stop consolidator 'job-*' 'consolidator-job-*'
             rm -f /run/consolidator/*.json /var/lib/consolidator/*",
        );
    }
}

/// The shim, loaded. It must unload, and leave the kernel nothing to complain of.
pub struct Module;

impl Module {
    pub const LOAD: &str = "busybox insmod /payload/consolidator_shim.ko";
    pub const UNLOAD: &str = "busybox rmmod consolidator_shim";

    pub fn load() -> Self {
        assert!(in_guest(), "these tests change the machine; start them with tests/guest/run");
        sh(&format!("dmesg --clear; {}", Self::LOAD));
        Self
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        until("the shim to unload", || try_sh(Self::UNLOAD).status.success());
        let log = sh("dmesg --level emerg,alert,crit,err,warn");
        let expected =
            ["taints kernel", "tainting kernel", "hrtimer: interrupt took", "clocksource", "TSC"];
        let news = log.lines().any(|line| !expected.iter().any(|text| line.contains(text)));
        assert!(!news || std::thread::panicking(), "{log}");
    }
}

pub fn in_guest() -> bool {
    std::env::var_os("CONSOLIDATOR_TESTS_IN_GUEST").is_some()
}
