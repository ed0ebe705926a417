//! [`Host`], which holds all that a daemon has done to the machine.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use types::{GroupId, Plan};

use crate::apply::handover::TenantSwitch;
use crate::apply::leases::Leases;
use crate::apply::shares::ShareEnforcer;
use crate::apply::{self, tenant_freezers};
use crate::discover::target::Root;
use crate::gate::gates::{Gate, Gates};
use crate::gate::{freezer, salvage};
use crate::groups::offload::Offload;
use crate::groups::table::GroupTable;
use crate::members::forks::Forks;
use crate::procfs::process::Identity;
use crate::procfs::procs::Procs;
use crate::undo::lock::{Lock, UndoError};

/// Once nothing has been paused for this long, threads leave the priority gate's cgroups.
const GATES_KEPT: Duration = Duration::from_secs(2);

/// The registered groups, and every change that has been made to them. Its methods are the steps that need
/// several of its parts.
#[derive(Debug)]
#[allow(missing_docs, reason = "each part's type says what it is")]
pub struct Host {
    pub groups: GroupTable,
    pub gates: Gates,
    pub shares: ShareEnforcer,
    pub tenants: TenantSwitch,
    pub offload: Offload,
    leases: Leases,
    /// When a plan last paused any group.
    last_pause: Instant,
}

/// Whether the freezer and fork events can be used by this process, and if not, why.
pub fn controls(proc_root: &Path) -> (io::Result<()>, io::Result<()>) {
    let freezer = freezer::parent_for(&Procs::new(proc_root), std::process::id() as i32);
    (freezer.map(drop), Forks::open().map(drop))
}

/// For when an undo log is damaged: resumes a saved group's processes, whoever stopped them, and
/// removes its cgroups. Returns how many processes and cgroups that was.
pub fn salvage(proc_root: &Path, roots: &[Root]) -> usize {
    let known =
        roots.iter().filter_map(|root| Some(Identity { pid: root.pid, start: root.start? }));
    known.map(|root| salvage::free(proc_root, root)).sum()
}

impl Host {
    /// Begins a new undo log in the locked directory, which must have been restored.
    pub fn new(
        proc_root: &Path,
        sys_root: &Path,
        lock: &Lock,
        gate: Gate,
    ) -> Result<Self, UndoError> {
        let procs = Procs::new(proc_root);
        Ok(Self {
            shares: ShareEnforcer::new(&procs, sys_root),
            groups: GroupTable::new(procs, lock)?,
            gates: Gates::new(gate),
            tenants: TenantSwitch::default(),
            offload: Offload::default(),
            leases: Leases::new(&lock.dir),
            last_pause: Instant::now(),
        })
    }

    /// The gate of this group, or if there is no such group, the one that it would get.
    pub fn chosen_gate(&self, id: GroupId) -> Gate {
        self.groups.get(id).map_or(self.gates.choice, |group| group.chosen)
    }

    /// Call from time to time, and then remove the stale cgroups. While tenants are kept `apart`, every pause
    /// is a stop. A cgroup that has one of the priority gate's in it takes none of the freezer's.
    pub fn review_gates(&mut self, apart: bool) {
        self.gates.must_stop = apart;
        let table = &mut self.groups;
        for group in table.groups.values_mut().filter(|group| apart && group.is_held()) {
            // The next plan pauses it again. Should this fail, so will that, which reports it.
            let _ = group.resume(&table.procs, &mut table.log);
        }
        if apart || self.last_pause.elapsed() >= GATES_KEPT {
            table.open_gates();
        }
        if !apart {
            tenant_freezers::open(table);
        }
    }

    /// Resumes a group, undoes every change to it, and forgets it. Its cgroups become stale.
    pub fn release(&mut self, id: GroupId) {
        self.shares.unlimit(&mut self.groups, id);
        self.groups.remove(id);
        self.offload.newcomers.remove(&id);
    }

    /// Makes the differences between the plan and what is in force. Returns the groups that
    /// cannot be paused, and why; those are left running.
    pub fn apply(&mut self, plan: &Plan) -> Vec<(GroupId, String)> {
        if !plan.paused.is_empty() {
            self.last_pause = Instant::now();
        }
        let leases =
            plan.leases.iter().filter_map(|(id, lease)| Some((self.groups.get(*id)?, lease)));
        let leases = leases.flat_map(|(group, lease)| {
            group.meter.busy.calmable.iter().map(move |pid| (*pid, lease))
        });
        if let Err(error) = self.leases.grant(leases) {
            tracing::debug!("jobs go by the load that they see, for want of leases: {error}");
        }
        apply::apply(&mut self.groups, &self.gates, &mut self.shares, &mut self.tenants, plan)
    }
}
