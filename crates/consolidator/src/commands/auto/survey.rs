//! `auto --dry-run`: finds the gangs as the daemon would, samples them, and reports. It changes nothing.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use api::base::{Format, bad, print_report, proc_root, row, table, tame_line};
use api::client::render;
use api::config::{Config, SYSTEM_FILE};
use host::{FoundGang, GangScanner, ScanRequest};
use nix::unistd::User;
use pmu::{Sampler, Target};
use serde::Serialize;
use types::{CpuSet, GroupId, Profile};

use super::advice::RESTART;
use crate::commands::args::AutoArgs;
use crate::commands::details;

const VERSION: u32 = 1;
const USUAL: Duration = Duration::from_secs(3);
const LONGEST: Duration = Duration::from_secs(3600);
/// The time between two looks, which a ring of samples outlasts.
const ROUND: Duration = Duration::from_millis(250);
/// Fewer samples than this say nothing.
const LEAST_SAMPLES: f64 = 50.0;
const SAMPLE_PERIOD: Duration = Duration::from_millis(1);
/// With less of its samples in waiting code than this, a gang is not said to spin. Not all waiting is
/// recognised, so a gang can lose several times the part that is seen.
const NOTABLE: f64 = 0.1;
/// Whatever imports NumPy has OpenBLAS loaded. Its threads spin for some 20 ms or more before they sleep, so
/// threads that sleep more often than this in a second of CPU time are another pool's.
const MOST_SLEEPS_OF_OPENBLAS: f64 = 50.0;

/// A gang, over the rounds in which it was seen.
struct Followed {
    id: GroupId,
    last: FoundGang,
    command: Option<String>,
    runtime: Option<&'static str>,
    /// The sums over those rounds.
    wanted: f64,
    got: f64,
    sleep_rate: f64,
    rounds: f64,
    profile: Profile,
    spin: Option<f64>,
}

#[derive(Serialize)]
struct Entry {
    pids: Vec<i32>,
    process: String,
    command: Option<String>,
    user: u32,
    user_name: Option<String>,
    ranks: bool,
    allowed_cpus: CpuSet,
    wanted_cpus: f64,
    got_cpus: f64,
    /// The part of its CPU time that was spent in code that waits.
    spinning: Option<f64>,
    /// A library that it has loaded, whose threads spin while they wait.
    runtime: Option<&'static str>,
    /// Whether it probably loses time by spinning. `None` if that cannot be told, as it never can be ruled out.
    spins: Option<bool>,
    /// What that cost, over the whole time that was watched.
    lost_cpus: Option<f64>,
    short_pauses: bool,
    left_alone: Option<String>,
}

#[derive(Serialize)]
struct DryRun {
    version: u32,
    duration_s: f64,
    machine_cpus: f64,
    /// Only this user's processes could be looked into.
    only_user: Option<u32>,
    /// Why no samples could be taken.
    unsampled: Option<String>,
    gangs: Vec<Entry>,
    /// Whether some program probably loses time by spinning. It is false only if all could be seen, and none was
    /// short of CPUs.
    spins: Option<bool>,
    /// The sum for the gangs that could take turns.
    lost_cpus: Option<f64>,
}

fn target(gang: &Followed) -> Target {
    let pids: Vec<u32> = gang.last.pids.iter().map(|pid| *pid as u32).collect();
    let threads = pids.iter().flat_map(|pid| host::threads(proc_root(), *pid)).collect();
    Target { id: gang.id, pids, threads, cgroup: None }
}

