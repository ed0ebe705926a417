//! Registers a group, from top to bottom: a client's request names processes, and those are added as any
//! other members are. Rules enter at [`add_members`], and a restart at [`add_processes`].

use std::collections::BTreeSet;
use std::path::PathBuf;

use api::base::{bad, proc_root};
use api::protocol::{Registration, shown};
use host::{Gate, NewMembers, Refusal, Root, Target};
use scheduler::{GroupSpec, Listing, Secure};
use types::GroupId;

use super::state::{Shared, State};
use super::{cgroups, checks};
use crate::blocking;
use crate::sensors::monitor::{Monitor, Qmp};
use crate::sensors::rights::Rights;

const MOST_PIDS: usize = 1024;

/// What a new group is made of, or what an old one gains.
pub struct Entry {
    pub spec: GroupSpec,
    pub progress_file: Option<PathBuf>,
    pub targets: Vec<Target>,
    pub by: Option<u32>,
    pub gate: Option<Gate>,
    /// A new group belongs to the owner of its first target, and not to whoever registers it.
    pub owned_by_target: bool,
    /// To a group with these options, these processes are no more news than a fork is. It is not
    /// measured anew for them, and gets no new grace period.
    pub routine: bool,
}

/// A client's registration. `check_name` refuses a name that another feature keeps from a user. Returns warnings.
pub async fn register(
    shared: &Shared,
    registration: Registration,
    listing: Option<Listing>,
    user: Option<u32>,
    check_name: impl Fn(&str, Option<u32>) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<String>> {
    checks::permit(&registration.options(), user)?;
    checks::check_on(&shared.read(), registration.secure)?;
    let (before, by) = match shared.read().registry.find(&registration.name) {
        // An operator may add to a user's group. It stays that user's, and takes only what is theirs.
        Some((_, group)) => {
            (Some(group.spec.clone()), if group.obeys(user) { group.by } else { user })
        }
        None => (None, user),
    };
    let is_new = before.is_none();
    let mut spec = registration.onto(before.clone().unwrap_or_default())?;
    spec.listing = spec.listing.or(listing);
    let Registration {
        mut pids, keepers, in_place, progress_file, qmp, command, gangs, gate, ..
    } = registration;
    // Neither gate would pause such a process, even for a secure group.
    if keepers && in_place {
        return Err(bad("keepers and in_place do not go together"));
    }
    if !(1..=MOST_PIDS).contains(&pids.len()) {
        return Err(bad(format!("a registration needs at least one PID, and at most {MOST_PIDS}")));
    }
    if let Some((uid, file)) = by.zip(progress_file.clone()) {
        let rights = Rights::of(uid, pids.first().copied());
        if let Some(dir) = blocking::run(move || rights.barrier(&file)).await {
            let dir = dir.display();
            return Err(bad(format!("the progress file is in {dir}, which you may not enter")));
        }
    }
    check_name(&spec.name, by)?;
    let mut seen = BTreeSet::new();
    pids.retain(|pid| seen.insert(*pid));
    let mut roots: Vec<Root> = pids.iter().copied().map(Root::new).collect();
    roots.iter_mut().for_each(|root| (root.keeper, root.in_place) = (keepers, in_place));
    let qmp = qmp.map(|socket| Qmp { socket, pid: pids[0] });
    let (id, mut warnings) =
        add_processes(shared, spec, &roots, by, gate, progress_file, qmp).await?;
    shared.edit(|state| {
        confirm_share(state, id, before)?;
        if let Some(group) = state.registry.groups.get_mut(&id) {
            group.command = group.command.take().or(command.as_deref().map(shown));
            // One command that must stay whole keeps its group so.
            group.has_gangs = gangs && keepers && (is_new || group.has_gangs);
        }
        warnings.extend(checks::protection_faults(state, id));
        warnings.extend(state.sensors.instruments.blind());
        Ok(warnings)
    })
}

/// Adds processes that were named by PID, which no rule would find again.
pub async fn add_processes(
    shared: &Shared,
    spec: GroupSpec,
    roots: &[Root],
    by: Option<u32>,
    gate: Option<Gate>,
    progress_file: Option<PathBuf>,
    qmp: Option<Qmp>,
) -> anyhow::Result<(GroupId, Vec<String>)> {
    // A cluster manager's job of short steps would otherwise never leave its grace period.
    let routine = roots.iter().all(|root| root.in_place);
    let targets = roots.iter().copied().map(Target::Process).collect();
    let entry = Entry { spec, progress_file, targets, by, gate, owned_by_target: true, routine };
    let (id, warnings) = add_members(shared, entry).await?;
    shared.edit(|State { registry, host, .. }| {
        registry.groups.entry(id).and_modify(|group| {
            group.roots = Some(host.groups.roots(id));
            group.monitor = qmp.map(|qmp| Monitor::start(qmp, group.by)).or(group.monitor.take());
        });
    });
    Ok((id, warnings))
}

/// Makes a group or adds to it: all of the entry's targets, or on a refusal none. Returns the group, and warnings.
pub async fn add_members(shared: &Shared, entry: Entry) -> anyhow::Result<(GroupId, Vec<String>)> {
    // 1. Gangs give way.
    let is_secure = entry.spec.secure != Secure::Off;
    shared.edit(|state| {
        let gangs = match is_secure {
            true => state.registry.gangs().map(|(id, _)| id).collect(),
            false => host::gangs_in_the_way(&state.host.groups, &entry.targets),
        };
        for id in gangs {
            if state.registry.groups[&id].is_seen_by(entry.by) {
                state.let_go(id, Some("a registration takes precedence"));
            }
        }
    });
    // One of these processes may still be in the cgroup of a group that has just been let go.
    cgroups::remove_stale(shared).await;

    // 2. The name and the options are checked.
    let (id, user) = place(&shared.read(), &entry)?;
    let Entry { mut spec, progress_file, targets, by, gate, routine, .. } = entry;
    gate.map(checks::check_gate).transpose()?;
    spec.user = user;
    checks::admit(shared, id, &spec).await?;

    // 3. The processes are checked. An ordinary user may make no cgroup in a login session's, but can have a
    // scope of their own.
    let chosen = gate.unwrap_or(shared.read().host.chosen_gate(id));
    let leave_session = |pid| blocking::run(move || host::leave_session(proc_root(), pid));
    for target in targets.iter().filter(|_| !chosen.stops()) {
        if let Target::Process(Root { pid, keeper: false, in_place: false, .. }) = *target {
            leave_session(pid).await;
        }
    }
    let admit = |state: &mut State| {
        let gate = gate.unwrap_or(state.host.chosen_gate(id));
        NewMembers::admit(&mut state.host.groups, gate, id, &spec.name, &targets, by)
    };
    let mut admitted = shared.edit(admit);
    if let Err(Refusal::Foreground(pid, _)) = admitted
        && matches!(chosen, Gate::Auto | Gate::Freezer)
        && leave_session(pid).await
    {
        admitted = shared.edit(admit);
    }
    let mut members = admitted.map_err(bad)?;

    // 4. They are put behind their gate.
    if members.is_slow() {
        members = blocking::run(move || members.enclose()).await;
    }
    let warnings = shared.edit(|state| members.join(&mut state.host)).map_err(bad)?;
    // It may be stopped as soon as the scheduler knows of it, and a signal could send it to the background.
    if !chosen.stops() || is_secure {
        cgroups::review(shared, is_secure).await;
    }

    // 5. The scheduler is told.
    shared.edit(|state| {
        let known = state.registry.groups.get(&id).is_some_and(|group| group.spec == spec);
        let group = state.registry.enter(id, spec, by);
        group.gate = gate.or(group.gate);
        state.watch_progress(id, progress_file);
        if !(known && routine) {
            state.announce(id);
        }
    });
    Ok((id, warnings))
}

/// The group that an entry is for, and its owner.
fn place(state: &State, entry: &Entry) -> anyhow::Result<(GroupId, u32)> {
    checks::check_name(state, &entry.spec.name, entry.by)?;
    if let Some((id, group)) = state.registry.find(&entry.spec.name) {
        return Ok((id, group.spec.user));
    }
    let first = entry.targets.first().filter(|_| entry.owned_by_target);
    let owner = entry.by.or(first.and_then(|target| target.owner(proc_root())));
    let owner = owner.unwrap_or(rustix::process::geteuid().as_raw());
    state.registry.check_room(owner, state.setup.config.scheduler.search)?;
    Ok((state.registry.next_id(), owner))
}

/// Checks that a group has its share. If not, it gets its options of `before` back, and one that had
/// none leaves.
pub fn confirm_share(
    state: &mut State,
    id: GroupId,
    before: Option<GroupSpec>,
) -> anyhow::Result<()> {
    let outcome = checks::check_share(state, id, &before.clone().unwrap_or_default());
    outcome.inspect_err(|_| match before {
        Some(spec) => drop(state.respecify([(id, spec)])),
        None => state.remove(id),
    })
}
