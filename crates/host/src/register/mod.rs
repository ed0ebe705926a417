//! Takes processes and cgroups into a group, in three steps: they are admitted, moved into cgroups of
//! ours, and joined to the group. Only the second step is slow, and it needs nothing of the rest.

pub(crate) mod admission;

use std::io;
use std::path::PathBuf;

use types::GroupId;

use crate::cgroup;
use crate::discover::target::{Root, Target};
use crate::gate::foreign::Foreign;
use crate::gate::freezer::Freezer;
use crate::gate::gates::{Gate, Gates};
use crate::gate::priority::lacking;
use crate::gate::stale::StaleCgroups;
use crate::groups::group::Group;
use crate::groups::table::{GroupTable, watch};
use crate::host::Host;
use crate::members::forks::Forks;
use crate::procfs::procs::Procs;
use admission::{Admission, Admitted, Refusal};

/// A process on its way into a group.
#[derive(Debug)]
struct NewProcess {
    root: Root,
    /// The cgroup that is planned for it, or why one that it should have had cannot be.
    freezer: Option<io::Result<Freezer>>,
    /// Those of its processes that no cgroup of ours holds. Their descendants count too.
    loose: Vec<i32>,
    /// What the user should know, should it be paused by signals.
    risk: Option<String>,
}

/// What a registration adds to a group. [`Self::admit`] checks it, [`Self::enclose`] does the slow part on any
/// thread, and [`Self::join`] completes it. One registration must end before the next begins.
#[derive(Debug)]
#[must_use]
pub struct NewMembers {
    id: GroupId,
    name: String,
    /// The ordinary user who asks.
    user: Option<u32>,
    gate: Gate,
    procs: Procs,
    processes: Vec<NewProcess>,
    /// Other people's cgroups, and whether the freezer pauses each.
    cgroups: Vec<(PathBuf, bool)>,
    /// The processes to leave where they are: ours, and those that the group has otherwise.
    except: Vec<i32>,
    /// The cgroups that could not be filled.
    failed: StaleCgroups,
}

impl NewMembers {
    /// Admits all of `targets`, or on a refusal none. It changes nothing but the undo log.
    /// `user` is the ordinary user who asks.
    pub fn admit(
        table: &mut GroupTable,
        gate: Gate,
        id: GroupId,
        name: &str,
        targets: &[Target],
        user: Option<u32>,
    ) -> Result<Self, Refusal> {
        table.follow_forks();
        table.update(id);
        let us = rustix::process::geteuid();
        let user = user.or((!us.is_root()).then_some(us.as_raw()));
        let admission = Admission { table, id, gate, user };
        let held = table.groups.get(&id).map(Group::all_pids).unwrap_or_default();
        let (mut admitted, mut cgroups, mut except) = (Vec::new(), Vec::new(), held.clone());
        for target in targets {
            match target {
                Target::Process(root) => admitted.push(admission.admit(*root)?),
                Target::Cgroup { dir, container } => {
                    let (freezes, inside) =
                        (admission.admit_cgroup(dir, *container)?, cgroup::processes(dir));
                    if freezes && inside.iter().any(|pid| held.contains(pid)) {
                        let cause = "part of it is in this group already";
                        return Err(Refusal::Cgroup(dir.clone(), cause.into()));
                    }
                    cgroups.push((dir.clone(), freezes));
                    except.extend(inside);
                }
            }
        }
        except.extend(&table.protected);
        let mut processes: Vec<NewProcess> = Vec::new();
        for Admitted { process, root, freezer, risk } in admitted {
            // One that descends from an earlier one comes along with that.
            let mut lineage = table.procs.ancestors(root.pid).map(|up| up.pid).chain([root.pid]);
            let comes_along =
                lineage.any(|pid| processes.iter().any(|earlier| earlier.root.pid == pid));
            if !comes_along && !except.contains(&root.pid) {
                let plan = || Freezer::plan(&table.procs, &mut table.log, process, root.keeper);
                processes.push(NewProcess {
                    root,
                    freezer: freezer.then(plan),
                    loose: vec![root.pid],
                    risk,
                });
            }
        }
        let procs = table.procs.clone();
        Ok(Self {
            id,
            name: name.into(),
            user,
            gate,
            procs,
            processes,
            cgroups,
            except,
            failed: StaleCgroups::default(),
        })
    }

    /// Whether [`Self::enclose`] has anything to do.
    pub fn is_slow(&self) -> bool {
        self.processes.iter().any(|it| it.freezer.is_some())
    }

    /// Moves the processes that the freezer is to pause into cgroups of their own.
    pub fn enclose(mut self) -> Self {
        let mut except = self.except.clone();
        for process in &mut self.processes {
            if let Some(Ok(freezer)) = &process.freezer {
                match freezer.fill(&self.procs, &except) {
                    Ok(elsewhere) => (process.loose, process.risk) = (elsewhere, None),
                    Err(error) => {
                        self.failed.add(process.freezer.replace(Err(error)).and_then(Result::ok));
                        self.failed.remove();
                    }
                }
            }
            except.push(process.root.pid);
        }
        self
    }

