//! Looks for gangs. It only reads, and each step looks at fewer processes, more closely: which are busy,
//! which belong together, which are wide and contended, and which of those may be paused.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use types::GroupId;

use super::activity::BusyProcesses;
use super::caution::{self, Caution, SERVING};
use super::found::{FoundGang, ScanRequest, ScanResult, Strays};
use super::members::{self, GangMembers};
use super::route::{self, GateChoice};
use super::width::{SERVED, SHORTEST, ThreadTimes, Width};
use crate::cgroup;
use crate::gate::gates::Gate;
use crate::procfs::process::{Identity, thread_time};
use crate::procfs::procs::Procs;
use crate::procfs::sockets::Network;
use crate::procfs::{machine, program};
use crate::register::admission::holders;

/// Looks are this far apart while something new is busy, and up to this far once all is as it was.
const QUICK: Duration = SHORTEST;
const SLOW: Duration = Duration::from_millis(500);
/// Whatever has been found out about a process is checked again after as long as it has been known, within these bounds.
const FIRST_CHECK: Duration = Duration::from_millis(100);
const LATER_CHECKS: Duration = Duration::from_secs(4);
/// Few launches are worth anything before they are this old, and most single threads have ended by then.
const RANK_AGE: Duration = Duration::from_millis(100);
/// Whoever has been serving requests is taken for a server for this long.
const SERVER_MEMORY: Duration = Duration::from_secs(60);
/// Two gangs have four threads, some of which may be asleep. The one that counts them is runnable too.
const CROWD: u32 = 4;
/// Looking may take this part of each CPU's time, within bounds, and may save up this much.
const SHARE: f64 = 0.005;
const SHARES: (f64, f64) = (0.01, 0.25);
const SAVINGS: Duration = Duration::from_millis(50);

/// A finding that is kept until it is due for a check.
#[derive(Debug)]
struct Remembered<T> {
    value: T,
    first: Instant,
    due: Instant,
}

impl<T> Remembered<T> {
    fn renew(old: Option<Self>, read: impl FnOnce() -> Option<T>) -> Option<Self> {
        let now = Instant::now();
        let first = old.as_ref().map_or(now, |old| old.first);
        let due = now + (now - first).clamp(FIRST_CHECK, LATER_CHECKS);
        old.filter(|old| now < old.due).or_else(|| Some(Self { value: read()?, first, due }))
    }
}

/// What is known of some processes that belong together.
#[derive(Debug, Default)]
struct ProcessInfo {
    times: Option<ThreadTimes>,
    width: Option<Width>,
    /// They were wide and contended at the last look.
    is_gang: bool,
    verdict: Option<Remembered<Caution>>,
    /// `None` inside if a daemon holds them.
    route: Option<Remembered<Option<Result<GateChoice, String>>>>,
    /// When they were first and last seen to serve requests.
    served: Option<(Instant, Instant)>,
}

impl ProcessInfo {
    fn judge(
        &mut self,
        procs: &Procs,
        network: &mut Network,
        members: &[&GangMembers],
        gate: Gate,
    ) -> Caution {
        let now = Instant::now();
        self.served.take_if(|(_, last)| now - *last > SERVER_MEMORY);
        self.verdict = Remembered::renew(self.verdict.take(), || {
            let verdict = caution::judge(procs, network, members, gate);
            self.served = match self.served {
                served if verdict == Caution::Never(SERVING) => {
                    Some((served.map_or(now, |(first, _)| first), now))
                }
                // One request, such as a notebook's cell, makes no server.
                served => served.filter(|(first, last)| *last - *first > LATER_CHECKS / 2),
            };
            Some(if self.served.is_some() { Caution::Never(SERVING) } else { verdict })
        });
        self.verdict.as_ref().map_or(Caution::Free, |kept| kept.value)
    }
}

/// Finds gangs among running processes. A look may block, so make it on a thread that can wait.
#[derive(Debug)]
pub struct GangScanner {
    procs: Procs,
    activity: BusyProcesses,
    gang_members: BTreeMap<i32, Remembered<GangMembers>>,
    known_processes: BTreeMap<Vec<Identity>, ProcessInfo>,
    /// Those that were in a gang's cgroup at the last look.
    strays: BTreeSet<i32>,
    share: f64,
    /// Until then, the looks so far have not been paid for.
    paid: Instant,
}

fn identities(members: &[&GangMembers]) -> Vec<Identity> {
    members.iter().map(|gang_members| gang_members.who).collect()
}

/// Whether enough threads want a CPU now for two gangs to contend. It costs next to nothing.
pub fn is_crowded(proc_root: &Path) -> bool {
    Procs::new(proc_root).runnable() >= CROWD
}

