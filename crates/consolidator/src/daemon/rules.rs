//! Keeps the rules in force: looks for what they match, and makes groups of it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use engine::{GroupId, GroupSpec};
use host::{Kind, Match, Selector, Target};

use super::protect::permit;
use super::registry::Enrolment;
use super::state::Daemon;
use crate::config::MOST_RULES;
use crate::input::bad;
use crate::rule::Rule;

const RULES_PER_USER: usize = 16;
/// How long a registration waits for Docker to name its containers.
const DOCKER_PATIENCE: Duration = Duration::from_secs(4);
/// Matches that are not registered in this time wait for the next pass.
const LONGEST_PASS: Duration = Duration::from_millis(500);
/// A pass that takes longer than this resumes every group before it goes on.
const LONGEST_IN_A_PAUSE: Duration = Duration::from_millis(20);
/// A match that was refused is tried again after this long.
const RETRY: Duration = Duration::from_secs(30);
/// The bytes of a match's name that are kept in its group's.
const LABEL_BYTES: usize = 20;
const NAME_BYTES: usize = 52;

pub struct Standing {
    pub rule: Rule,
    pub selector: Selector,
    /// The ordinary user who gave it. `None` for an operator.
    pub by: Option<u32>,
    /// It comes from the config, so only a reload ends it.
    pub configured: bool,
    /// The matches that could not be registered, when, and why.
    pub refused: BTreeMap<Target, (Instant, String)>,
}

impl Standing {
    pub fn new(rule: Rule, by: Option<u32>, configured: bool) -> anyhow::Result<Self> {
        let selector = rule.check().map_err(bad)?;
        Ok(Self { rule, selector, by, configured, refused: BTreeMap::new() })
    }
}

impl Daemon {
    /// `NAME@MATCH`, in the characters that a name may have, and numbered if that is taken.
    fn name_for(&self, rule: &Rule, label: &str) -> String {
        let plain =
            |c: char| if c.is_ascii_alphanumeric() || "._-@:".contains(c) { c } else { '_' };
        let room = NAME_BYTES.saturating_sub(rule.name.len() + 1).max(LABEL_BYTES);
        let label: String = label.chars().take(room).map(plain).collect();
        let name = format!("{}@{label}", rule.name);
        if self.find(&name).is_some() { format!("{name}:{}", self.next_id.0) } else { name }
    }

    fn take_match(&mut self, at: usize, found: &Match) -> anyhow::Result<Vec<String>> {
        let Standing { rule, by, .. } = &self.rules[at];
        let name = if rule.each { self.name_for(rule, &found.label) } else { rule.name.clone() };
        let group = self.find(&name).map(|id| &self.groups[&id]);
        let before = group.map(|group| group.spec.clone());
        let spec = before.clone().unwrap_or_else(|| GroupSpec::named(name));
        // To a group of this rule's, one more process of a kind is no more news than a fork is.
        let news = group.is_none_or(|group| group.rule.is_none());
        let rule_name = rule.name.clone();
        let (id, warnings) = self.enrol(Enrolment {
            spec: if news { rule.onto(spec) } else { spec },
            progress_file: rule.progress_file.clone().filter(|_| news),
            targets: vec![found.target.clone()],
            by: *by,
            owned_by_target: rule.each,
        })?;
        self.groups.entry(id).and_modify(|group| {
            group.rule = Some(rule_name);
            group.warning = warnings.last().cloned().or(group.warning.take());
        });
        if news {
            self.announce(id);
        }
        self.confirm_share(id, before)?;
        Ok(warnings)
    }

    /// Registers these matches of a rule. Returns warnings, and why any was refused.
    fn take_matches(
        &mut self,
        at: usize,
        mut matches: Vec<Match>,
    ) -> Vec<anyhow::Result<Vec<String>>> {
        let refused = &mut self.rules[at].refused;
        refused.retain(|_, (when, _)| when.elapsed() < RETRY);
        matches.retain(|found| !refused.contains_key(&found.target));
        self.host.keep_new(&mut matches);
        matches.reverse();
        let mut outcomes = Vec::new();
        let began = Instant::now();
        while let Some(found) = matches.pop() {
            if began.elapsed() > LONGEST_PASS {
                self.rescan = true;
                break;
            }
            let outcome = self.take_match(at, &found);
            match &outcome {
                // It may have brought other matches along, as its descendants.
                Ok(_) => self.host.keep_new(&mut matches),
                Err(_) if self.host.owner(&found.target).is_none() => continue,
                Err(error) => {
                    let refusal = (Instant::now(), format!("{error:#}"));
                    self.rules[at].refused.insert(found.target, refusal);
                }
            }
            outcomes.push(outcome);
        }
        outcomes
    }

