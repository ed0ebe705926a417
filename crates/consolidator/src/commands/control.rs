//! `register`, `unregister`, `off`, `on`, `restore` and `check-config`.

use std::path::PathBuf;
use std::time::Duration;

use api::base::{Format, bad, print_report, proc_root, runtime, tame, warn};
use api::client::{Client, rivals};
use api::config::{Config, SYSTEM_FILE};
use api::protocol::rule::Rule;
use api::protocol::{Registration, Request};
use host::{Process, Restored};
use rustix::process::Signal;

use super::args::{GroupArgs, RegisterArgs};
use super::qemu;

/// For the paths that the daemon keeps as text.
fn as_text(flag: &str, path: PathBuf) -> anyhow::Result<String> {
    let refuse = |path: std::ffi::OsString| {
        bad(format!(
            "{flag} is {}, which is not UTF-8; name it through a link that is",
            path.display()
        ))
    };
    path.into_os_string().into_string().map_err(refuse)
}

/// A checked registration, as yet without processes.
pub fn registration(args: &GroupArgs) -> anyhow::Result<Registration> {
    let mut registration = Registration {
        name: args.name.clone(),
        weight: args.weight,
        max_pause: args.max_pause,
        never_pause: args.never_pause,
        urgent: args.urgent,
        turn: args.turn,
        gate: args.gate,
        progress_file: args
            .progress_file
            .as_ref()
            .map(std::path::absolute)
            .transpose()
            .map_err(bad)?,
        ..Registration::default()
    };
    registration.take_options(args.options.clone());
    if let Some(file) = registration.slo_source.as_mut().filter(|source| !source.contains("://")) {
        *file = as_text("--slo-source", std::path::absolute(&*file).map_err(bad)?)?;
    }
    registration.onto(scheduler::GroupSpec::default())?;
    Ok(registration)
}

/// Registers with the shared daemon, and passes its warnings on.
pub fn submit(request: Request) -> anyhow::Result<Client> {
    let mut client = Client::shared()?;
    client.ask::<Vec<String>>(request)?.into_iter().for_each(warn);
    Ok(client)
}

/// The daemon has another working directory, and follows links only in an operator's paths.
fn program(exe: String) -> std::io::Result<String> {
    if !exe.contains('/') || exe.starts_with('/') && rustix::process::geteuid().is_root() {
        return Ok(exe);
    }
    let path = std::fs::canonicalize(&exe).or_else(|_| std::path::absolute(&exe))?;
    Ok(path.display().to_string())
}

pub fn register(args: &RegisterArgs) -> anyhow::Result<()> {
    let mut client = submit(request(args)?)?;
    if args.group.urgent {
        rivals::in_the_way(&client.ask(Request::Status)?).into_iter().for_each(warn);
    }
    Ok(())
}

fn request(args: &RegisterArgs) -> anyhow::Result<Request> {
    let options = registration(&args.group)?;
    if !args.pid.is_empty() {
        return Ok(Request::Register(Registration { pids: args.pid.clone(), ..options }));
    }
    if let Some(path) = args.qemu.as_deref().filter(|what| qemu::is_path(what)) {
        if args.each {
            return Err(bad("--each goes with a libvirt name, and not with a pidfile or a socket"));
        }
        let (pid, qmp) = qemu::identify(path.as_ref())?;
        return Ok(Request::Register(Registration { pids: vec![pid], qmp, ..options }));
    }
    let protection = options.options();
    let mut rule = Rule {
        name: options.name,
        cgroup: args.cgroup.clone(),
        unit: args.unit.clone(),
        exe: args.exe.clone().map(program).transpose().map_err(bad)?,
        container: args.container.clone(),
        libvirt: args.qemu.clone(),
        each: args.each,
        weight: options.weight,
        max_pause: options.max_pause,
        never_pause: options.never_pause,
        urgent: options.urgent,
        turn: options.turn,
        gate: options.gate,
        progress_file: options.progress_file,
        ..Rule::default()
    };
    rule.take_options(protection);
    rule.check().map_err(bad)?;
    Ok(Request::Rule(rule))
}

pub fn unregister(name: String) -> anyhow::Result<()> {
    let mut first_error = None;
    for mut client in Client::all()? {
        match client.ask(Request::Unregister { name: name.clone() }) {
            Ok(()) => return Ok(()),
            Err(error) => drop(first_error.get_or_insert(error)),
        }
    }
    first_error.map_or(Ok(()), Err)
}

/// Tells every daemon, whatever one of them answers.
pub fn enable(enabled: bool) -> anyhow::Result<()> {
    let tell = |mut client: Client| client.ask::<()>(Request::Enable { enabled });
    Client::all()?.into_iter().map(tell).fold(Ok(()), Result::and)
}

pub fn check_config(file: Option<PathBuf>, format: Format) -> anyhow::Result<()> {
    let file = file.unwrap_or_else(|| SYSTEM_FILE.into());
    print_report(format, &Config::load(&file)?, |config| {
        format!(
            "{} is valid, and has {} rules",
            tame(&file.display().to_string()),
            config.rules.len()
        )
    })
}

/// Does what its guardian would have done. A guardian that was stopped is let go on, so that it ends.
fn end_hung_daemon(daemon: &Process) -> anyhow::Result<()> {
    let family = host::descendants(proc_root(), &[daemon.pid()]);
    daemon.signal(Signal::KILL)?;
    daemon.ends_within(Duration::from_secs(10));
    warn(format!("killed daemon {}, which had stopped responding", daemon.pid()));
    let others = family.into_iter().filter_map(|pid| Process::open(pid as i32).ok());
    others.for_each(|guardian| _ = guardian.signal(Signal::CONT));
    Ok(())
}

pub fn restore(format: Format) -> anyhow::Result<()> {
    let (mut total, mut outcome) = (Restored::default(), Ok(()));
    let dirs = runtime::private_dirs().into_iter().chain([runtime::dir()]);
    // One directory's trouble must not keep another's jobs stopped.
    for dir in dirs.filter(|dir| dir.exists()) {
        let clean = || {
            runtime::check_owner(&dir)?;
            Client::unresponsive(&dir).as_ref().map(end_hung_daemon).transpose()?;
            anyhow::Ok(runtime::clean_if_dead(&dir)?)
        };
        match clean() {
            Ok(Some(restored)) => total += restored,
            Ok(None) => warn(format!(
                "a daemon is running in {}; `consolidator off` releases its groups",
                dir.display()
            )),
            Err(error) => outcome = Err(error),
        }
    }
    print_report(format, &total, |Restored { resumed, cgroups, affinities, settings, .. }| {
        format!(
            "resumed {resumed} processes, removed {cgroups} cgroups, moved {affinities} processes back, put {settings} settings back"
        )
    })?;
    outcome
}