impl GangScanner {
    /// A scanner for a machine of this many CPUs.
    pub fn new(proc_root: &Path, cpus: usize) -> Self {
        let (procs, (activity, gang_members, known_processes, strays)) =
            (Procs::new(proc_root), Default::default());
        let share = (SHARE * cpus as f64).clamp(SHARES.0, SHARES.1);
        let paid = Instant::now().checked_sub(SAVINGS.div_f64(share)).unwrap_or_else(Instant::now);
        Self { procs, activity, gang_members, known_processes, strays, share, paid }
    }

    /// A gang is found once two looks have seen it.
    pub fn look(&mut self, request: &ScanRequest) -> ScanResult {
        let (began, mut result) = (thread_time(), ScanResult::default());
        let busy = self.activity.busy(&self.procs);
        let youngest = busy.values().map(Instant::elapsed).min();
        result.rest = youngest.map_or(SLOW, |age| age / 10).clamp(QUICK, SLOW);
        let held: BTreeMap<i32, GroupId> = request
            .gangs
            .iter()
            .flat_map(|(id, gang)| gang.members.iter().map(|who| (who.pid, *id)))
            .collect();
        result.strays = self.find_strays(request, &held);
        let mut gang_members = std::mem::take(&mut self.gang_members);
        gang_members.retain(|pid, _| self.activity.is_warm(*pid) || held.contains_key(pid));
        for &pid in busy.keys().chain(held.keys()).filter(|pid| !self.strays.contains(pid)) {
            let old = gang_members.remove(&pid);
            let is_ripe = || {
                busy.get(&pid).is_none_or(|spell| spell.elapsed() >= RANK_AGE)
                    || self.procs.stat(pid).is_some_and(|stat| stat.num_threads > 1)
            };
            if old.is_some() || is_ripe() {
                gang_members.extend(
                    Remembered::renew(old, || GangMembers::read(&self.procs, pid))
                        .map(|kept| (pid, kept)),
                );
            }
        }
        let (mut network, mut realms) = (Network::default(), BTreeMap::<_, Vec<_>>::new());
        let mut known_processes = BTreeMap::new();
        for members in members::cluster(gang_members.values().map(|kept| &kept.value)) {
            let key = identities(&members);
            known_processes.extend(self.known_processes.remove_entry(&key));
            let gangs: BTreeSet<GroupId> =
                key.iter().filter_map(|who| held.get(&who.pid).copied()).collect();
            let job = members[0].lineage.iter().find_map(|pid| request.jobs.get(pid).copied());
            if let Some(&id) = gangs.first() {
                let info = known_processes.entry(key.clone()).or_default();
                match info.judge(&self.procs, &mut network, &members, request.gates[&id]) {
                    _ if !key.iter().all(|who| request.gangs[&id].members.contains(who)) => {
                        result.release.extend(
                            gangs.iter().map(|id| (*id, "more processes have joined it".into())),
                        );
                    }
                    Caution::Never(reason) => result.release.push((id, reason.into())),
                    Caution::Briefly => result.answering.push(id),
                    Caution::Free => {}
                }
            } else if key.iter().any(|who| busy.contains_key(&who.pid))
                && (job.is_some() || request.scopes.iter().any(|scope| scope.covers(&members)))
            {
                realms.entry(job).or_default().push(members);
            }
        }
        self.known_processes = known_processes;
        for (job, clusters) in realms {
            self.search(request, job, &clusters, &mut network, &mut result);
        }
        self.gang_members = gang_members;
        let now = Instant::now();
        let saved = now.checked_sub(SAVINGS.div_f64(self.share)).unwrap_or(now);
        let cost = thread_time().saturating_sub(began).div_f64(self.share);
        // No process, however large, may keep the held gangs from being checked.
        self.paid = (self.paid.max(saved) + cost).min(now + LATER_CHECKS);
        result.rest = result.rest.max(self.debt());
        result
    }

    /// How long the next look must wait at least, so that looking stays within its share of the machine.
    pub fn debt(&self) -> Duration {
        self.paid.saturating_duration_since(Instant::now())
    }

    /// Takes in that a gang could not be taken. For a while it is reported as left alone for this reason.
    pub fn give_up(&mut self, seen: &FoundGang, reason: &str) {
        let (first, value) = (Instant::now(), Some(Err(reason.into())));
        let route = Some(Remembered { value, first, due: first + LATER_CHECKS });
        self.known_processes.entry(seen.members.clone()).or_default().route = route;
    }

    /// Those that have been in a gang's cgroup for two looks. Most children end sooner, and a move is slow.
    fn find_strays(&mut self, request: &ScanRequest, held: &BTreeMap<i32, GroupId>) -> Strays {
        let dirs = request.gangs.values().flat_map(|gang| &gang.cgroups);
        let inside =
            dirs.flat_map(|dir| cgroup::listed(dir).into_iter().map(move |pid| (pid, dir.clone())));
        let mut strays: Vec<_> = inside.filter(|(pid, _)| !held.contains_key(pid)).collect();
        let before =
            std::mem::replace(&mut self.strays, strays.iter().map(|(pid, _)| *pid).collect());
        strays.retain(|(pid, _)| before.contains(pid));
        Strays(strays)
    }