    /// Looks for new matches of every rule. The caller enforces.
    pub fn apply_rules(&mut self) {
        let programs = self.rules.iter().any(|standing| standing.selector.kind() == Kind::Exe);
        let rescan = std::mem::take(&mut self.rescan);
        let execs = self.host.take_execs(programs).filter(|_| !rescan);
        let began = Instant::now();
        for at in 0..self.rules.len() {
            if began.elapsed() > LONGEST_IN_A_PAUSE {
                self.relax();
            }
            if began.elapsed() > LONGEST_PASS {
                self.rescan = true;
                break;
            }
            let Standing { selector, by, refused, .. } = &self.rules[at];
            let retry = refused.values().any(|(when, _)| when.elapsed() >= RETRY);
            let candidates = execs.as_deref().filter(|_| !retry);
            let matches = self.finder.find(selector, *by, candidates, began);
            self.take_matches(at, matches);
        }
    }

    pub fn add_rule(&mut self, rule: Rule, user: Option<u32>) -> anyhow::Result<Vec<String>> {
        permit(&rule.options(), user)?;
        self.check_on(rule.secure)?;
        let (given, mut new) = (rule.clone(), Standing::new(rule, user, false)?);
        if let Some(older) = self.rules.iter().find(|other| other.rule.name == given.name) {
            new.rule.update(&older.rule);
            new.rule.update(&given);
        }
        crate::options::check(&new.rule.spec()).map_err(bad)?;
        super::trust::check_means(&new.rule.spec())?;
        let onto = |id| (id, given.onto(self.groups[&id].spec.clone()));
        let specs: Vec<_> = self.groups_of(&given.name).into_iter().map(onto).collect();
        specs.iter().try_for_each(|(id, spec)| self.admit(*id, spec))?;
        let (rule, selector) = (&new.rule, new.selector.clone());
        self.check_name(&rule.name, user)?;
        let namesakes = || self.rules.iter().filter(|other| other.rule.name == rule.name);
        if namesakes().any(|other| other.configured || other.rule.each != rule.each) {
            return Err(bad(format!(
                "a rule of another kind is called {}; choose another name",
                rule.name
            )));
        }
        let most = if user.is_some() { RULES_PER_USER } else { MOST_RULES };
        let same = |other: &Standing| other.rule.name == rule.name && other.selector == selector;
        let again = self.rules.iter().position(same);
        if again.is_none()
            && self.rules.iter().filter(|r| r.by == user && !r.configured).count() >= most
        {
            return Err(bad(format!("one user may register at most {most} rules")));
        }
        // Looking may take longer than a pause has left.
        self.relax();
        if selector.kind() == Kind::Exe {
            // Listen before looking. Other rules make up for the events that this discards.
            self.host.take_execs(true);
            self.rescan = true;
        }
        let matches = self.finder.find(&selector, user, None, Instant::now() + DOCKER_PATIENCE);
        let exact = selector.is_literal() && selector.kind() != Kind::Exe;
        let mut warnings = Vec::new();
        if matches.is_empty() && exact {
            let whose = if user.is_some() { " of yours" } else { "" };
            return Err(bad(format!(
                "nothing{whose} is running in {selector}; start it, or use a rule in the config"
            )));
        } else if matches.is_empty() {
            warnings.push(format!("nothing matches {selector} yet"));
        }
        let before = self.respecify(specs);
        if let Err(error) = before.iter().try_for_each(|(id, spec)| self.check_share(*id, spec)) {
            self.respecify(before);
            return Err(error);
        }
        self.rules.push(new);
        let at = self.rules.len() - 1;
        let outcomes = self.take_matches(at, matches);
        let vain = exact && again.is_none() && !outcomes.iter().any(Result::is_ok);
        if vain {
            self.rules.pop();
            self.respecify(before);
            let cause = outcomes.into_iter().find_map(Result::err);
            return Err(cause.unwrap_or_else(|| bad(format!("{selector} is already in a group"))));
        }
        warnings.extend(
            outcomes.into_iter().flat_map(|o| o.unwrap_or_else(|e| vec![format!("{e:#}")])),
        );
        again.into_iter().for_each(|old| drop(self.rules.remove(old)));
        self.share_options(&given);
        warnings.extend(self.instruments.blind.clone());
        warnings.extend(self.save_rules().err().map(|error| format!("{error:#}")));
        Ok(warnings)
    }

