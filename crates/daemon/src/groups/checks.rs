//! Refuses what a user may not ask for, or this machine cannot give.

use api::base::{bad, proc_root};
use api::protocol::options::Options;
use host::Gate;
use scheduler::{GroupSpec, Secure};
use types::GroupId;

use super::machine;
use super::registry::Registered;
use super::state::{Shared, State};

pub fn check_gate(gate: Gate) -> anyhow::Result<()> {
    match gate {
        Gate::Freezer => host::controls(proc_root()).0.map_err(|error| {
            bad(format!("cannot use the freezer: {error}; run as root, or use --gate signal"))
        }),
        Gate::Shim => shim::Shim::open().map(drop).map_err(|error| {
            bad(format!(
                "cannot use the shim: {error}; load it and run as root, or use --gate auto"
            ))
        }),
        _ => Ok(()),
    }
}

/// Says why no group will take turns behind this gate, if none will.
pub fn ungated(gate: Gate) -> Option<String> {
    let cause = (!gate.stops()).then(|| host::priority_gate(proc_root()).err())??;
    Some(format!("no job takes turns, as {}", host::lacking(&cause)))
}

/// Refuses an ordinary user the options that are an operator's.
pub fn permit(options: &Options, user: Option<u32>) -> anyhow::Result<()> {
    match user.is_some() && options.are_an_operators() {
        true => Err(bad(
            "those options bear on other users' groups, so they are for root and admin_group",
        )),
        false => Ok(()),
    }
}

/// Refuses a guarantee that cannot be given here.
pub fn check_means(spec: &GroupSpec) -> anyhow::Result<()> {
    match (spec.secure == Secure::Full).then(shim::Shim::open) {
        Some(Err(error)) => Err(bad(format!(
            "--secure full needs the shim, to sanitise cores and caches, and {error}; load it, or use --secure time"
        ))),
        _ => Ok(()),
    }
}

/// A daemon that is off would accept a secure group, and keep nobody from it.
pub fn check_on(state: &State, secure: Option<Secure>) -> anyhow::Result<()> {
    if secure.is_some_and(|level| level != Secure::Off) && state.decider.is_off() {
        return Err(bad("the daemon is off, and keeps nobody apart; say `consolidator on` first"));
    }
    Ok(())
}

pub fn name_in_use(name: &str) -> anyhow::Error {
    bad(format!("the name {name:?} is in use by someone else; choose another"))
}

/// Refuses a name that someone else's group has, or that their `run` is about to use.
pub fn check_name(state: &State, name: &str, user: Option<u32>) -> anyhow::Result<()> {
    let is_taken = state.registry.find(name).is_some_and(|(_, group)| group.by != user);
    if is_taken || state.sessions.is_reserved(name, user) { Err(name_in_use(name)) } else { Ok(()) }
}

/// Refuses what the policies could not give this group.
pub async fn admit(shared: &Shared, id: GroupId, spec: &GroupSpec) -> anyhow::Result<()> {
    check_means(spec)?;
    if spec.cpus.is_some() || spec.secure == Secure::Full {
        machine::follow(shared, true).await;
    }
    shared.read().decider.scheduler().admit(id, spec).map_err(bad)
}

/// Puts a group's share in force. Fails if it cannot have something that it asks for itself, and
/// did not `before`.
pub fn check_share(state: &mut State, id: GroupId, before: &GroupSpec) -> anyhow::Result<()> {
    let Some(Registered { spec, .. }) = state.registry.groups.get(&id) else { return Ok(()) };
    let full = spec.secure == Secure::Full && before.secure != Secure::Full;
    let needs = [
        full || spec.cpus.is_some() && spec.cpus != before.cpus,
        spec.cpu_cap.is_some() && spec.cpu_cap != before.cpu_cap,
        full,
    ];
    if needs.contains(&true) {
        state.end_pass();
    }
    let faults = state.host.shares.faults(&state.host.groups, id).into_iter().zip(needs);
    let fault = faults.filter(|(_, needed)| *needed).find_map(|(fault, _)| fault);
    fault.map(bad).map_or(Ok(()), Err)
}

/// What keeps a group from having its share, or its signal from being read.
pub fn protection_faults(state: &State, id: GroupId) -> Vec<String> {
    let Some(group) = state.registry.groups.get(&id) else { return Vec::new() };
    let (name, faults) =
        (&group.spec.name, state.host.shares.faults(&state.host.groups, id).into_iter().flatten());
    let unread = group.latency.iter().flat_map(|latency| &latency.fault);
    let unread = unread.map(|fault| format!("cannot read the latency of {name}: {fault}"));
    faults.map(|fault| format!("{name} is not held to its share: {fault}")).chain(unread).collect()
}
