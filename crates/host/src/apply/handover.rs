//! Hands the machine from one tenant to the next: makes sure that the last has left every CPU,
//! and has the shim clear what it left behind.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use shim::Shim;
use types::{CpuSet, GroupId, Plan};

use super::shares::ShareEnforcer;
use crate::cgroup::cgroupfs;
use crate::groups::group::Group;
use crate::groups::table::GroupTable;
use crate::process::affinity;
use crate::procfs::procs::{Procs, text};
use crate::procfs::topology;

/// Within the time that the guardian allows a switch.
const PATIENCE: Duration = Duration::from_millis(500);
/// A thread that is blocked in the kernel finishes its work there when it wakes, paused or not. So
/// it is waited for, but briefly: it may be waiting for a paused child, or a dead disk.
const BLOCKED_PATIENCE: Duration = Duration::from_millis(20);
const LOOK_EVERY: Duration = Duration::from_micros(100);

/// What has been done to keep tenants apart.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Handovers {
    /// Times that a tenant was seen off the CPUs.
    pub confirmed: u64,
    /// Times that one was found running in another's turn.
    pub breaches: u64,
    /// Times that the shim cleared up after one.
    pub sanitised: u64,
    /// The time that took.
    pub sanitising_s: f64,
    /// Times that it could not.
    pub failed: u64,
    /// Why it could not, the last time.
    pub unsanitised: Option<String>,
}

/// The CPUs and cache ways that a secret group has had the use of.
type Traces = BTreeMap<GroupId, (CpuSet, Option<u64>)>;

/// Hands the machine from one tenant to the next.
#[derive(Debug, Default)]
pub struct TenantSwitch {
    /// What has been done so far.
    pub handovers: Handovers,
    /// Those that are paused to keep tenants apart, and have been seen to be.
    settled: BTreeSet<GroupId>,
    traces: Traces,
    shim: Option<Shim>,
}

/// Whether a thread is off the CPUs, and will run none of its own code until it is resumed. A frozen
/// one shows as asleep. Its state is set just before it leaves, and reading `syscall` waits for that.
fn is_still(procs: &Procs, pid: i32, tid: i32, frozen: bool, strict: bool) -> bool {
    let Some(stat) = procs.file(pid, &format!("task/{tid}/stat")) else { return true };
    let state = stat.rsplit_once(") ").and_then(|(_, rest)| rest.chars().next());
    let halted = match state {
        Some('R') => false,
        Some('S') => frozen,
        Some('D') => !strict,
        _ => true,
    };
    halted
        && procs
            .file(pid, &format!("task/{tid}/syscall"))
            .is_none_or(|call| !call.starts_with("running"))
}

fn is_quiet(procs: &Procs, group: &Group, strict: bool) -> bool {
    let is_keeper = |pid: &i32| group.family.members.get(pid).is_some_and(|member| member.keeper);
    let live: BTreeSet<i32> = group.all_pids().into_iter().collect();
    // A child that is ending has left the group, and may not have left its CPU.
    let ending = live.iter().flat_map(|pid| procs.children(*pid)).filter(|pid| {
        !live.contains(pid)
            && procs.stat(*pid).is_some_and(|stat| stat.flags & libc::PF_EXITING as u32 != 0)
    });
    live.iter().copied().filter(|pid| !is_keeper(pid)).chain(ending).all(|pid| {
        let frozen =
            !group.family.members.contains_key(&pid) || group.family.in_freezers.contains(&pid);
        procs.threads(pid).into_iter().all(|tid| is_still(procs, pid, tid, frozen, strict))
    })
}

fn cache_bytes(cache: &Path) -> u64 {
    let kibibytes = text(cache.join("size"))
        .and_then(|size| size.trim().strip_suffix('K')?.parse::<u64>().ok());
    kibibytes.unwrap_or(0) << 10
}

