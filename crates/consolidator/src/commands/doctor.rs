//! `doctor`: tries each source and control, and says what to do about those that fail.

use std::fmt::Display;
use std::path::Path;

use api::base::sink::{self, Sink};
use api::base::{Format, bad, print_report, proc_root, row, runtime, sys_root, table, tame, warn};
use api::client::Client;
use api::config::Config;
use fit::settings::{self, Mode};
use launch::fitting::environment::{self, Purpose};
use pmu::{Core, Description, Energy, Sampler, Scope};
use serde::Serialize;

/// More than a last-level cache holds.
const STREAMED_BYTES: usize = 512 << 20;

#[derive(Serialize)]
struct Check {
    name: String,
    /// `active` or `unavailable`; in the self-test, `passed`, `failed` or `skipped`.
    state: &'static str,
    /// What it gives; or the reason and the remedy.
    detail: String,
    /// The product is the worse for it, and the user can mend it.
    needs_action: bool,
}

impl Check {
    fn needed_if(self, needed: bool) -> Self {
        Self { needs_action: needed && self.state == "unavailable", ..self }
    }
}

#[derive(Serialize)]
struct Checks {
    verdict: String,
    checks: Vec<Check>,
}

fn check(name: &str, outcome: Result<impl Display, impl Display>, without: &str) -> Check {
    let (state, detail) = match outcome {
        Ok(detail) => ("active", detail.to_string()),
        Err(error) => ("unavailable", format!("{error:#}. {without}")),
    };
    Check { name: name.into(), state, detail, needs_action: false }
}

/// Has a shell start with the library, and say whether it is there.
fn try_library() -> anyhow::Result<()> {
    let variables = environment::variables(Mode::Calm, Purpose::Command)?;
    let script =
        "while read -r line; do case $line in *\"$0\"*) exit 0; esac; done </proc/$$/maps; exit 1";
    let mut shell = std::process::Command::new("/bin/sh");
    let output = shell.args(["-c", script, settings::LIBRARY]).envs(variables).output()?;
    anyhow::ensure!(output.status.success(), "/bin/sh did not load the library, which needs glibc");
    Ok(())
}

/// A quota below the number of CPUs, which most thread pools take no notice of.
fn quota(cpus: usize, capacity: f64) -> Option<Check> {
    let is_fitted = std::env::var_os(settings::BUDGET).is_some();
    let remedy = match is_fitted {
        true => "This shell is fitted, so its programs keep to that",
        false => {
            "Most thread pools start a thread for each CPU, and spend the quota on spinning; start them with `consolidator fit`"
        }
    };
    (capacity.round() < cpus as f64).then(|| Check {
        name: "CPU quota".into(),
        state: "active",
        detail: format!("it allows {capacity} of the {cpus} CPUs. {remedy}"),
        needs_action: !is_fitted,
    })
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
    let (dir, library) = (runtime::dir(), try_library());
    let is_calm_off = std::env::var_os(settings::CALM).is_some_and(|value| value == "off");
    let mut checks = vec![
        Check {
            name: "machine".into(),
            state: "active",
            detail: format!("CPUs {cpus}, of which {} may be used", capacity.0),
            needs_action: false,
        },
        check(
            "fit",
            library.as_ref().map(|()| "programs load the library that sizes their thread pools"),
            "Commands run as they are; see docs/fit.md",
        )
        .needed_if(true),
        check(
            "calming",
            match &library {
                Ok(()) if is_calm_off => Err(format!("{} is off", settings::CALM)),
                Ok(()) => Ok("the waiting threads of crowded jobs give up their CPUs"),
                Err(_) => Err("it needs the same library".into()),
            },
            "Jobs of `run` and `exec` go on spinning, unless they take turns",
        ),
        check(
            "cpu meter",
            file("schedstat"),
            "Contention cannot be seen; use a kernel with CONFIG_SCHED_INFO",
        )
        .needed_if(true),
        check(
            "profile meter",
            sampler,
            "Jobs that fill their CPUs take turns, and the gain is unmeasured",
        )
        .needed_if(true),
        check(
            "counters",
            counters,
            "Fights over caches are seen only in jobs that have a progress file",
        )
        .needed_if(!cores.is_empty()),
        check(
            "energy",
            Energy::open(sys_root()).map(|energy| format!("RAPL, from {}", energy.source())),
            "The score is per second instead; run on bare metal, as root, for joules",
        ),
        check(
            "priority gate",
            host::priority_gate(proc_root()).map(|()| "the CPU controller, which stops nothing"),
            "Jobs are calmed, and take no turns unless you ask for `--gate signal`; run as root, or log in under systemd 252 or later",
        ),
        check(
            "signal gate",
            pidfd.map(|_| "SIGSTOP and SIGCONT through pidfds"),
            "It needs Linux 5.3 or later",
        )
        .needed_if(true),
        check(
            "freezer gate",
            freezer.map(|()| "cgroup v2"),
            "`--gate auto` uses signals; run as root, or log in where systemd gives you a user manager",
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
            pmu::CacheWatch::open(
                &description,
                &cpus,
                scheduler::Detection::default().least_window,
            )
            .map(|_| "its events can be counted; `calibrate` gives its thresholds"),
            "No side channel is looked for",
        ),
        check(
            "process tree",
            file("children"),
            "Existing children are missed; use a kernel with CONFIG_PROC_CHILDREN",
        )
        .needed_if(true),
        check(
            "fork events",
            forks.map(|()| "from the process connector"),
            "A registered process's quick double fork can escape; `run` and `exec` have no such gap",
        ),
        check(
            "undo log",
            runtime::create(&dir).map(|()| format!("in {}", dir.display())),
            "Nothing is paused without it",
        )
        .needed_if(true),
        check(
            "daemon",
            Client::existing().map(|client| format!("answers in {}", client.dir.display())),
            "That is normal when no job is running",
        ),
    ];
    checks.extend(quota(cpus.len(), capacity.0));
    checks.extend(host::quirks(proc_root(), sys_root()).into_iter().map(|detail| Check {
        name: "CPU settings".into(),
        state: "unavailable",
        detail,
        needs_action: true,
    }));
    checks.extend(mitigations());
    show(format, verdict(&checks), checks)
}

