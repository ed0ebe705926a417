//! Keeps the groups' cgroups as their gates need them. Each change is slow, and is made on another thread.

use host::TenantFreezers;
use scheduler::Secure;

use super::registry::Registered;
use super::state::Shared;
use crate::blocking;

/// Removes the cgroups that groups have left behind.
pub async fn remove_stale(shared: &Shared) {
    if let Some(mut stale) = shared.edit(|state| state.host.groups.take_stale()) {
        let stale = blocking::run(move || {
            stale.remove();
            stale
        })
        .await;
        shared.edit(|state| state.host.groups.settle(stale));
    }
}

/// While tenants are kept apart, has the freezer hold what signals would. Otherwise undoes that. With
/// `a_tenant_comes`, that is done for a secure group that the registry does not have yet.
pub async fn review(shared: &Shared, a_tenant_comes: bool) {
    let is_apart = |group: &Registered| group.spec.secure != Secure::Off;
    let has_tenants = a_tenant_comes || shared.read().registry.groups.values().any(is_apart);
    let apart = has_tenants && !shared.read().decider.is_off();
    shared.edit(|state| state.host.review_gates(apart));
    remove_stale(shared).await;
    if apart && let Some(plan) = shared.edit(|state| TenantFreezers::plan(&mut state.host.groups)) {
        let enclosed = blocking::run(move || plan.enclose()).await;
        shared.edit(|state| enclosed.join(&mut state.host.groups));
        remove_stale(shared).await;
    }
}
