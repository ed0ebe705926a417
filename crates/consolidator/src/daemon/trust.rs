//! The daemon's part in keeping tenants apart: what a secure group needs of this machine, and the
//! mark by which the end of its isolation is reported.

use engine::report::Phase;
use engine::{GroupSpec, Secure};

use super::state::Daemon;
use crate::input::bad;
use crate::runtime;

/// Refuses a guarantee that cannot be given here.
pub fn check_means(spec: &GroupSpec) -> anyhow::Result<()> {
    match (spec.secure == Secure::Full).then(shim::Shim::open) {
        Some(Err(error)) => Err(bad(format!(
            "--secure full needs the shim, to sanitise cores and caches, and {error}; load it, or use --secure time"
        ))),
        _ => Ok(()),
    }
}

impl Daemon {
    /// Keeps the names of the secure groups in a file, for whoever comes after this daemon.
    pub fn mark_isolation(&mut self) {
        let secure = self.groups.values().filter(|group| group.spec.secure != Secure::Off);
        let names = secure.map(|group| group.spec.name.as_str()).collect::<Vec<_>>().join(", ");
        if self.marked.as_ref() != Some(&names) {
            self.marked = runtime::mark_isolation(&self.dir, &names).ok().map(|()| names);
        }
    }

    /// A daemon that is off would accept the group, and keep nobody from it.
    pub fn check_on(&self, secure: Option<Secure>) -> anyhow::Result<()> {
        match secure.is_some_and(|level| level != Secure::Off) && self.engine.phase() == Phase::Off
        {
            true => {
                Err(bad("the daemon is off, and keeps nobody apart; say `consolidator on` first"))
            }
            false => Ok(()),
        }
    }

    /// Logs and remembers the first sign that a secure group has not been kept apart.
    pub fn watch_isolation(&mut self) {
        let now = self.host.handovers();
        let before = std::mem::replace(&mut self.handovers, now.clone());
        if self.lost_isolation.is_some() || self.marked.as_ref().is_none_or(String::is_empty) {
            return;
        }
        let cause = match self.engine.view(None).breaches().into_iter().next() {
            _ if self.guardian.is_none() => {
                Some("nothing was paused, for want of a guardian".into())
            }
            None if now.breaches > before.breaches => {
                Some("a group was on a CPU in another tenant's turn".into())
            }
            None => self.full_fault(now.failed > before.failed),
            cause => cause,
        };
        self.lost_isolation = cause.map(|cause| format!("isolation was lost: {cause}"));
        self.lost_isolation.iter().for_each(|loss| tracing::error!("{loss}"));
    }

    /// What has kept a fully secure group from being sanitised, or from its own cores and ways.
    fn full_fault(&self, unsanitised: bool) -> Option<String> {
        let mut full = self.groups.iter().filter(|(_, group)| group.spec.secure == Secure::Full);
        full.find_map(|(id, _)| {
            let cause = self.host.handovers().unsanitised.as_deref().filter(|_| unsanitised);
            let has_ways = self.engine.plan().shares.get(id).is_some_and(|s| s.ways.is_some());
            let intruder = self.groups.keys().find_map(|other| self.host.limit_faults(*other)[0]);
            let shared = self.host.limit_faults(*id)[2].or(intruder).filter(|_| has_ways);
            cause
                .map(|cause| format!("a hand-over was not sanitised: {cause}"))
                .or(shared.map(Into::into))
        })
    }

    /// For an operator's `status`.
    pub fn trust_notes(&self) -> Vec<String> {
        let mut notes: Vec<String> = self.lost_isolation.iter().cloned().collect();
        notes.extend(self.watch.as_ref().and_then(|watch| watch.note()));
        notes.extend(self.survey.as_ref().and_then(|survey| survey.as_ref().err()).cloned());
        let needs =
            self.groups.values().any(|group| group.spec.secure == Secure::Full || group.penalised);
        let unsanitised = self.host.handovers().unsanitised.iter().filter(|_| needs);
        notes.extend(
            unsanitised
                .map(|cause| format!("cores and caches are handed over unsanitised: {cause}")),
        );
        let suspects = self.groups.values().filter(|group| group.suspect);
        notes.extend(suspects.map(|group| {
            format!("{} is suspected of using a cache side channel", group.spec.name)
        }));
        notes
    }
}
