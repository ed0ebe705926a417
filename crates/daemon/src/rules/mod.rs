//! Looks for what the rules match, and makes groups of it. Only the work queue changes the table,
//! one task at a time, so a rule's index holds while a task waits.

pub mod table;

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use api::base::{bad, proc_root};
use api::protocol::rule::Rule;
use host::{Finder, Kind, Match, Selector};
use scheduler::GroupSpec;
use types::GroupId;

use crate::blocking;
use crate::groups::checks;
use crate::groups::register::{self, Entry};
use crate::groups::registry::{Registered, Registry};
use crate::groups::state::{Shared, State};
use table::{ActiveRule, RuleTable};

/// How long a registration waits for Docker to name its containers.
const DOCKER_PATIENCE: Duration = Duration::from_secs(4);
/// Matches that are not registered in this time wait for the next pass.
const LONGEST_PASS: Duration = Duration::from_millis(500);

pub struct Rules {
    pub table: RefCell<RuleTable>,
    /// It is used on another thread, as a search may read all of procfs, or wait for Docker.
    finder: Arc<Mutex<Finder>>,
}

/// The options that the groups of a rule's name will have once it is in force.
fn options_after(registry: &Registry, given: &Rule) -> Vec<(GroupId, GroupSpec)> {
    let onto = |id| (id, given.onto(registry.groups[&id].spec.clone()));
    registry.made_by(&given.name).into_iter().map(onto).collect()
}

impl Rules {
    pub fn new() -> Self {
        Self { table: RefCell::default(), finder: Arc::new(Mutex::new(Finder::new(proc_root()))) }
    }

    /// Refuses the name of a group that is for someone else's rule to make.
    pub fn check_name(&self, name: &str, user: Option<u32>) -> anyhow::Result<()> {
        match self.table.borrow().is_anothers(name, user) {
            true => Err(checks::name_in_use(name)),
            false => Ok(()),
        }
    }

    async fn find(
        &self,
        selector: Selector,
        user: Option<u32>,
        candidates: Option<Vec<i32>>,
        patience: Duration,
    ) -> Vec<Match> {
        let (finder, deadline) = (self.finder.clone(), Instant::now() + patience);
        blocking::run(move || {
            let mut finder = finder.lock().unwrap_or_else(PoisonError::into_inner);
            finder.find(&selector, user, candidates.as_deref(), deadline)
        })
        .await
    }

    /// What a match of the rule at this index is registered as, and its group's options before that.
    fn entry_for(&self, state: &State, at: usize, found: &Match) -> (Entry, Option<GroupSpec>) {
        let (registry, table) = (&state.registry, self.table.borrow());
        let active @ ActiveRule { rule, by, .. } = &table.rules[at];
        let name = match active.name_for(&found.label) {
            _ if !rule.each => rule.name.clone(),
            name if registry.find(&name).is_some() => format!("{name}:{}", registry.next_id().0),
            name => name,
        };
        let group = registry.find(&name).map(|(_, group)| group);
        let before = group.map(|group| group.spec.clone());
        let spec = before.clone().unwrap_or_else(|| GroupSpec::named(name));
        let routine = group.is_some_and(|group| group.rule.is_some());
        let entry = Entry {
            spec: if routine { spec } else { rule.onto(spec) },
            progress_file: rule.progress_file.clone().filter(|_| !routine),
            targets: vec![found.target.clone()],
            gate: rule.gate,
            by: *by,
            owned_by_target: rule.each,
            routine,
        };
        (entry, before)
    }

    async fn take_match(
        &self,
        shared: &Shared,
        at: usize,
        found: &Match,
    ) -> anyhow::Result<Vec<String>> {
        let (entry, before) = self.entry_for(&shared.read(), at, found);
        self.check_name(&entry.spec.name, entry.by)?;
        let (id, warnings) = register::add_members(shared, entry).await?;
        shared.edit(|state| {
            state.registry.groups.entry(id).and_modify(|group| {
                group.rule = Some(self.table.borrow().rules[at].rule.name.clone());
                group.warning = warnings.last().cloned().or(group.warning.take());
            });
            register::confirm_share(state, id, before).map(|()| warnings)
        })
    }

    /// Registers these matches of a rule. Returns warnings, and why any was refused.
    async fn take_matches(
        &self,
        shared: &Shared,
        at: usize,
        matches: Vec<Match>,
    ) -> Vec<anyhow::Result<Vec<String>>> {
        let (mut outcomes, mut spent) = (Vec::new(), Duration::ZERO);
        for found in matches {
            // An earlier match may have brought it along, as a descendant.
            let is_new = !shared.read().host.groups.holds(&found.target)
                && !self.table.borrow().rules[at].refused.contains_key(&found.target);
            // Slots may switch between two matches.
            tokio::task::yield_now().await;
            if !is_new {
                continue;
            }
            if spent > LONGEST_PASS {
                self.table.borrow_mut().rescan = true;
                break;
            }
            let began = Instant::now();
            let outcome = self.take_match(shared, at, &found).await;
            spent += began.elapsed();
            if let Err(error) = &outcome {
                if found.target.owner(proc_root()).is_none() {
                    continue;
                }
                let refusal = (Instant::now(), format!("{error:#}"));
                self.table.borrow_mut().rules[at].refused.insert(found.target, refusal);
            }
            outcomes.push(outcome);
        }
        outcomes
    }

