//! Makes and ends groups.

use std::collections::BTreeSet;
use std::path::PathBuf;

use engine::{GroupId, GroupSpec, Listing, Secure};
use host::{Gate, Refusal, Root, Target};

use super::state::{Daemon, Shared};
use super::{checks, report};
use crate::base::input::bad;
use crate::base::paths::proc_root;
use crate::daemon::aside;
use crate::daemon::parts::registry::Registered;
use crate::daemon::readers::monitor::{Monitor, Qmp};
use crate::daemon::readers::rights::Rights;
use crate::protocol::messages::{Registration, shown};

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

/// Removes the cgroups that groups have left behind.
pub async fn tidy(shared: &Shared) {
    if let Some(mut leftovers) = shared.edit(|daemon| daemon.host.take_leftovers()) {
        let leftovers = aside::run(move || {
            leftovers.remove();
            leftovers
        })
        .await;
        shared.edit(|daemon| daemon.host.settle(leftovers));
    }
}

/// While tenants are kept apart, has the freezer hold what signals would. Otherwise undoes that.
pub async fn follow_tenants(shared: &Shared) {
    prepare_gates(shared, false).await;
}

/// With `a_tenant_comes`, that is done for a secure group that the registry does not have yet.
async fn prepare_gates(shared: &Shared, a_tenant_comes: bool) {
    let is_apart = |group: &Registered| group.spec.secure != Secure::Off;
    let has_tenants = a_tenant_comes || shared.read().registry.groups.values().any(is_apart);
    let apart = has_tenants && !shared.read().decider.is_off();
    shared.edit(|daemon| daemon.host.review_gates(apart));
    tidy(shared).await;
    if let Some(mut caging) = shared.edit(|daemon| daemon.host.begin_caging(apart)) {
        let caging = aside::run(move || {
            caging.enclose();
            caging
        })
        .await;
        shared.edit(|daemon| daemon.host.finish_caging(caging));
    }
    tidy(shared).await;
}

/// Returns the group, and warnings.
pub async fn enrol(shared: &Shared, entry: Entry) -> anyhow::Result<(GroupId, Vec<String>)> {
    shared.edit(|daemon| {
        let is_secure = entry.spec.secure != Secure::Off;
        let all = daemon.registry.gangs().map(|(id, _)| id).collect();
        let gangs = if is_secure { all } else { daemon.host.gangs_in_the_way(&entry.targets) };
        for id in gangs {
            if daemon.registry.groups[&id].is_seen_by(entry.by) {
                daemon.let_go(id, Some("a registration takes precedence"));
            }
        }
    });
    // One of these processes may still be in the cgroup of a group that has just been let go.
    tidy(shared).await;
    let (id, user) = place(&shared.read(), &entry)?;
    let Entry { mut spec, progress_file, targets, by, gate, routine, .. } = entry;
    gate.map(checks::check_gate).transpose()?;
    spec.user = user;
    checks::admit(shared, id, &spec).await?;
    let chosen = gate.unwrap_or(shared.read().host.chosen_gate(id));
    // An ordinary user may make no cgroup in a login session's, but can have a scope of their own.
    for target in
        targets.iter().filter(|_| !chosen.stops() && !rustix::process::geteuid().is_root())
    {
        if let Target::Process(Root { pid, keeper: false, in_place: false, .. }) = *target {
            aside::run(move || host::leave_session(proc_root(), pid)).await;
        }
    }
    let begin =
        || shared.edit(|daemon| daemon.host.begin_register(id, &spec.name, &targets, by, gate));
    let mut begun = begin();
    if let Err(Refusal::Foreground(pid, _)) = begun
        && matches!(chosen, Gate::Auto | Gate::Freezer)
        && aside::run(move || host::leave_session(proc_root(), pid)).await
    {
        begun = begin();
    }
    let mut enrolment = begun.map_err(bad)?;
    if enrolment.is_slow() {
        enrolment = aside::run(move || {
            enrolment.enclose();
            enrolment
        })
        .await;
    }
    let warnings = shared.edit(|daemon| daemon.host.finish_register(enrolment)).map_err(bad)?;
    // It may be stopped as soon as the engine knows of it, and a signal could send it to the background.
    if !chosen.stops() || spec.secure != Secure::Off {
        prepare_gates(shared, spec.secure != Secure::Off).await;
    }
    shared.edit(|daemon| {
        let known = daemon.registry.groups.get(&id).is_some_and(|group| group.spec == spec);
        let group = daemon.registry.enter(id, spec, by);
        group.gate = gate.or(group.gate);
        daemon.watch_progress(id, progress_file);
        if !(known && routine) {
            daemon.announce(id);
        }
        Ok((id, warnings))
    })
}

