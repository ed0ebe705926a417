//! `doctor`: tries each source and control, and says what to do about those that fail.

use std::fmt::Display;

use pmu::{Energy, Sampler, Scope};
use serde::Serialize;

use crate::cli::Format;
use crate::client::Client;
use crate::config::Config;
use crate::output::{report, table, tame};
use crate::{proc_root, row, runtime, sys_root};

#[derive(Serialize)]
struct Check {
    name: &'static str,
    /// `active` or `unavailable`.
    state: &'static str,
    /// What it gives; or the reason and the remedy.
    detail: String,
}

#[derive(Serialize)]
struct Checks {
    checks: Vec<Check>,
}

fn check(name: &'static str, outcome: Result<impl Display, impl Display>, without: &str) -> Check {
    match outcome {
        Ok(detail) => Check { name, state: "active", detail: detail.to_string() },
        Err(error) => Check { name, state: "unavailable", detail: format!("{error:#}. {without}") },
    }
}

pub fn main(format: Format) -> anyhow::Result<()> {
    let (cpus, capacity) = host::cpus(proc_root())?;
    let sampler = Sampler::open(proc_root(), &cpus, Config::default().sample_period);
    let sampler = sampler.map(|sampler| match sampler.scope() {
        Scope::Cpus => "samples every CPU",
        Scope::Threads => {
            "samples each group's busiest threads; CAP_PERFMON would add short processes"
        }
    });
    let (freezer, forks) = host::controls(proc_root());
    let pidfd = host::Process::open(std::process::id() as i32);
    let file = |name: &str| {
        let path = proc_root().join("thread-self").join(name);
        std::fs::read(&path)
            .map(|_| format!("from {}", path.display()))
            .map_err(|e| format!("{}: {e}", path.display()))
    };
    let dir = runtime::dir();
    let checks = vec![
        Check {
            name: "machine",
            state: "active",
            detail: format!("CPUs {cpus}, of which {} may be used", capacity.0),
        },
        check(
            "cpu meter",
            file("schedstat"),
            "Contention cannot be seen; use a kernel with CONFIG_SCHED_INFO",
        ),
        check(
            "profile meter",
            sampler,
            "Jobs that fill their CPUs take turns, and the gain is unmeasured",
        ),
        check(
            "energy",
            Energy::open(sys_root()).map(|energy| format!("RAPL, from {}", energy.source())),
            "The score is per second instead; run on bare metal, as root, for joules",
        ),
        check(
            "signal gate",
            pidfd.map(|_| "SIGSTOP and SIGCONT through pidfds"),
            "It needs Linux 5.3 or later",
        ),
        check(
            "freezer gate",
            freezer.map(|()| "cgroup v2"),
            "Signals are used; run as root, or log in where systemd gives you a user manager",
        ),
        check(
            "process tree",
            file("children"),
            "Existing children are missed; use a kernel with CONFIG_PROC_CHILDREN",
        ),
        check(
            "fork events",
            forks.map(|()| "from the process connector"),
            "A registered process's quick double fork can escape; `run` and `exec` have no such gap",
        ),
        check(
            "undo log",
            runtime::create(&dir).map(|()| format!("in {}", dir.display())),
            "Nothing is paused without it",
        ),
        check(
            "daemon",
            Client::existing().map(|client| format!("answers in {}", client.dir.display())),
            "That is normal when no job is running",
        ),
    ];
    report(format, &Checks { checks }, |all| {
        table(all.checks.iter().map(|check| row![check.name, check.state, tame(&check.detail)]))
    })
}
