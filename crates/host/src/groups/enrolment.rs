//! Takes processes and cgroups into a group, in three steps: they are admitted, moved into cgroups of
//! ours, and joined to the group. Only the second step is slow, and it needs nothing of the rest.

use std::io;
use std::path::PathBuf;

use types::GroupId;

use super::admission::{Admitted, Door};
use super::group::Group;
use super::handover::Isolation;
use super::refusal::Refusal;
use super::roster::{Roster, watch};
use crate::discover::target::{Root, Target};
use crate::gate::foreign::Foreign;
use crate::gate::freezer::Freezer;
use crate::gate::gates::{Gate, Gates};
use crate::gate::leftovers::Leftovers;
use crate::gate::priority::lacking;
use crate::members::forks::Forks;
use crate::read::cgroups;
use crate::read::procs::Procs;

/// A process on its way into a group.
#[derive(Debug)]
struct Entrant {
    root: Root,
    /// The cgroup that is planned for it, or why one that it should have had cannot be.
    freezer: Option<io::Result<Freezer>>,
    /// Those of its processes that no cgroup of ours holds. Their descendants count too.
    loose: Vec<i32>,
    /// What the user should know, should it be paused by signals.
    risk: Option<String>,
}

/// A registration that has been admitted. Call [`Self::enclose`] on any thread, and then give it to
/// [`Host::finish_register`](crate::Host::finish_register).
#[derive(Debug)]
#[must_use]
pub struct Enrolment {
    pub(crate) id: GroupId,
    name: String,
    /// The ordinary user who asks.
    user: Option<u32>,
    gate: Gate,
    procs: Procs,
    entrants: Vec<Entrant>,
    /// Other people's cgroups, and whether the freezer pauses each.
    cgroups: Vec<(PathBuf, bool)>,
    /// The processes to leave where they are: ours, and those that the group has otherwise.
    except: Vec<i32>,
    enclosed: bool,
    /// The cgroups that could not be filled.
    failed: Leftovers,
}

impl Enrolment {
    /// Admits all of `targets`, or on a refusal none. It changes nothing but the undo log.
    pub(crate) fn begin(
        roster: &mut Roster,
        gate: Gate,
        id: GroupId,
        name: &str,
        targets: &[Target],
        user: Option<u32>,
    ) -> Result<Self, Refusal> {
        roster.follow_forks();
        roster.update(id);
        let us = rustix::process::geteuid();
        let user = user.or((!us.is_root()).then_some(us.as_raw()));
        let door = Door { roster, id, gate, user };
        let held = roster.groups.get(&id).map(Group::all_pids).unwrap_or_default();
        let (mut admitted, mut cgroups, mut except) = (Vec::new(), Vec::new(), held.clone());
        for target in targets {
            match target {
                Target::Process(root) => admitted.push(door.admit(*root)?),
                Target::Cgroup { dir, container } => {
                    let (freezes, inside) =
                        (door.admit_cgroup(dir, *container)?, cgroups::processes(dir));
                    if freezes && inside.iter().any(|pid| held.contains(pid)) {
                        let cause = "part of it is in this group already";
                        return Err(Refusal::Cgroup(dir.clone(), cause.into()));
                    }
                    cgroups.push((dir.clone(), freezes));
                    except.extend(inside);
                }
            }
        }
        except.extend(&roster.protected);
        let mut entrants: Vec<Entrant> = Vec::new();
        for Admitted { process, root, freezer, risk } in admitted {
            // One that descends from an earlier one comes along with that.
            let mut lineage = roster.procs.ancestors(root.pid).map(|up| up.pid).chain([root.pid]);
            let comes_along =
                lineage.any(|pid| entrants.iter().any(|earlier| earlier.root.pid == pid));
            if !comes_along && !except.contains(&root.pid) {
                let plan = || Freezer::plan(&roster.procs, &mut roster.log, process, root.keeper);
                entrants.push(Entrant {
                    root,
                    freezer: freezer.then(plan),
                    loose: vec![root.pid],
                    risk,
                });
            }
        }
        let procs = roster.procs.clone();
        Ok(Self {
            id,
            name: name.into(),
            user,
            gate,
            procs,
            entrants,
            cgroups,
            except,
            enclosed: false,
            failed: Leftovers::default(),
        })
    }

    /// Whether [`Self::enclose`] has anything to do.
    pub fn is_slow(&self) -> bool {
        self.entrants.iter().any(|entrant| entrant.freezer.is_some())
    }