    /// Looks for new matches of every rule.
    pub async fn apply(&self, shared: &Shared) {
        let (count, execs) = shared.edit(|State { host, .. }| {
            let mut table = self.table.borrow_mut();
            let programs = table.of(None).any(|active| active.selector.kind() == Kind::Exe);
            let rescan = std::mem::take(&mut table.rescan);
            (table.rules.len(), host.groups.take_execs(programs).filter(|_| !rescan))
        });
        let began = Instant::now();
        for at in 0..count {
            if began.elapsed() > LONGEST_PASS {
                self.table.borrow_mut().rescan = true;
                return;
            }
            let (retry, selector, by) = {
                let active = &mut self.table.borrow_mut().rules[at];
                (active.retry(), active.selector.clone(), active.by)
            };
            let matches =
                self.find(selector, by, execs.clone().filter(|_| !retry), Duration::ZERO).await;
            self.take_matches(shared, at, matches).await;
        }
    }

    /// Returns warnings.
    pub async fn add(
        &self,
        shared: &Shared,
        given: Rule,
        user: Option<u32>,
    ) -> anyhow::Result<Vec<String>> {
        checks::permit(&given.options(), user)?;
        checks::check_on(&shared.read(), given.secure)?;
        let new = self.table.borrow().complete(&given, user)?;
        checks::check_means(&new.rule.spec())?;
        let specs = options_after(&shared.read().registry, &given);
        for (id, spec) in &specs {
            checks::admit(shared, *id, spec).await?;
        }
        checks::check_name(&shared.read(), &given.name, user)?;
        self.check_name(&given.name, user)?;
        let (again, selector) = (self.table.borrow().place_for(&new)?, new.selector.clone());
        if selector.kind() == Kind::Exe {
            // Listen before looking. Other rules make up for the events that this discards.
            shared.edit(|state| {
                state.host.groups.take_execs(true);
                self.table.borrow_mut().rescan = true;
            });
        }
        let matches = self.find(selector.clone(), user, None, DOCKER_PATIENCE).await;
        let exact = selector.is_literal() && selector.kind() != Kind::Exe;
        if matches.is_empty() && exact {
            let whose = if user.is_some() { " of yours" } else { "" };
            return Err(bad(format!(
                "nothing{whose} is running in {selector}; start it, or use a rule in the config"
            )));
        }
        let mut warnings =
            Vec::from_iter(matches.is_empty().then(|| format!("nothing matches {selector} yet")));
        let (at, before) = shared.edit(|state| {
            let before = state.respecify(specs);
            if let Err(error) =
                before.iter().try_for_each(|(id, spec)| checks::check_share(state, *id, spec))
            {
                state.respecify(before);
                return Err(error);
            }
            self.table.borrow_mut().rules.push(new);
            Ok((self.table.borrow().rules.len() - 1, before))
        })?;
        let outcomes = self.take_matches(shared, at, matches).await;
        shared.edit(|state| {
            if exact && again.is_none() && !outcomes.iter().any(Result::is_ok) {
                self.table.borrow_mut().rules.pop();
                state.respecify(before);
                let cause = outcomes.into_iter().find_map(Result::err);
                return Err(
                    cause.unwrap_or_else(|| bad(format!("{selector} is already in a group")))
                );
            }
            warnings.extend(
                outcomes.into_iter().flat_map(|o| o.unwrap_or_else(|e| vec![format!("{e:#}")])),
            );
            again.into_iter().for_each(|old| drop(self.table.borrow_mut().rules.remove(old)));
            self.share_options(state, &given);
            warnings.extend(state.sensors.instruments.blind());
            Ok(warnings)
        })
    }

    /// Gives the options that a new rule names to all the rules of its name, and its progress file to
    /// their groups.
    fn share_options(&self, state: &mut State, given: &Rule) {
        let mut table = self.table.borrow_mut();
        let namesakes = table.rules.iter_mut().filter(|other| other.rule.name == given.name);
        namesakes.for_each(|active| active.rule.update(given));
        for id in state.registry.made_by(&given.name) {
            state.watch_progress(id, given.progress_file.clone());
        }
    }

    /// Puts the config's rules in force. The groups of a rule that has not changed stay as they are. A
    /// user's group gives way to a configured rule of its name.
    pub fn configure(&self, state: &mut State) -> anyhow::Result<()> {
        let wanted = &state.setup.config.rules;
        let changed = self.table.borrow_mut().configure(wanted)?;
        let mut ending: Vec<GroupId> =
            changed.iter().flat_map(|name| state.registry.made_by(name)).collect();
        for (id, Registered { spec, by, .. }) in &state.registry.groups {
            if by.is_some() && wanted.iter().any(|rule| rule.covers(&spec.name)) {
                tracing::warn!("{} gives way to the config's rule", spec.name);
                ending.push(*id);
            }
        }
        ending.into_iter().for_each(|id| state.remove(id));
        Ok(())
    }

    /// Ends the group or the rules of this name.
    pub fn unregister(
        &self,
        state: &mut State,
        name: &str,
        user: Option<u32>,
    ) -> anyhow::Result<()> {
        let mut table = self.table.borrow_mut();
        let rule = table.of(user).find(|active| active.rule.name == name);
        let had_rules = rule.is_some();
        if rule.is_some_and(|active| active.configured) {
            return Err(bad(format!(
                "{name} comes from the config; remove its rule there, and reload"
            )));
        }
        if had_rules {
            table.rules.retain(|active| active.rule.name != name);
            state.registry.made_by(name).into_iter().for_each(|id| state.remove(id));
        }
        match state.registry.find(name).filter(|(_, group)| group.is_seen_by(user)) {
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
            Some((id, _)) => state.remove(id),
        }
        // Another rule may match what has been let go.
        table.rescan = true;
        Ok(())
    }
}