impl TenantSwitch {
    /// Has the next plan wait for a group's newcomers too. Returns whether the group is paused to
    /// keep tenants apart.
    pub(crate) fn doubt(&mut self, id: GroupId) -> bool {
        self.settled.remove(&id)
    }

    /// Waits for the groups that are paused to keep tenants apart to leave the CPUs. One that does not, or
    /// has come back, is at fault.
    pub(crate) fn see_off(&mut self, table: &mut GroupTable, isolated: &BTreeSet<GroupId>) {
        let TenantSwitch { settled, handovers, .. } = self;
        // Whoever may signal a process can lift its stop.
        let has_escaped = |id: &GroupId| {
            let signalled =
                table.groups.get(id).filter(|group| group.family.pausable().next().is_some());
            signalled.is_some_and(|group| !is_quiet(&table.procs, group, false))
        };
        // A pause that is about to end is looked at too, since an escape from it was a breach all the same.
        settled.retain(|id| table.groups.get(id).is_some_and(|group| group.paused_at.is_some()));
        let escaped: Vec<GroupId> = settled.extract_if(.., has_escaped).collect();
        settled.retain(|id| isolated.contains(id));
        handovers.breaches += escaped.len() as u64;
        table.faults.extend(
            escaped
                .into_iter()
                .map(|id| (id, "something resumed it in another tenant's turn".into())),
        );
        let sound = |id: &&GroupId| {
            table.groups.contains_key(id) && table.faults.iter().all(|(faulty, _)| faulty != *id)
        };
        let leaving: Vec<GroupId> = isolated.difference(settled).filter(sound).copied().collect();
        let (began, mut was_quiet) = (Instant::now(), false);
        while !leaving.is_empty() {
            table.follow_forks();
            for id in &leaving {
                table.update(*id);
                table.groups.entry(*id).and_modify(Group::note_freezers);
                let Some(Group { stops, family, .. }) = table.groups.get_mut(id) else { continue };
                if let Err(error) = stops.catch_up(&table.procs, family, &mut table.log) {
                    table.faults.push((*id, error.to_string()));
                }
            }
            let strict = began.elapsed() < BLOCKED_PATIENCE;
            let loud =
                leaving.iter().filter(|id| !is_quiet(&table.procs, &table.groups[id], strict));
            let loud: Vec<GroupId> = loud.copied().collect();
            match loud.is_empty() {
                // A child's last act is to wake its parent, so one quiet look is not enough.
                true if was_quiet => {
                    self.handovers.confirmed += 1;
                    break;
                }
                false if began.elapsed() > PATIENCE => {
                    table.faults.extend(
                        loud.into_iter().map(|id| (id, "it did not leave the CPUs in time".into())),
                    );
                    break;
                }
                false => std::thread::sleep(LOOK_EVERY),
                true => {}
            }
            was_quiet = loud.is_empty();
        }
        self.settled.extend(leaving);
    }

    fn traces(shares: &ShareEnforcer, plan: &Plan) -> Traces {
        // What is a group's own passes to nobody while it is paused.
        let holds = |(id, share): &(&GroupId, &types::Share)| {
            share.secret
                && (!plan.isolated.contains(id) || share.own_cpus.is_some() && share.ways.is_some())
        };
        let all = || topology::cpus(&shares.sys_root, "online");
        let holders = plan.shares.iter().filter(holds);
        holders
            .map(|(id, share)| (*id, (share.cpus.clone().unwrap_or_else(all), share.ways)))
            .collect()
    }

    /// The plan, with the secret groups that lose cache ways paused too, lest they fill them again.
    pub(crate) fn for_handover(&self, plan: &Plan) -> Plan {
        let mut strict = plan.clone();
        for (id, (_, ways)) in &self.traces {
            let kept = plan
                .shares
                .get(id)
                .filter(|share| share.secret)
                .map(|share| share.ways.unwrap_or(0));
            if ways.zip(kept).is_some_and(|(had, kept)| had & !kept != 0) {
                strict.paused.insert(*id);
                strict.isolated.insert(*id);
            }
        }
        strict
    }