fn verdict(checks: &[Check]) -> String {
    let lacks = |name| checks.iter().any(|check| check.name == name && check.needs_action);
    let first = match ["cpu meter", "signal gate", "undo log"].into_iter().any(lacks) {
        true => "This machine cannot schedule jobs yet.",
        false => "This machine can schedule jobs.",
    };
    match checks.iter().filter(|check| check.needs_action).count() {
        0 => format!("{first} Nothing needs action."),
        1 => format!("{first} One thing needs action."),
        count => format!("{first} {count} things need action."),
    }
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

fn section(check: &Check) -> usize {
    match check.state {
        _ if check.needs_action => 0,
        _ if check.name.starts_with("mitigation") => 3,
        "active" | "passed" => 1,
        _ => 2,
    }
}

fn show(format: Format, verdict: String, checks: Vec<Check>) -> anyhow::Result<()> {
    let titles = ["Needs action", "Working", "Absent, and not needed", "The CPU's known flaws"];
    print_report(format, &Checks { verdict, checks }, |all| {
        let sections = titles.iter().enumerate().filter_map(|(at, title)| {
            let checks = all.checks.iter().filter(|check| section(check) == at);
            let rows =
                table(checks.map(|check| row![check.name, check.state, tame(&check.detail)]));
            (!rows.is_empty()).then(|| format!("\n\n{title}:\n{rows}"))
        });
        all.verdict.clone() + &sections.collect::<String>()
    })
}

fn try_resctrl() -> Check {
    let stream = || drop(std::hint::black_box(vec![1_u8; STREAMED_BYTES]));
    let (state, detail) = match host::try_resctrl(sys_root(), stream) {
        Ok((held, figures)) => (if held { "passed" } else { "failed" }, figures),
        Err(reason) => ("skipped", reason),
    };
    Check {
        name: "resctrl confines a thread".into(),
        state,
        detail,
        needs_action: state == "failed",
    }
}

pub fn self_test(format: Format) -> anyhow::Result<()> {
    let cpus = host::cpus(proc_root())?.0;
    let verdicts = pmu::self_test(proc_root(), sys_root(), &cpus, std::process::id());
    let checks = verdicts.into_iter().map(|pmu::Verdict { name, state, detail, .. }| Check {
        name: name.into(),
        state,
        detail,
        needs_action: state == "failed",
    });
    let checks: Vec<Check> = checks.chain([try_resctrl()]).collect();
    let [passed, failed, skipped] = ["passed", "failed", "skipped"]
        .map(|state| checks.iter().filter(|check| check.state == state).count());
    let verdict =
        format!("Checks: {passed} passed, {failed} failed, and {skipped} cannot run here.");
    show(format, verdict, checks)?;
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
