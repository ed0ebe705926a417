//! A rule: a registration that names its processes by cgroup, unit, program, container or libvirt
//! domain, and so holds for future ones too. The config and `register` both give these.

use std::path::PathBuf;
use std::time::Duration;

use host::{Kind, Selector};
use scheduler::GroupSpec;
use serde::{Deserialize, Serialize};

use crate::base::BadKey;

/// Leaves room in a group's name for the name of a match.
const LONGEST_STEM: usize = 32;

super::options::with_options! {
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    pub name: String,
    pub cgroup: Option<String>,
    pub unit: Option<String>,
    pub exe: Option<String>,
    pub container: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub libvirt: Option<String>,
    /// One group for each match, named `NAME@MATCH`.
    pub each: bool,
    pub weight: Option<f64>,
    #[serde(with = "humantime_serde")]
    pub max_pause: Option<Duration>,
    pub never_pause: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub urgent: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<scheduler::Turn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<host::Gate>,
    #[serde(with = "crate::base::any_path::optional")]
    pub progress_file: Option<PathBuf>,
}
}

impl Rule {
    /// Applies the options that it gives. The others stay as they are.
    pub fn onto(&self, mut spec: GroupSpec) -> GroupSpec {
        spec.weight = self.weight.unwrap_or(spec.weight);
        spec.max_pause = self.max_pause.or(spec.max_pause);
        spec.never_pause |= self.never_pause;
        spec.urgent |= self.urgent;
        spec.turn = self.turn.or(spec.turn);
        self.options().onto(&mut spec);
        spec
    }

    pub fn spec(&self) -> GroupSpec {
        self.onto(GroupSpec::named(&self.name))
    }

    /// Takes the options that `newer` gives.
    pub fn update(&mut self, newer: &Self) {
        self.weight = newer.weight.or(self.weight);
        self.max_pause = newer.max_pause.or(self.max_pause);
        self.never_pause |= newer.never_pause;
        self.urgent |= newer.urgent;
        self.turn = newer.turn.or(self.turn);
        self.gate = newer.gate.or(self.gate);
        self.take_options(newer.options());
        self.progress_file = newer.progress_file.clone().or(self.progress_file.take());
    }

    /// Checks the whole rule, and returns what it matches.
    pub fn check(&self) -> Result<Selector, BadKey> {
        super::options::check(&self.spec())?;
        if self.each && self.name.len() > LONGEST_STEM {
            return Err(BadKey::new(
                "name",
                format!("with each, name has at most {LONGEST_STEM} bytes"),
            ));
        }
        if self.progress_file.as_ref().is_some_and(|file| self.each || file.is_relative()) {
            let cause = "progress_file must be an absolute path, and serves one group, not each";
            return Err(BadKey::new("progress_file", cause));
        }
        let all = [
            (Kind::Cgroup, &self.cgroup),
            (Kind::Unit, &self.unit),
            (Kind::Exe, &self.exe),
            (Kind::Container, &self.container),
            (Kind::Libvirt, &self.libvirt),
        ];
        let mut given = all.into_iter().filter_map(|(kind, text)| Some((kind, text.as_ref()?)));
        let one = "a rule needs exactly one of cgroup, unit, exe, container and libvirt";
        match (given.next(), given.next()) {
            (Some((kind, text)), None) => {
                Selector::new(kind, text).map_err(|e| BadKey::new(kind, e))
            }
            (_, Some((second, _))) => Err(BadKey::new(second, one)),
            (None, None) => Err(BadKey::new("name", one)),
        }
    }

    /// Whether a group of this name is this rule's to make.
    pub fn covers(&self, group: &str) -> bool {
        group
            .strip_prefix(&self.name)
            .is_some_and(|rest| rest.is_empty() || self.each && rest.starts_with('@'))
    }
}
