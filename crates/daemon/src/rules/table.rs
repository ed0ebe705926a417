//! The rules in force, in the order in which they are tried, and the matches that each has refused.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use api::base::bad;
use api::config::MOST_RULES;
use api::protocol::options;
use api::protocol::rule::Rule;
use host::{Selector, Target};

const RULES_PER_USER: usize = 16;
/// A match that was refused is tried again after this long.
const RETRY: Duration = Duration::from_secs(30);
/// The bytes of a match's name that are kept in its group's.
const LABEL_BYTES: usize = 20;
const NAME_BYTES: usize = 52;

pub struct ActiveRule {
    pub rule: Rule,
    pub selector: Selector,
    /// The ordinary user who gave it. `None` for an operator.
    pub by: Option<u32>,
    /// It comes from the config, so only a reload ends it.
    pub configured: bool,
    /// The matches that could not be registered, when, and why.
    pub refused: BTreeMap<Target, (Instant, String)>,
}

impl ActiveRule {
    /// Forgets the refusals that are due for another try. Returns whether there were any.
    pub fn retry(&mut self) -> bool {
        self.refused.extract_if(.., |_, (when, _)| when.elapsed() >= RETRY).count() > 0
    }

    /// `NAME@MATCH`, in the characters that a name may have.
    pub fn name_for(&self, label: &str) -> String {
        let plain =
            |c: char| if c.is_ascii_alphanumeric() || "._-@:".contains(c) { c } else { '_' };
        let room = NAME_BYTES.saturating_sub(self.rule.name.len() + 1).max(LABEL_BYTES);
        format!("{}@{}", self.rule.name, label.chars().take(room).map(plain).collect::<String>())
    }

    pub fn new(rule: Rule, by: Option<u32>, configured: bool) -> anyhow::Result<Self> {
        let selector = rule.check().map_err(bad)?;
        Ok(Self { rule, selector, by, configured, refused: BTreeMap::new() })
    }
}

#[derive(Default)]
pub struct RuleTable {
    pub rules: Vec<ActiveRule>,
    /// Rules must look at every process, and not only at those that have begun a new program.
    pub rescan: bool,
}

impl RuleTable {
    /// The rules that an ordinary user, or without one an operator, may see and end.
    pub fn of(&self, user: Option<u32>) -> impl Iterator<Item = &ActiveRule> {
        self.rules.iter().filter(move |active| user.is_none() || active.by == user)
    }

    /// Whether a group of this name is for someone else's rule to make.
    pub fn is_anothers(&self, name: &str, user: Option<u32>) -> bool {
        self.rules.iter().any(|other| other.by != user && other.rule.covers(name))
    }

    /// `given`, with those options of the older rules of its name that it leaves out.
    pub fn complete(&self, given: &Rule, user: Option<u32>) -> anyhow::Result<ActiveRule> {
        let mut new = ActiveRule::new(given.clone(), user, false)?;
        if let Some(older) = self.rules.iter().find(|other| other.rule.name == given.name) {
            new.rule.update(&older.rule);
            new.rule.update(given);
        }
        options::check(&new.rule.spec()).map_err(bad)?;
        Ok(new)
    }

    /// Refuses a rule for which there is no place. Returns the index of the one that it replaces.
    pub fn place_for(&self, new: &ActiveRule) -> anyhow::Result<Option<usize>> {
        let name = &new.rule.name;
        let mut namesakes = self.rules.iter().filter(|other| other.rule.name == *name);
        if namesakes.any(|other| other.configured || other.rule.each != new.rule.each) {
            return Err(bad(format!(
                "a rule of another kind is called {name}; choose another name"
            )));
        }
        let same = |other: &ActiveRule| other.rule.name == *name && other.selector == new.selector;
        let again = self.rules.iter().position(same);
        let most = if new.by.is_some() { RULES_PER_USER } else { MOST_RULES };
        let theirs = self.rules.iter().filter(|other| other.by == new.by && !other.configured);
        if again.is_none() && theirs.count() >= most {
            return Err(bad(format!("one user may register at most {most} rules")));
        }
        Ok(again)
    }

    /// Puts the config's rules in force, ahead of the registered ones. A registered rule gives way
    /// to a configured one of its name. Returns the names whose rules have changed or ended.
    pub fn configure(&mut self, wanted: &[Rule]) -> anyhow::Result<BTreeSet<String>> {
        let configured = self.rules.iter().filter(|old| old.configured).map(|old| &old.rule);
        let mut changed: BTreeSet<String> =
            configured.chain(wanted).map(|rule| rule.name.clone()).collect();
        changed.retain(|name| {
            let old = self.rules.iter().filter(|old| old.rule.name == *name);
            let new = wanted.iter().filter(|new| new.name == *name);
            !old.map(|old| (&old.rule, old.configured)).eq(new.map(|new| (new, true)))
        });
        self.rules.retain(|old| {
            let covered = wanted.iter().any(|rule| rule.covers(&old.rule.name));
            !(changed.contains(&old.rule.name) || old.by.is_some() && covered)
        });
        for rule in wanted.iter().filter(|rule| changed.contains(&rule.name)) {
            self.rules.push(ActiveRule::new(rule.clone(), None, true)?);
        }
        let rank = |active: &ActiveRule| wanted.iter().position(|rule| *rule == active.rule);
        self.rules.sort_by_key(|active| rank(active).unwrap_or(usize::MAX));
        self.rescan |= !changed.is_empty();
        Ok(changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reload_ends_only_the_rules_that_it_changes() {
        let rule = |name: &str, exe: &str| Rule {
            name: name.into(),
            exe: Some(exe.into()),
            ..Rule::default()
        };
        let mut book = RuleTable::default();
        book.rules.push(ActiveRule::new(rule("mine", "m"), Some(7), false).unwrap());
        book.configure(&[rule("a", "a"), rule("b", "b"), rule("c", "c")]).unwrap();
        let changed = book.configure(&[rule("b", "other"), rule("a", "a")]).unwrap();
        assert_eq!(Vec::from_iter(changed), ["b", "c"]);
        assert_eq!(Vec::from_iter(book.of(None).map(|one| &one.rule.name)), ["b", "a", "mine"]);
    }
}
