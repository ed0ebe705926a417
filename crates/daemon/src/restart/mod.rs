//! Saves what the next daemon will need, and takes up what the last one had.

pub mod history;
pub mod store;

use api::base::bad;
use scheduler::Event;

use crate::daemon::Daemon;
use crate::groups::register;
use crate::groups::registry::Registered;
use crate::groups::state::{Shared, State};
use crate::rules::table::ActiveRule;
use store::{SavedGroup, SavedRule, SavedRules, Store};

/// Processes that have ended since are passed over.
pub async fn take_up(daemon: &Daemon, store: &mut Store) -> anyhow::Result<()> {
    let shared = &daemon.state;
    if store.rules().any(|saved| saved.off) {
        shared.edit(|state| state.tell(Event::Enable(false)));
    }
    for SavedRule { rule, by } in store.rules().flat_map(|saved| &saved.rules) {
        let active = ActiveRule::new(rule.clone(), *by, false)?;
        daemon.rules.table.borrow_mut().rules.push(active);
    }
    for SavedGroup { spec, by, command, progress_file, qmp, roots, gangs, gate } in store.groups() {
        spec.check().map_err(bad)?;
        for root in roots.chunks(1) {
            let (file, qmp) = (progress_file.clone(), qmp.clone());
            let added = async {
                daemon.rules.check_name(&spec.name, *by)?;
                register::add_processes(shared, spec.clone(), root, *by, *gate, file, qmp).await
            };
            match added.await {
                Ok((id, _)) => shared.edit(|state| {
                    let restore = |group: &mut Registered| {
                        (group.command, group.has_gangs) = (command.clone(), *gangs)
                    };
                    state.registry.groups.entry(id).and_modify(restore);
                }),
                Err(error) => {
                    tracing::info!("a process of {} is not taken up again: {error:#}", spec.name)
                }
            }
        }
    }
    save_rules(daemon, store).await
}

/// Looks at which processes head each group now, as those that were registered may have ended.
pub fn refresh_roots(State { registry, host, .. }: &mut State) {
    for (id, group) in &mut registry.groups {
        group.roots.iter_mut().for_each(|roots| *roots = host.groups.roots(*id));
    }
}

/// `status` reports a failure too.
pub async fn save_groups(shared: &Shared, store: &mut Store) -> anyhow::Result<()> {
    if shared.read().lifecycle.evicted {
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
    shared.edit(|state| state.unsaved = outcome.as_ref().err().map(|error| format!("{error:#}")));
    outcome
}

pub async fn save_rules(daemon: &Daemon, store: &mut Store) -> anyhow::Result<()> {
    let shared = &daemon.state;
    if shared.read().lifecycle.evicted {
        return Ok(());
    }
    let saved = |one: &ActiveRule| {
        (!one.configured).then(|| SavedRule { rule: one.rule.clone(), by: one.by })
    };
    let rules = daemon.rules.table.borrow().of(None).filter_map(saved).collect();
    let off = shared.read().decider.is_off();
    store.save_rules(SavedRules { off, rules }).await
}