    /// Gives the options that a new rule names to all the rules of its name, and its progress
    /// file to their groups.
    fn share_options(&mut self, given: &Rule) {
        let namesakes = self.rules.iter_mut().filter(|other| other.rule.name == given.name);
        namesakes.for_each(|standing| standing.rule.update(given));
        for id in self.groups_of(&given.name) {
            self.groups.entry(id).and_modify(|group| group.watch(given.progress_file.clone()));
        }
    }

    pub fn groups_of(&self, rule: &str) -> Vec<GroupId> {
        let made = self.groups.iter().filter(|(_, group)| group.rule.as_deref() == Some(rule));
        made.map(|(id, _)| *id).collect()
    }

    fn end_rules(&mut self, name: &str) {
        // Emptying cgroups can take longer than a pause has left.
        self.relax();
        self.rules.retain(|standing| standing.rule.name != name);
        self.groups_of(name).into_iter().for_each(|id| self.remove(id));
        self.rescan = true;
    }

    /// Ends the rules of this name that are this user's to end, and their groups. Returns whether
    /// there were any.
    pub fn remove_rules(&mut self, name: &str, user: Option<u32>) -> anyhow::Result<bool> {
        let theirs =
            |other: &&Standing| other.rule.name == name && (user.is_none() || other.by == user);
        let Some(standing) = self.rules.iter().find(theirs) else { return Ok(false) };
        if standing.configured {
            return Err(bad(format!(
                "{name} comes from the config; remove its rule there, and reload"
            )));
        }
        self.end_rules(name);
        self.save_rules()
            .map_err(|error| error.context("that is done, but only until a restart"))?;
        Ok(true)
    }

    /// Puts the config's rules in force. The groups of a rule that has not changed stay as they
    /// are. A registered rule or a user's group gives way to a configured rule of its name.
    pub fn configure_rules(&mut self) -> anyhow::Result<()> {
        let wanted = self.config.rules.clone();
        let mut names: Vec<String> = wanted.iter().map(|rule| rule.name.clone()).collect();
        names.extend(self.rules.iter().filter(|r| r.configured).map(|r| r.rule.name.clone()));
        for name in names {
            let new = || wanted.iter().filter(|rule| rule.name == name);
            let old = self.rules.iter().filter(|standing| standing.rule.name == name);
            if !old.map(|old| (&old.rule, old.configured)).eq(new().map(|rule| (rule, true))) {
                self.end_rules(&name);
                for rule in new() {
                    self.rules.push(Standing::new(rule.clone(), None, true)?);
                }
            }
        }
        let covered = |name: &str| wanted.iter().any(|rule| rule.covers(name));
        let users = self.groups.iter().filter(|(_, g)| g.by.is_some() && covered(&g.spec.name));
        for id in users.map(|(id, _)| *id).collect::<Vec<_>>() {
            tracing::warn!("{} gives way to the config's rule", self.groups[&id].spec.name);
            self.remove(id);
        }
        self.rules.retain(|standing| standing.by.is_none() || !covered(&standing.rule.name));
        // The first rule that matches a process gets it.
        let rank = |standing: &Standing| wanted.iter().position(|rule| *rule == standing.rule);
        self.rules.sort_by_key(|standing| rank(standing).unwrap_or(usize::MAX));
        if let Err(error) = self.save_rules() {
            tracing::warn!("{error:#}");
        }
        Ok(())
    }
}