fn watch(
    request: &ScanRequest,
    cpus: &CpuSet,
    mut sampler: Option<&mut Sampler>,
    rounds: u32,
) -> Vec<Followed> {
    let (mut scanner, mut all) =
        (GangScanner::new(proc_root(), cpus.len()), BTreeMap::<i32, Followed>::new());
    // The first looks only find what is busy, and begin to measure it.
    for _ in 0..2 {
        scanner.look(request);
        std::thread::sleep(ROUND / 2);
    }
    scanner.look(request);
    for _ in 0..rounds {
        let (began, result) = (Instant::now(), scanner.look(request));
        let mut targets = Vec::new();
        for seen in result.gangs.into_iter().chain(result.left) {
            let (id, first) = (GroupId(all.len() as u64), seen.pids[0]);
            let gang = all.entry(first).or_insert_with(|| {
                let (wanted, got, sleep_rate, rounds, profile, spin) = Default::default();
                Followed {
                    id,
                    last: seen.clone(),
                    command: details::command_line(first),
                    runtime: None,
                    wanted,
                    got,
                    sleep_rate,
                    rounds,
                    profile,
                    spin,
                }
            });
            (gang.wanted, gang.got, gang.rounds) =
                (gang.wanted + seen.wanted.0, gang.got + seen.got.0, gang.rounds + 1.0);
            gang.sleep_rate += seen.sleep_rate;
            gang.runtime =
                gang.runtime.or_else(|| pmu::spinning_runtime(proc_root(), first as u32));
            gang.last = seen;
            targets.push(target(gang));
        }
        // A gang whose streams cannot be opened has no samples, and is reported so.
        let _ = sampler.as_mut().map(|sampler| sampler.start(&targets));
        std::thread::sleep(ROUND.saturating_sub(began.elapsed()));
        let taken = sampler.as_mut().map(|sampler| sampler.finish()).unwrap_or_default();
        for gang in all.values_mut() {
            let Some(taken) = taken.get(&gang.id) else { continue };
            taken
                .profile
                .places()
                .for_each(|(place, samples)| gang.profile.add(place, samples as u32));
            gang.spin = (gang.profile.samples() >= LEAST_SAMPLES)
                .then(|| gang.profile.waiting() / gang.profile.samples());
        }
    }
    all.into_values().collect()
}

fn entry(gang: Followed, rounds: u32) -> Entry {
    let Followed { last, command, runtime, wanted, got, sleep_rate, rounds: seen, spin, .. } = gang;
    let runtime =
        runtime.filter(|name| *name != "OpenBLAS" || sleep_rate / seen < MOST_SLEEPS_OF_OPENBLAS);
    Entry {
        left_alone: last.objection().map(str::to_owned),
        user_name: User::from_uid(last.user.into()).ok().flatten().map(|user| user.name),
        pids: last.pids,
        process: last.process,
        command,
        user: last.user,
        ranks: last.are_ranks,
        allowed_cpus: last.allowed,
        wanted_cpus: wanted / seen,
        got_cpus: got / seen,
        spinning: spin,
        runtime,
        // Its threads wait for CPUs and seldom sleep, so with no samples such a library is evidence enough.
        spins: spin.map_or(runtime.is_some(), |part| part >= NOTABLE).then_some(true),
        lost_cpus: spin.map(|spin| spin * got / f64::from(rounds)),
        short_pauses: last.answers,
    }
}

pub fn main(args: &AutoArgs) -> anyhow::Result<()> {
    let duration = args.duration.unwrap_or(USUAL);
    if !(ROUND..=LONGEST).contains(&duration) {
        return Err(bad("--duration must be from 250ms to 1h"));
    }
    let file = args.config.as_deref().or(Some(Path::new(SYSTEM_FILE)).filter(|file| file.exists()));
    let config = file.map(Config::load).transpose()?.unwrap_or_default();
    let mut scope = config.scope().map_err(bad)?;
    scope.below = args.below;
    let (only_user, mut request) = (scope.user, ScanRequest::default());
    (request.scopes, request.has_rivals, request.has_quota_bound) = (vec![scope], true, true);
    let (cpus, capacity) = host::cpus(proc_root())?;
    let mut sampler = Sampler::open(proc_root(), &cpus, SAMPLE_PERIOD, &[]);
    let rounds = duration.div_duration_f64(ROUND).round() as u32;
    let followed = watch(&request, &cpus, sampler.as_mut().ok(), rounds);
    let mut gangs: Vec<Entry> = followed.into_iter().map(|gang| entry(gang, rounds)).collect();
    gangs.sort_by(|a, b| b.lost_cpus.unwrap_or(0.0).total_cmp(&a.lost_cpus.unwrap_or(0.0)));
    let free = gangs.iter().filter(|gang| gang.left_alone.is_none());
    let sees_all = only_user.is_none() && proc_root().join("self/schedstat").exists();
    let survey = DryRun {
        version: VERSION,
        duration_s: duration.as_secs_f64(),
        machine_cpus: capacity.0,
        only_user,
        unsampled: sampler.err().map(|error| error.to_string()),
        lost_cpus: free.filter_map(|gang| gang.lost_cpus).reduce(|a, b| a + b),
        spins: if gangs.is_empty() && sees_all {
            Some(false)
        } else {
            gangs.iter().find_map(|gang| gang.spins)
        },
        gangs,
    };
    print_report(Format { json: args.json }, &survey, text)
}