    /// Makes a group of it, which is not yet in the table. Also returns warnings for the user.
    fn assemble(
        mut self,
        table: &mut GroupTable,
        gates: &mut Gates,
    ) -> Result<(Group, Vec<String>), Refusal> {
        std::mem::take(&mut self.failed).settle(&mut table.log);
        let mut group = Group::new(&self.name);
        group.family.user = self.user;
        group.family.in_place = self.processes.iter().any(|it| it.root.in_place);
        let mut outcome = Ok(());
        for NewProcess { root: Root { pid, keeper, .. }, freezer, .. } in &mut self.processes {
            match freezer.take() {
                Some(Ok(freezer)) => group.freezers.push(freezer),
                Some(Err(error)) if self.gate == Gate::Freezer || !*keeper => {
                    outcome = outcome.and(Err(Refusal::NoFreezer(*pid, error)));
                }
                Some(Err(error)) => tracing::info!("process {pid} is paused by signals: {error}"),
                None => {}
            }
        }
        if let Err(refusal) = outcome.and_then(|()| self.take_hold(&mut group, table, gates)) {
            group.release(&table.procs, &mut table.log, &mut table.stale);
            return Err(refusal);
        }
        let pid = group.all_pids().first().copied().unwrap_or(std::process::id() as i32);
        group.choose_gate(&table.procs, self.gate, pid);
        // A job that we launch is calmed instead, and its launcher says what more could be gained.
        let is_launched = self.processes.iter().any(|it| it.root.keeper);
        let obstacles =
            group.priority.iter().flat_map(|gate| &gate.obstacle).filter(|_| !is_launched);
        let ungated =
            obstacles.map(|cause| format!("{} takes no turns, as {}", self.name, lacking(cause)));
        let warnings = self.processes.into_iter().filter_map(|it| it.risk).chain(ungated).collect();
        Ok((group, warnings))
    }

    /// Gives `group` all that no cgroup of ours holds.
    fn take_hold(
        &mut self,
        group: &mut Group,
        table: &mut GroupTable,
        gates: &mut Gates,
    ) -> Result<(), Refusal> {
        let procs = &self.procs;
        for (dir, freezes) in &self.cgroups {
            let mut take = || {
                group
                    .foreigns
                    .push(Foreign::new(dir, freezes.then(|| gates.writes()).transpose()?)?);
                group.gather(procs)
            };
            take().map_err(|error| Refusal::Cgroup(dir.clone(), error.to_string()))?;
        }
        // Listen before looking, so that no fork falls between the two.
        if self.processes.iter().any(|new| !new.loose.is_empty())
            || !group.family.members.is_empty()
        {
            table.forks.get_or_insert_with(Forks::open);
        }
        self.except.extend(group.freezers.iter().flat_map(Freezer::pids));
        for NewProcess { root, loose, .. } in &self.processes {
            let mut adopt = || {
                for &pid in loose {
                    group.family.adopt(procs, pid, root.keeper && pid == root.pid)?;
                }
                group.family.search(procs, &self.except)
            };
            adopt().map_err(|error| Refusal::Io(root.pid, error))?;
        }
        Ok(())
    }

    /// Makes the group, or adds to it. Returns warnings for the user. No other group is touched.
    pub fn join(self, host: &mut Host) -> Result<Vec<String>, Refusal> {
        let (id, gate) = (self.id, self.gate);
        host.shares.newcomers.insert(id);
        host.offload.newcomers.insert(id);
        let Host { groups: table, gates, tenants, .. } = host;
        let (mut new, mut warnings) = self.assemble(table, gates)?;
        // What it has done so far is no part of the present window's work.
        new.read(&table.procs, &table.scanner, true, true);
        new.freezers.iter().for_each(|freezer| watch(&table.exits, &freezer.root, id));
        if let Some(group) = table.groups.get_mut(&id) {
            // The next plan pauses it again, with its newcomers. One that is paused to keep tenants
            // apart must not run even for that moment.
            let stays_paused = tenants.doubt(id);
            let resumes = !stays_paused && group.paused_at.is_some();
            let resumed = resumes.then(|| group.resume(&table.procs, &mut table.log));
            if gate != group.chosen && group.paused_at.is_none() {
                group.priority.iter_mut().for_each(|gate| gate.open(&mut table.stale));
                // What the freezer holds already is not followed process by process.
                let can_change = gate.stops()
                    || group.freezers.is_empty() && !group.foreigns.iter().any(Foreign::freezes);
                if can_change {
                    (group.chosen, group.priority) = (gate, new.priority.take());
                }
            }
            group.family.members.append(&mut new.family.members);
            group.freezers.append(&mut new.freezers);
            group.foreigns.append(&mut new.foreigns);
            let pids = group.pids();
            group.meter.scan(&table.scanner, pids);
            let outcome = resumed
                .or_else(|| stays_paused.then(|| group.freeze(&table.procs, &mut table.log)));
            table.faults.extend(outcome.and_then(Result::err).map(|error| (id, error.to_string())));
        }
        table.groups.entry(id).or_insert(new);
        table.search(id);
        if let Some(group) = table.groups.get_mut(&id)
            && let Err(error) = join_shim(group, &table.procs, gates)
            && gate == Gate::Shim
        {
            let name = &group.name;
            warnings.push(format!(
                "{name} is paused by plain signals, as the shim cannot be used: {error}"
            ));
        }
        Ok(warnings)
    }
}

/// Has the shim pause those of a group's processes that signals otherwise would.
fn join_shim(group: &mut Group, procs: &Procs, gates: &mut Gates) -> io::Result<()> {
    if !matches!(group.chosen, Gate::Auto | Gate::Shim) || group.family.members.is_empty() {
        return Ok(());
    }
    if group.stops.shim_group.is_none() {
        group.stops.shim_group = Some(gates.shim_group()?);
    }
    group.gather(procs)
}
