//! Adds to a status what a client can read for itself, so that the daemon need not.

use api::client::Client;
use api::protocol::{GangReport, GroupReport, Report, Request, shown};
use procfs::process::Process;

/// So many of a group's processes are looked at.
const LOOKED_AT: usize = 16;

/// A process's command line, as it is shown.
pub fn command_line(pid: i32) -> Option<String> {
    let bytes = std::fs::read(api::base::proc_root().join(format!("{pid}/cmdline"))).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let (program, arguments) = text.split_once('\0').unwrap_or((&text, ""));
    let program = program.rsplit('/').next().filter(|name| !name.is_empty())?;
    Some(shown(format!("{program} {}", arguments.replace('\0', " ")).trim_end()))
}

fn looks_stopped(group: &GroupReport) -> bool {
    let stats =
        group.pids.iter().take(LOOKED_AT).filter_map(|&pid| Process::new(pid).ok()?.stat().ok());
    let states: Vec<char> = stats.map(|stat| stat.state).collect();
    !group.status.paused && states.contains(&'T') && !states.contains(&'R')
}

/// The daemon's status, with each group's command, and whether its owner has stopped it.
pub fn status(client: &mut Client) -> anyhow::Result<Report> {
    let mut report: Report = client.ask(Request::Status)?;
    for group in &mut report.status.groups {
        group.command = group.command.take().or_else(|| command_line(*group.pids.first()?));
        group.stopped = looks_stopped(group);
    }
    for GangReport { group, .. } in &mut report.gangs {
        group.command = group.pids.first().copied().and_then(command_line);
    }
    // The daemon's own stops of a job's gangs would pass for its owner's.
    let pauses = |job: &str| {
        report
            .gangs
            .iter()
            .any(|gang| gang.job.as_deref() == Some(job) && gang.group.status.exempt.is_none())
    };
    report.status.groups.iter_mut().for_each(|group| group.stopped &= !pauses(&group.status.name));
    if report.status.groups.iter().any(|group| group.stopped) {
        // A pause may have begun since the daemon answered.
        let later: Report = client.ask(Request::Status)?;
        for GroupReport { status, stopped, .. } in &mut report.status.groups {
            *stopped &= later.status.groups.iter().any(|GroupReport { status: now, .. }| {
                (now.id, now.paused, now.paused_s) == (status.id, false, status.paused_s)
            });
        }
    }
    Ok(report)
}