    /// Whether this plan takes anything from a secret group.
    pub(crate) fn is_handover(&self, shares: &ShareEnforcer, plan: &Plan) -> bool {
        !self.traces.is_empty() && self.traces != Self::traces(shares, plan)
    }

    /// Clears the CPUs and the cache ways that secret groups have left. Call it once they have,
    /// and before anyone else is let in.
    pub(crate) fn sanitise(&mut self, shares: &ShareEnforcer, plan: &Plan) {
        let now = Self::traces(shares, plan);
        let before = std::mem::replace(&mut self.traces, now.clone());
        let (began, mut outcome) = (Instant::now(), None);
        let mut done = CpuSet::default();
        for (id, (cpus, ways)) in before {
            let (kept_cpus, kept_ways) = now.get(&id).cloned().unwrap_or_default();
            let ways = ways.filter(|ways| ways & !kept_ways.unwrap_or(0) != 0);
            let cpus = if ways.is_some() { cpus } else { cpus.without(&kept_cpus).without(&done) };
            if !cpus.is_empty() {
                outcome = Some(outcome.unwrap_or(Ok(())).and(self.clear(
                    shares,
                    &cpus,
                    ways.map(|_| id),
                )));
                done.extend(cpus.iter());
            }
        }
        let handovers = &mut self.handovers;
        if let Some(outcome) = outcome {
            handovers.sanitised += u64::from(outcome.is_ok());
            handovers.failed += u64::from(outcome.is_err());
            handovers.sanitising_s +=
                outcome.as_ref().map_or(0.0, |()| began.elapsed().as_secs_f64());
            handovers.unsanitised = outcome.err().map(|error| error.to_string());
        }
        self.shim.take_if(|_| plan.shares.values().all(|share| !share.secret));
    }

    /// The caches are cleared side by side, so the time does not grow with their number.
    fn clear(
        &mut self,
        shares: &ShareEnforcer,
        cpus: &CpuSet,
        ways: Option<GroupId>,
    ) -> io::Result<()> {
        let class = ways.map(|id| shares.resctrl.class(&shares.name_for(id)));
        let shim = self.shim.take().map_or_else(Shim::open, Ok)?;
        let mut caches: BTreeMap<u32, CpuSet> = BTreeMap::new();
        for core in topology::read(&shares.sys_root).cores {
            caches.entry(core.cache).or_default().extend(core.cpus.and(cpus).iter());
        }
        let (shim, sys_root, class) =
            (&*self.shim.insert(shim), &*shares.sys_root, class.as_deref());
        std::thread::scope(|scope| {
            let start = |cpus| {
                std::thread::Builder::new()
                    .spawn_scoped(scope, move || clear_cache(shim, sys_root, cpus, class))
            };
            let threads: Vec<_> =
                caches.values().filter(|cpus| !cpus.is_empty()).map(start).collect();
            let mut outcomes = threads.into_iter().map(|thread| {
                thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            outcomes.try_for_each(|outcome| outcome)
        })
    }
}

/// The shim works on the CPU, and in the cache ways, of its caller. So the calling thread goes to each of
/// these CPUs of one cache, and joins the resctrl `class` of the ways' owner.
fn clear_cache(
    shim: &Shim,
    sys_root: &Path,
    cpus: &CpuSet,
    class: Option<&Path>,
) -> io::Result<()> {
    class.iter().try_for_each(|class| {
        cgroupfs::write(class, "tasks", rustix::thread::gettid().as_raw_pid())
    })?;
    // Each write-back empties the shared cache too, so that is overwritten after the last.
    let last = cpus.iter().last();
    cpus.iter().try_for_each(|cpu| {
        let cache = topology::last_cache(sys_root, cpu).filter(|_| last == Some(cpu));
        affinity::set(0, Some(&[cpu].into_iter().collect()))?;
        shim.sanitise(cpu, cache.map_or(0, |cache| cache_bytes(&cache)))
    })
}
