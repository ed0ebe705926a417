//! `doctor`: tries each source and control, and says what to do about those that fail.

use std::fmt::Display;
use std::path::Path;

use pmu::{Core, Description, Energy, Sampler, Scope};
use serde::Serialize;

use crate::base::input::bad;
use crate::base::output::{Format, report, row, table, tame, warn};
use crate::base::paths::{proc_root, sys_root};
use crate::base::runtime;
use crate::base::sink::{self, Sink};
use crate::client::connection::Client;
use crate::formats::config::Config;

#[derive(Serialize)]
struct Check {
    name: String,
    /// `active` or `unavailable`; in the self-test, `passed`, `failed` or `skipped`.
    state: &'static str,
    /// What it gives; or the reason and the remedy.
    detail: String,
}

#[derive(Serialize)]
struct Checks {
    checks: Vec<Check>,
}

fn check(name: &str, outcome: Result<impl Display, impl Display>, without: &str) -> Check {
    let name = name.to_owned();
    match outcome {
        Ok(detail) => Check { name, state: "active", detail: detail.to_string() },
        Err(error) => Check { name, state: "unavailable", detail: format!("{error:#}. {without}") },
    }
}

pub fn main(format: Format) -> anyhow::Result<()> {
    let (cpus, capacity) = host::cpus(proc_root())?;
    let description = Description::read(proc_root(), sys_root());
    let cores = Core::all(&description);
    let sampler = Sampler::open(proc_root(), &cpus, Config::default().sample_period, &cores);
    let tables = cores.iter().map(Core::summary).collect::<Vec<_>>().join("; ");
    let counters = match &sampler {
        Ok(sampler) if sampler.has_counters() => {
            Ok(format!("{tables}; paced by {}", sampler.paced_by()))
        }
        _ if cores.is_empty() => {
            Err("there is no core PMU; most virtual machines have none".into())
        }
        _ => Err(format!("the events of {tables} cannot be opened; grant CAP_PERFMON")),
    };
    let sampler = sampler.map(|sampler| match sampler.scope() {
        Scope::Cpus => "samples every CPU",
        Scope::Groups => "samples each group's cgroup, or its busiest threads",
        _ => "samples each group's busiest threads; CAP_PERFMON would add short processes",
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
    let mut checks = vec![
        Check {
            name: "machine".into(),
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
            "counters",
            counters,
            "Fights over caches are seen only in jobs that have a progress file",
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
            "shim",
            shim::Shim::open().and_then(|shim| shim.info()).map(|info| {
                format!("version {}; it sends the signals, and lifts them if we die", info.version)
            }),
            "It is optional; docs/shim.md says what it adds",
        ),
        check(
            "cache ways",
            host::cache_ways(sys_root()).map(|ways| format!("{ways}, by resctrl")),
            "Services are protected by cores and caps alone",
        ),
        check(
            "core scheduling",
            host::core_scheduling().map(|()| "secure groups get cookies"),
            "With SMT, an unregistered process could share a secure group's core",
        ),
        check(
            "detector",
            pmu::CacheWatch::open(&description, &cpus, engine::Detection::default().least_window)
                .map(|_| "its events can be counted; `calibrate` gives its thresholds"),
            "No side channel is looked for",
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
    checks.extend(mitigations());
    show(format, checks)
}

/// The kernel's own word on each flaw that this CPU has.
fn mitigations() -> Vec<Check> {
    let files = std::fs::read_dir(sys_root().join("devices/system/cpu/vulnerabilities"));
    let mut files: Vec<_> = files.into_iter().flatten().flatten().collect();
    files.sort_by_key(|file| file.file_name());
    let each = files.iter().filter_map(|file| {
        let state = std::fs::read_to_string(file.path()).ok()?.trim().to_owned();
        let outcome = if state.contains("Mitigation") { Ok(&state) } else { Err(&state) };
        let name = format!("mitigation of {}", file.file_name().display());
        (state != "Not affected")
            .then(|| check(&name, outcome, "See the boot options and the microcode"))
    });
    each.collect()
}

fn show(format: Format, checks: Vec<Check>) -> anyhow::Result<()> {
    report(format, &Checks { checks }, |all| {
        table(all.checks.iter().map(|check| row![check.name, check.state, tame(&check.detail)]))
    })
}

pub fn self_test(format: Format) -> anyhow::Result<()> {
    let cpus = host::cpus(proc_root())?.0;
    let verdicts = pmu::self_test(proc_root(), sys_root(), &cpus, std::process::id());
    let failed = verdicts.iter().filter(|verdict| verdict.state == "failed").count();
    show(
        format,
        verdicts
            .into_iter()
            .map(|v| Check { name: v.name.into(), state: v.state, detail: v.detail })
            .collect(),
    )?;
    anyhow::ensure!(
        failed == 0,
        "{failed} checks failed; if the machine was idle, report that with `doctor --bundle`"
    );
    Ok(())
}

pub fn bundle(file: &Path) -> anyhow::Result<()> {
    let text = serde_json::to_string_pretty(&Description::read(proc_root(), sys_root()))?;
    Sink::open(file, "bundle", sink::PUBLIC)?
        .write(&text)
        .map_err(|error| bad(format!("cannot write {}: {error}", file.display())))?;
    warn(format!("saved {}", file.display()));
    Ok(())
}