    /// Moves the processes that the freezer is to pause into cgroups of their own.
    pub fn enclose(&mut self) {
        if std::mem::replace(&mut self.enclosed, true) {
            return;
        }
        let mut except = self.except.clone();
        for entrant in &mut self.entrants {
            if let Some(Ok(freezer)) = &entrant.freezer {
                match freezer.fill(&self.procs, &except) {
                    Ok(elsewhere) => (entrant.loose, entrant.risk) = (elsewhere, None),
                    Err(error) => {
                        self.failed.add(entrant.freezer.replace(Err(error)).and_then(Result::ok));
                        self.failed.remove();
                    }
                }
            }
            except.push(entrant.root.pid);
        }
    }

    /// Makes a group of it, which is not yet in the roster. Also returns warnings for the user.
    fn assemble(
        mut self,
        roster: &mut Roster,
        gates: &mut Gates,
    ) -> Result<(Group, Vec<String>), Refusal> {
        self.enclose();
        std::mem::take(&mut self.failed).settle(&mut roster.log);
        let mut group = Group::new(&self.name);
        group.family.user = self.user;
        group.family.in_place = self.entrants.iter().any(|entrant| entrant.root.in_place);
        let mut outcome = Ok(());
        for Entrant { root: Root { pid, keeper, .. }, freezer, .. } in &mut self.entrants {
            match freezer.take() {
                Some(Ok(freezer)) => group.freezers.push(freezer),
                Some(Err(error)) if self.gate == Gate::Freezer || !*keeper => {
                    outcome = outcome.and(Err(Refusal::NoFreezer(*pid, error)));
                }
                Some(Err(error)) => tracing::info!("process {pid} is paused by signals: {error}"),
                None => {}
            }
        }
        if let Err(refusal) = outcome.and_then(|()| self.take_hold(&mut group, roster, gates)) {
            group.release(&roster.procs, &mut roster.log, &mut roster.leftovers);
            return Err(refusal);
        }
        let pid = group.all_pids().first().copied().unwrap_or(std::process::id() as i32);
        group.choose_gate(&roster.procs, self.gate, pid);
        // A job that we launch is calmed instead, and its launcher says what more could be gained.
        let is_launched = self.entrants.iter().any(|entrant| entrant.root.keeper);
        let obstacles =
            group.priority.iter().flat_map(|gate| &gate.obstacle).filter(|_| !is_launched);
        let ungated =
            obstacles.map(|cause| format!("{} takes no turns, as {}", self.name, lacking(cause)));
        let warnings =
            self.entrants.into_iter().filter_map(|entrant| entrant.risk).chain(ungated).collect();
        Ok((group, warnings))
    }

    /// Gives `group` all that no cgroup of ours holds.
    fn take_hold(
        &mut self,
        group: &mut Group,
        roster: &mut Roster,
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
        if self.entrants.iter().any(|entrant| !entrant.loose.is_empty())
            || !group.family.members.is_empty()
        {
            roster.forks.get_or_insert_with(Forks::open);
        }
        self.except.extend(group.freezers.iter().flat_map(Freezer::pids));
        for Entrant { root, loose, .. } in &self.entrants {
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
    pub(crate) fn finish(
        self,
        roster: &mut Roster,
        gates: &mut Gates,
        isolation: &mut Isolation,
    ) -> Result<Vec<String>, Refusal> {
        let (id, gate) = (self.id, self.gate);
        let (mut new, mut warnings) = self.assemble(roster, gates)?;
        // What it has done so far is no part of the present window's work.
        new.read(&roster.procs, &roster.scanner, true, true);
        new.freezers.iter().for_each(|freezer| watch(&roster.exits, &freezer.root, id));
        if let Some(group) = roster.groups.get_mut(&id) {
            // The next plan pauses it again, with its newcomers. One that is paused to keep tenants
            // apart must not run even for that moment.
            let stays_paused = isolation.doubt(id);
            let resumes = !stays_paused && group.paused_at.is_some();
            let resumed = resumes.then(|| group.resume(&roster.procs, &mut roster.log));
            if gate != group.chosen && group.paused_at.is_none() {
                group.priority.iter_mut().for_each(|gate| gate.open(&mut roster.leftovers));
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
            group.gauge.scan(&roster.scanner, pids);
            let outcome = resumed
                .or_else(|| stays_paused.then(|| group.freeze(&roster.procs, &mut roster.log)));
            roster
                .faults
                .extend(outcome.and_then(Result::err).map(|error| (id, error.to_string())));
        }
        roster.groups.entry(id).or_insert(new);
        roster.search(id);
        if let Some(group) = roster.groups.get_mut(&id)
            && let Err(error) = seat(group, &roster.procs, gates)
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
fn seat(group: &mut Group, procs: &Procs, gates: &mut Gates) -> io::Result<()> {
    if !matches!(group.chosen, Gate::Auto | Gate::Shim) || group.family.members.is_empty() {
        return Ok(());
    }
    if group.stops.seat.is_none() {
        group.stops.seat = Some(gates.seat()?);
    }
    group.gather(procs)
}