    /// Looks among the busy processes of one job, or without one, among all the others.
    fn search(
        &mut self,
        request: &ScanRequest,
        job: Option<GroupId>,
        clusters: &[Vec<&GangMembers>],
        network: &mut Network,
        result: &mut ScanResult,
    ) {
        let held = request.gangs.values().filter(|gang| gang.job == job).count();
        let others = held + usize::from(job.is_none() && request.has_rivals);
        if others + clusters.len() < 2 {
            return;
        }
        let wide: Vec<_> =
            clusters.iter().filter(|members| self.measure(members, &mut result.rest)).collect();
        if others + wide.len() < 2 {
            return;
        }
        let sightings =
            wide.into_iter().filter_map(|members| self.examine(request, job, members, network));
        let (left, free): (Vec<_>, Vec<_>) = sightings.partition(|seen| seen.objection().is_some());
        result.left.extend(left);
        if others + free.len() >= 2 {
            result.gangs.extend(free);
        }
    }

    /// Returns whether they are wide and contended. If they may be about to be, the `rest` is cut short.
    fn measure(&mut self, members: &[&GangMembers], rest: &mut Duration) -> bool {
        let pids = || members.iter().map(|gang_members| gang_members.who.pid);
        if members.len() == 1
            && self.procs.stat(members[0].who.pid).is_none_or(|stat| stat.num_threads == 1)
        {
            return false;
        }
        let info = self.known_processes.entry(identities(members)).or_default();
        if info.times.as_ref().is_none_or(|last| last.at.elapsed() >= SHORTEST) {
            let now = ThreadTimes::take(&self.procs, pids());
            let width = info.times.as_ref().map(|before| now.since(before));
            let is_gang =
                width.as_ref().is_some_and(|width| width.may_spin() && width.is_contended());
            // A long time since the last look may hide that they have just grown wide.
            let is_stale = info.times.as_ref().is_none_or(|before| now.at - before.at > 4 * QUICK);
            if now.looks_wide() && !is_gang && is_stale {
                *rest = QUICK;
            }
            info.is_gang = is_gang;
            (info.times, info.width) = (Some(now), width);
        }
        info.is_gang
    }

    /// `None` if they are in some daemon's group, which takes precedence, or are held back only by their quota.
    fn examine(
        &mut self,
        request: &ScanRequest,
        job: Option<GroupId>,
        members: &[&GangMembers],
        network: &mut Network,
    ) -> Option<FoundGang> {
        let (procs, first, key) = (&self.procs, members[0], identities(members));
        let pids: Vec<i32> = key.iter().map(|who| who.pid).collect();
        let scopes: Vec<usize> = (0..request.scopes.len())
            .filter(|at| job.is_none() && request.scopes[*at].covers(members))
            .collect();
        let asked = scopes.iter().find_map(|at| request.scopes[*at].gate);
        let gate =
            job.and_then(|job| request.gates.get(&job).copied()).or(asked).unwrap_or(request.gate);
        let info = self.known_processes.get_mut(&key)?;
        info.route = Remembered::renew(info.route.take(), || {
            let us = std::process::id() as i32;
            let is_held = holders(procs, &pids, &[]).any(|daemon| job.is_none() || daemon != us);
            // One that gets all of its quota is not short of CPUs.
            let got = info.width.as_ref().map_or(0.0, |width| width.got.0);
            if !is_held
                && machine::own_quota(procs, pids[0]).is_some_and(|quota| got >= SERVED * quota)
            {
                return Some(
                    request
                        .has_quota_bound
                        .then(|| Err("only its own CPU quota holds it back".into())),
                );
            }
            let objections = scopes.iter().map(|at| {
                members
                    .iter()
                    .find_map(|gang_members| request.scopes[*at].objection(procs, gang_members))
            });
            Some((!is_held).then(|| match objections.min().flatten() {
                Some(objection) => Err(objection.to_owned()),
                None => route::choose(procs, gate, members, job.is_some()),
            }))
        });
        let route = info.route.as_ref()?.value.clone()?;
        let verdict = info.judge(procs, network, members, gate);
        let Width { wanted, got, allowed, sleep_rate } = info.width.clone()?;
        Some(FoundGang {
            job,
            scopes,
            user: first.user,
            process: procs.name(pids[0])?,
            program: program::of(procs, pids[0]),
            are_ranks: first.ranks.is_some(),
            wanted,
            got,
            sleep_rate,
            allowed,
            answers: verdict == Caution::Briefly,
            route: if let Caution::Never(reason) = verdict { Err(reason.into()) } else { route },
            gate,
            members: key,
            pids,
        })
    }
}
