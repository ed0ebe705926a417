//! Looks for what the rules match, and makes groups of it. Only the desk changes the rulebook, one
//! job at a time, so a rule's index holds while a job waits.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use engine::{GroupId, GroupSpec};
use host::{Finder, Kind, Match, Selector};

use super::checks;
use super::groups::{self, Entry};
use super::state::{Daemon, Shared};
use crate::base::input::bad;
use crate::daemon::aside;
use crate::daemon::parts::registry::{Registered, Registry};
use crate::daemon::parts::rulebook::Standing;
use crate::protocol::rule::Rule;

/// How long a registration waits for Docker to name its containers.
const DOCKER_PATIENCE: Duration = Duration::from_secs(4);
/// Matches that are not registered in this time wait for the next pass.
const LONGEST_PASS: Duration = Duration::from_millis(500);

/// It is used on another thread, as a search may read all of procfs, or wait for Docker.
pub type SharedFinder = Arc<Mutex<Finder>>;

async fn find(
    finder: &SharedFinder,
    selector: Selector,
    user: Option<u32>,
    candidates: Option<Vec<i32>>,
    patience: Duration,
) -> Vec<Match> {
    let (finder, deadline) = (finder.clone(), Instant::now() + patience);
    aside::run(move || {
        let mut finder = finder.lock().unwrap_or_else(PoisonError::into_inner);
        finder.find(&selector, user, candidates.as_deref(), deadline)
    })
    .await
}