/// The group that an entry is for, and its owner.
fn place(daemon: &Daemon, entry: &Entry) -> anyhow::Result<(GroupId, u32)> {
    checks::check_name(daemon, &entry.spec.name, entry.by)?;
    if let Some((id, group)) = daemon.registry.find(&entry.spec.name) {
        return Ok((id, group.spec.user));
    }
    let first = entry.targets.first().filter(|_| entry.owned_by_target);
    let owner = entry.by.or(first.and_then(|target| daemon.host.owner(target)));
    let owner = owner.unwrap_or(rustix::process::geteuid().as_raw());
    daemon.registry.check_room(owner, daemon.setup.config.scheduler.search)?;
    Ok((daemon.registry.next_id(), owner))
}

/// Enrols processes that were named by PID, which no rule would find again.
pub async fn enrol_by_pid(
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
    let (id, warnings) = enrol(shared, entry).await?;
    shared.edit(|Daemon { registry, host, .. }| {
        registry.groups.entry(id).and_modify(|group| {
            group.roots = Some(host.roots(id));
            group.monitor = qmp.map(|qmp| Monitor::start(qmp, group.by)).or(group.monitor.take());
        });
    });
    Ok((id, warnings))
}

/// Checks that a group has its share. If not, it gets its options of `before` back, and one that had
/// none leaves.
pub fn confirm_share(
    daemon: &mut Daemon,
    id: GroupId,
    before: Option<GroupSpec>,
) -> anyhow::Result<()> {
    let outcome = checks::check_share(daemon, id, &before.clone().unwrap_or_default());
    outcome.inspect_err(|_| match before {
        Some(spec) => drop(daemon.respecify([(id, spec)])),
        None => daemon.remove(id),
    })
}

/// Returns warnings.
pub async fn register(
    shared: &Shared,
    registration: Registration,
    listing: Option<Listing>,
    user: Option<u32>,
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
        if let Some(dir) = aside::run(move || rights.barrier(&file)).await {
            let dir = dir.display();
            return Err(bad(format!("the progress file is in {dir}, which you may not enter")));
        }
    }
    let mut seen = BTreeSet::new();
    pids.retain(|pid| seen.insert(*pid));
    let mut roots: Vec<Root> = pids.iter().copied().map(Root::new).collect();
    roots.iter_mut().for_each(|root| (root.keeper, root.in_place) = (keepers, in_place));
    let qmp = qmp.map(|socket| Qmp { socket, pid: pids[0] });
    let (id, mut warnings) =
        enrol_by_pid(shared, spec, &roots, by, gate, progress_file, qmp).await?;
    shared.edit(|daemon| {
        confirm_share(daemon, id, before)?;
        if let Some(group) = daemon.registry.groups.get_mut(&id) {
            group.command = group.command.take().or(command.as_deref().map(shown));
            // One command that must stay whole keeps its group so.
            group.has_gangs = gangs && keepers && (is_new || group.has_gangs);
        }
        warnings.extend(report::protection_faults(daemon, id));
        warnings.extend(daemon.readers.instruments.blind());
        Ok(warnings)
    })
}

/// Ends the group or the rules of this name.
pub fn unregister(daemon: &mut Daemon, name: &str, user: Option<u32>) -> anyhow::Result<()> {
    let rule = daemon.rulebook.of(user).find(|standing| standing.rule.name == name);
    let had_rules = rule.is_some();
    if rule.is_some_and(|standing| standing.configured) {
        return Err(bad(format!(
            "{name} comes from the config; remove its rule there, and reload"
        )));
    }
    if had_rules {
        daemon.rulebook.rules.retain(|standing| standing.rule.name != name);
        daemon.registry.made_by(name).into_iter().for_each(|id| daemon.remove(id));
    }
    match daemon.registry.find(name).filter(|(_, group)| group.is_seen_by(user)) {
        None if had_rules => {}
        None => return Err(bad(format!("there is no group {name:?}; `status` lists them"))),
        Some((_, Registered { found: Some(_), .. })) => {
            return Err(bad(format!(
                "{name} is a gang, and would be found again; register its processes with --never-pause, or start it with CONSOLIDATOR=off"
            )));
        }
        Some((_, group)) if !group.obeys(user) => {
            return Err(bad(format!(
                "{name} was registered by an operator, so only one can let it go"
            )));
        }
        Some((_, Registered { rule: Some(rule), .. })) if !had_rules => {
            return Err(bad(format!(
                "the rule {rule} would match it again; unregister {rule} instead"
            )));
        }
        Some((id, _)) => daemon.remove(id),
    }
    // Another rule may match what has been let go.
    daemon.rulebook.rescan = true;
    Ok(())
}