fn verdict(survey: &DryRun) -> String {
    let (count, all) = (survey.gangs.len(), &survey.gangs);
    let found = match count {
        0 if survey.only_user.is_some() => {
            return "No parallel program of yours was seen to be short of CPUs, so `auto` would pause nothing.".into();
        }
        0 if survey.spins.is_none() => {
            return "This kernel does not say which threads wait for a CPU, so nothing can be told.".into();
        }
        0 => return "No parallel program was seen to be short of CPUs, so `auto` would pause nothing.".into(),
        1 => "One parallel program is short of CPUs".into(),
        _ => format!("{count} parallel programs compete for CPUs"),
    };
    let spinning = Vec::from_iter(all.iter().filter(|gang| gang.spins == Some(true)));
    let who = match spinning.len() {
        _ if count == 1 => "it is".into(),
        1 => "1 of them is".into(),
        several => format!("{several} of them are"),
    };
    let lost = spinning.iter().map(|gang| gang.lost_cpus).sum::<Option<f64>>();
    let harm = match lost {
        _ if spinning.is_empty() => {
            ". Whether that costs time could not be told: some ways of waiting look like work."
                .into()
        }
        Some(lost) => format!(
            ", and {who} spinning. That probably loses {lost:.1} of the {} CPUs.",
            survey.machine_cpus
        ),
        None => format!(
            ", and {who} probably spinning: threads wait for CPUs and seldom sleep, in a runtime that spins."
        ),
    };
    let plan = match all.iter().filter(|gang| gang.left_alone.is_none()).count() {
        0 => "`auto` would pause nothing.",
        1 => "`auto` would pause one only to take turns with another, or with a registered group.",
        _ => "`auto` would have them take turns, and keep to that if it measures a gain.",
    };
    format!("{found}{harm} {plan}")
}

fn text(survey: &DryRun) -> String {
    let line = |gang: &Entry| {
        let more =
            if gang.pids.len() > 1 { format!("+{}", gang.pids.len() - 1) } else { String::new() };
        row![
            tame_line(&gang.user_name.clone().unwrap_or(gang.user.to_string())),
            format!("{}{more}", gang.pids[0]),
            format!("{:.1}", gang.wanted_cpus),
            format!("{:.1}", gang.got_cpus),
            match (gang.spinning, gang.runtime) {
                (Some(part), _) => format!("{:.0}%", part * 100.0),
                (None, Some(runtime)) => format!("likely: {runtime}"),
                (None, None) => "?".into(),
            },
            gang.lost_cpus.map_or("?".into(), |cpus| format!("{cpus:.1}")),
            render::brief(gang.command.as_ref().unwrap_or(&gang.process)),
            match &gang.left_alone {
                Some(reason) => format!("leave it alone: {reason}"),
                None if gang.short_pauses =>
                    "give it turns with short pauses: it answers on sockets".into(),
                None => "give it turns".into(),
            },
        ]
    };
    let mut parts = vec![verdict(survey)];
    if !survey.gangs.is_empty() {
        let heading =
            row!["user", "pids", "wants", "gets", "spinning", "lost", "command", "auto would"];
        parts.push(table([heading].into_iter().chain(survey.gangs.iter().map(line))));
        parts.push(
            "Wants, gets and lost are in CPUs. Spinning is the part of its time that a program spent in loops that wait.\n\
             Some of that would remain if it ran alone, and a program's own way of waiting is not always recognised."
                .into(),
        );
    }
    parts.extend(
        survey.unsampled.iter().map(|cause| format!("No samples could be taken: {cause}.")),
    );
    let whose = if survey.only_user.is_some() {
        " Only your own processes were looked at; run it as root to see everyone's."
    } else {
        ""
    };
    parts.push(format!(
        "Nothing was paused or changed in the {} s that this watched.{whose}",
        survey.duration_s
    ));
    parts
        .extend((!survey.gangs.is_empty()).then(|| format!("What you can do yourself: {RESTART}")));
    parts.join("\n\n")
}