/// What a match of the rule at this index is enrolled as, and its group's options before that.
fn entry_for(daemon: &Daemon, at: usize, found: &Match) -> (Entry, Option<GroupSpec>) {
    let (registry, standing @ Standing { rule, by, .. }) =
        (&daemon.registry, &daemon.rulebook.rules[at]);
    let name = match standing.name_for(&found.label) {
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

async fn take_match(shared: &Shared, at: usize, found: &Match) -> anyhow::Result<Vec<String>> {
    let (entry, before) = entry_for(&shared.read(), at, found);
    let (id, warnings) = groups::enrol(shared, entry).await?;
    shared.edit(|daemon| {
        daemon.registry.groups.entry(id).and_modify(|group| {
            group.rule = Some(daemon.rulebook.rules[at].rule.name.clone());
            group.warning = warnings.last().cloned().or(group.warning.take());
        });
        groups::confirm_share(daemon, id, before).map(|()| warnings)
    })
}

/// Registers these matches of a rule. Returns warnings, and why any was refused.
async fn take_matches(
    shared: &Shared,
    at: usize,
    matches: Vec<Match>,
) -> Vec<anyhow::Result<Vec<String>>> {
    let (mut outcomes, mut spent) = (Vec::new(), Duration::ZERO);
    for found in matches {
        // An earlier match may have brought it along, as a descendant.
        let mut new = vec![found];
        shared.read().host.keep_new(&mut new);
        new.retain(|found| !shared.read().rulebook.rules[at].refused.contains_key(&found.target));
        // Slots may switch between two matches.
        tokio::task::yield_now().await;
        let Some(found) = new.pop() else { continue };
        if spent > LONGEST_PASS {
            shared.edit(|daemon| daemon.rulebook.rescan = true);
            break;
        }
        let began = Instant::now();
        let outcome = take_match(shared, at, &found).await;
        spent += began.elapsed();
        if let Err(error) = &outcome {
            if shared.read().host.owner(&found.target).is_none() {
                continue;
            }
            let refusal = (Instant::now(), format!("{error:#}"));
            shared.edit(|daemon| daemon.rulebook.rules[at].refused.insert(found.target, refusal));
        }
        outcomes.push(outcome);
    }
    outcomes
}

/// Looks for new matches of every rule.
pub async fn apply(shared: &Shared, finder: &SharedFinder) {
    let (count, execs) = shared.edit(|Daemon { rulebook, host, .. }| {
        let programs = rulebook.of(None).any(|standing| standing.selector.kind() == Kind::Exe);
        let rescan = std::mem::take(&mut rulebook.rescan);
        (rulebook.rules.len(), host.take_execs(programs).filter(|_| !rescan))
    });
    let began = Instant::now();
    for at in 0..count {
        if began.elapsed() > LONGEST_PASS {
            return shared.edit(|daemon| daemon.rulebook.rescan = true);
        }
        let (retry, selector, by) = shared.edit(|daemon| {
            let standing = &mut daemon.rulebook.rules[at];
            (standing.retry(), standing.selector.clone(), standing.by)
        });
        let matches =
            find(finder, selector, by, execs.clone().filter(|_| !retry), Duration::ZERO).await;
        take_matches(shared, at, matches).await;
    }
}

/// Returns warnings.
pub async fn add(
    shared: &Shared,
    finder: &SharedFinder,
    given: Rule,
    user: Option<u32>,
) -> anyhow::Result<Vec<String>> {
    checks::permit(&given.options(), user)?;
    checks::check_on(&shared.read(), given.secure)?;
    let new = shared.read().rulebook.complete(&given, user)?;
    checks::check_means(&new.rule.spec())?;
    let specs = options_after(&shared.read().registry, &given);
    for (id, spec) in &specs {
        checks::admit(shared, *id, spec).await?;
    }
    checks::check_name(&shared.read(), &given.name, user)?;
    let (again, selector) = (shared.read().rulebook.place_for(&new)?, new.selector.clone());
    if selector.kind() == Kind::Exe {
        // Listen before looking. Other rules make up for the events that this discards.
        shared.edit(|daemon| {
            daemon.host.take_execs(true);
            daemon.rulebook.rescan = true;
        });
    }
    let matches = find(finder, selector.clone(), user, None, DOCKER_PATIENCE).await;
    let exact = selector.is_literal() && selector.kind() != Kind::Exe;
    if matches.is_empty() && exact {
        let whose = if user.is_some() { " of yours" } else { "" };
        return Err(bad(format!(
            "nothing{whose} is running in {selector}; start it, or use a rule in the config"
        )));
    }
    let mut warnings =
        Vec::from_iter(matches.is_empty().then(|| format!("nothing matches {selector} yet")));
    let (at, before) = shared.edit(|daemon| {
        let before = daemon.respecify(specs);
        if let Err(error) =
            before.iter().try_for_each(|(id, spec)| checks::check_share(daemon, *id, spec))
        {
            daemon.respecify(before);
            return Err(error);
        }
        daemon.rulebook.rules.push(new);
        Ok((daemon.rulebook.rules.len() - 1, before))
    })?;
    let outcomes = take_matches(shared, at, matches).await;
    shared.edit(|daemon| {
        if exact && again.is_none() && !outcomes.iter().any(Result::is_ok) {
            daemon.rulebook.rules.pop();
            daemon.respecify(before);
            let cause = outcomes.into_iter().find_map(Result::err);
            return Err(cause.unwrap_or_else(|| bad(format!("{selector} is already in a group"))));
        }
        warnings.extend(
            outcomes.into_iter().flat_map(|o| o.unwrap_or_else(|e| vec![format!("{e:#}")])),
        );
        again.into_iter().for_each(|old| drop(daemon.rulebook.rules.remove(old)));
        share_options(daemon, &given);
        warnings.extend(daemon.readers.instruments.blind());
        Ok(warnings)
    })
}

/// The options that the groups of a rule's name will have once it is in force.
fn options_after(registry: &Registry, given: &Rule) -> Vec<(GroupId, GroupSpec)> {
    let onto = |id| (id, given.onto(registry.groups[&id].spec.clone()));
    registry.made_by(&given.name).into_iter().map(onto).collect()
}

/// Gives the options that a new rule names to all the rules of its name, and its progress file to
/// their groups.
fn share_options(daemon: &mut Daemon, given: &Rule) {
    let namesakes = daemon.rulebook.rules.iter_mut().filter(|other| other.rule.name == given.name);
    namesakes.for_each(|standing| standing.rule.update(given));
    for id in daemon.registry.made_by(&given.name) {
        daemon.watch_progress(id, given.progress_file.clone());
    }
}

/// Puts the config's rules in force. The groups of a rule that has not changed stay as they are. A
/// user's group gives way to a configured rule of its name.
pub fn configure(daemon: &mut Daemon) -> anyhow::Result<()> {
    let wanted = &daemon.setup.config.rules;
    let changed = daemon.rulebook.configure(wanted)?;
    let mut ending: Vec<GroupId> =
        changed.iter().flat_map(|name| daemon.registry.made_by(name)).collect();
    for (id, Registered { spec, by, .. }) in &daemon.registry.groups {
        if by.is_some() && wanted.iter().any(|rule| rule.covers(&spec.name)) {
            tracing::warn!("{} gives way to the config's rule", spec.name);
            ending.push(*id);
        }
    }
    ending.into_iter().for_each(|id| daemon.remove(id));
    Ok(())
}
