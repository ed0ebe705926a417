//! Whose processes may be taken for gangs without having been registered.

use std::path::Path;
use std::time::Instant;

use super::members::GangMembers;
use crate::cgroup;
use crate::discover::finder::{Finder, Kind, Selector};
use crate::gate::gates::Gate;
use crate::procfs::procs::Procs;

/// Below this are the accounts of the system, and so is `nobody`.
const FIRST_USER: u32 = 1000;
const NOBODY: u32 = 65534;

/// Matches a process that any of its entries does.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    /// Real uids.
    pub users: Vec<u32>,
    /// Units and programs.
    pub selectors: Vec<Selector>,
}

/// Some processes among which gangs are looked for. The default is all but the system's services.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScanScope {
    /// Only this user's.
    pub user: Option<u32>,
    /// Only this process and its descendants, even if they are a service's.
    pub below: Option<i32>,
    /// The system's services that belong too.
    pub include: Filter,
    /// Those that are left alone in any case.
    pub exclude: Filter,
    /// The gate for what is found, if that is not the daemon's.
    pub gate: Option<Gate>,
}

impl Filter {
    fn matches(&self, procs: &Procs, gang_members: &GangMembers, cgroup: &Path) -> bool {
        let (pid, now) = ([gang_members.who.pid], Instant::now());
        self.users.contains(&gang_members.user)
            || self.selectors.iter().any(|selector| match selector.kind() {
                Kind::Unit => {
                    cgroup.ancestors().any(|dir| selector.matches_unit(cgroup::name(dir)))
                }
                _ => !Finder::new(procs.root()).find(selector, None, Some(&pid), now).is_empty(),
            })
    }
}

impl ScanScope {
    /// Whether all of these processes are within it.
    pub(crate) fn covers(&self, members: &[&GangMembers]) -> bool {
        members.iter().all(|gang_members| {
            self.user.is_none_or(|uid| uid == gang_members.user)
                && self.below.is_none_or(|pid| gang_members.lineage.contains(&pid))
        })
    }

    /// Why a process that it covers is left alone, if it is.
    pub(crate) fn objection(
        &self,
        procs: &Procs,
        gang_members: &GangMembers,
    ) -> Option<&'static str> {
        let cgroup = procs.cgroup(gang_members.who.pid, "").unwrap_or_default();
        let is_the_systems = match cgroup::systemd_runs() {
            true => !cgroup.iter().any(|part| part == "user.slice"),
            // Only its account tells, and whoever asks for their own processes means them all.
            false => {
                self.user.is_none()
                    && (gang_members.user < FIRST_USER || gang_members.user == NOBODY)
            }
        };
        if self.exclude.matches(procs, gang_members, &cgroup) {
            return Some("auto_exclude names it");
        }
        (is_the_systems
            && self.below.is_none()
            && !self.include.matches(procs, gang_members, &cgroup))
        .then_some("it is one of the system's services, and auto_include does not name it")
    }
}
