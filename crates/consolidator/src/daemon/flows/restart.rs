//! Saves what the next daemon will need, and takes up what the last one had.

use engine::Event;

use super::groups;
use super::state::{Daemon, Shared};
use crate::base::input::bad;
use crate::daemon::parts::registry::Registered;
use crate::daemon::parts::rulebook::Standing;
use crate::daemon::parts::store::{Rules, SavedGroup, SavedRule, Store};

/// Processes that have ended since are passed over.
pub async fn take_up(shared: &Shared, store: &mut Store) -> anyhow::Result<()> {
    if store.rules().any(|saved| saved.off) {
        shared.edit(|daemon| daemon.tell(Event::Enable(false)));
    }
    for SavedRule { rule, by } in store.rules().flat_map(|saved| &saved.rules) {
        let standing = Standing::new(rule.clone(), *by, false)?;
        shared.edit(|daemon| daemon.rulebook.rules.push(standing));
    }
    for SavedGroup { spec, by, command, progress_file, qmp, roots, gangs, gate } in store.groups() {
        spec.check().map_err(bad)?;
        for root in roots.chunks(1) {
            let (file, qmp) = (progress_file.clone(), qmp.clone());
            match groups::enrol_by_pid(shared, spec.clone(), root, *by, *gate, file, qmp).await {
                Ok((id, _)) => shared.edit(|daemon| {
                    let restore = |group: &mut Registered| {
                        (group.command, group.has_gangs) = (command.clone(), *gangs)
                    };
                    daemon.registry.groups.entry(id).and_modify(restore);
                }),
                Err(error) => {
                    tracing::info!("a process of {} is not taken up again: {error:#}", spec.name)
                }
            }
        }
    }
    save_rules(shared, store).await
}

/// Looks at which processes head each group now, as those that were registered may have ended.
pub fn refresh_roots(Daemon { registry, host, .. }: &mut Daemon) {
    for (id, group) in &mut registry.groups {
        group.roots.iter_mut().for_each(|roots| *roots = host.roots(*id));
    }
}

/// `status` reports a failure too.
pub async fn save_groups(shared: &Shared, store: &mut Store) -> anyhow::Result<()> {
    if shared.read().life.evicted {
        return Ok(());
    }
    let saved = |group: &Registered| {
        Some(SavedGroup {
            roots: group.roots.clone()?,
            spec: group.spec.clone(),
            by: group.by,
            gangs: group.has_gangs,
            gate: group.gate,
            command: group.command.clone(),
            progress_file: group.progress.as_ref().map(|progress| progress.path.clone()),
            qmp: group.monitor.as_ref().map(|monitor| monitor.qmp.clone()),
        })
    };
    let groups = shared.read().registry.groups.values().filter_map(saved).collect();
    let outcome = store.save_groups(groups).await;
    shared.edit(|daemon| daemon.unsaved = outcome.as_ref().err().map(|error| format!("{error:#}")));
    outcome
}

pub async fn save_rules(shared: &Shared, store: &mut Store) -> anyhow::Result<()> {
    if shared.read().life.evicted {
        return Ok(());
    }
    let saved = |one: &Standing| {
        (!one.configured).then(|| SavedRule { rule: one.rule.clone(), by: one.by })
    };
    let rules = shared.read().rulebook.of(None).filter_map(saved).collect();
    let off = shared.read().decider.is_off();
    store.save_rules(Rules { off, rules }).await
}
