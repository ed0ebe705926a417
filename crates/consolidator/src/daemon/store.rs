//! What outlives a daemon. Groups of PIDs mean nothing after a reboot, so they are kept in the
//! runtime directory. Rules and `off` go to the service's state directory, if it has one.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use engine::report::Phase;
use engine::{Event, GroupSpec};
use host::{Root, Target};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::monitor::Qmp;
use super::registry::Enrolment;
use super::rules::Standing;
use super::state::Daemon;
use crate::input::bad;
use crate::rule::Rule;
use crate::{proc_root, runtime};

const VERSION: u32 = 1;
const GROUPS: &str = "groups.json";
const RULES: &str = "rules.json";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Groups {
    boot_id: String,
    groups: Vec<SavedGroup>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct SavedGroup {
    spec: GroupSpec,
    by: Option<u32>,
    progress_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    qmp: Option<Qmp>,
    roots: Vec<Root>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Rules {
    off: bool,
    rules: Vec<SavedRule>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct SavedRule {
    rule: Rule,
    by: Option<u32>,
}

/// A file, and what it holds. The default content is kept as no file.
struct Kept<T> {
    path: PathBuf,
    content: T,
}

impl<T: Default + PartialEq + Serialize + DeserializeOwned> Kept<T> {
    fn open(path: PathBuf) -> anyhow::Result<Self> {
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        // A power cut can leave a file empty that was not synced.
        if text.is_empty() {
            return Ok(Self { path, content: T::default() });
        }
        let unreadable =
            |cause| bad(format!("cannot read {}: {cause}; mend it or remove it", path.display()));
        let header: Versioned<()> =
            serde_json::from_slice(&text).map_err(|e| unreadable(e.to_string()))?;
        if header.version > VERSION {
            return Err(unreadable(format!(
                "it has version {}, and this release reads {VERSION}",
                header.version
            )));
        }
        let Versioned { content, .. } =
            serde_json::from_slice(&text).map_err(|e| unreadable(e.to_string()))?;
        Ok(Self { path, content })
    }

    fn save(&mut self, content: T) -> anyhow::Result<()> {
        if content == self.content {
            return Ok(());
        }
        let write = || {
            if content == T::default() {
                return if self.path.exists() { fs::remove_file(&self.path) } else { Ok(()) };
            }
            let text =
                serde_json::to_string_pretty(&Versioned { version: VERSION, content: &content })?;
            let (draft, mut options) = (self.path.with_extension("new"), File::options());
            options.write(true).create(true).truncate(true).mode(0o600);
            let mut file = options.open(&draft)?;
            file.write_all(text.as_bytes())?;
            if self.path.ends_with(RULES) {
                file.sync_all()?;
            }
            fs::rename(draft, &self.path)
        };
        write().with_context(|| format!("cannot save {}", self.path.display()))?;
        self.content = content;
        Ok(())
    }
}

pub struct Store {
    groups: Kept<Groups>,
    rules: Kept<Rules>,
    /// Those of a daemon that ran in this directory without the service's state directory.
    inherited: Option<Kept<Rules>>,
    boot_id: String,
}

impl Store {
    /// `None` for a private daemon, which nothing follows.
    pub fn open(dir: &Path, on_demand: bool) -> anyhow::Result<Option<Self>> {
        if runtime::is_private(dir) {
            return Ok(None);
        }
        // A daemon started on demand would have the variable of whatever service ran its client.
        let state = std::env::var_os("STATE_DIRECTORY").filter(|_| !on_demand);
        let state = state.and_then(|all| std::env::split_paths(&all).next()).filter(|s| s != dir);
        Ok(Some(Self {
            groups: Kept::open(dir.join(GROUPS))?,
            inherited: state.is_some().then(|| Kept::open(dir.join(RULES))).transpose()?,
            rules: Kept::open(state.as_deref().unwrap_or(dir).join(RULES))?,
            boot_id: host::boot_id(proc_root()),
        }))
    }
}

impl Daemon {
    /// Takes up what the last daemon had. Processes that have ended since are passed over.
    pub fn take_up(&mut self) -> anyhow::Result<()> {
        let Some(mut store) = self.store.take() else { return Ok(()) };
        let kept = || [&store.rules].into_iter().chain(&store.inherited).map(|kept| &kept.content);
        if kept().any(|rules| rules.off) {
            self.step(Event::Enable(false));
        }
        for SavedRule { rule, by } in kept().flat_map(|rules| &rules.rules) {
            self.rules.push(Standing::new(rule.clone(), *by, false)?);
        }
        let saved = &store.groups.content;
        for group in saved.groups.iter().filter(|_| saved.boot_id == store.boot_id) {
            group.spec.check().map_err(bad)?;
            for root in &group.roots {
                let outcome = self.enrol_by_pid(
                    Enrolment {
                        spec: group.spec.clone(),
                        progress_file: group.progress_file.clone(),
                        targets: vec![Target::Process(*root)],
                        by: group.by,
                        owned_by_target: true,
                    },
                    group.qmp.clone(),
                );
                if let Err(error) = outcome {
                    tracing::info!(
                        "a process of {} is not taken up again: {error:#}",
                        group.spec.name
                    );
                }
            }
        }
        let inherited = store.inherited.take();
        self.store = Some(store);
        self.save_rules()?;
        inherited.map_or(Ok(()), |mut kept| kept.save(Rules::default()))
    }

    pub fn save_groups(&mut self) -> anyhow::Result<()> {
        let Some(store) = &mut self.store else { return Ok(()) };
        let by_pid = self.groups.iter().filter(|(_, group)| group.by_pid);
        let groups: Vec<SavedGroup> = by_pid
            .map(|(&id, group)| SavedGroup {
                spec: group.spec.clone(),
                by: group.by,
                progress_file: group.progress.as_ref().map(|progress| progress.path.clone()),
                qmp: group.monitor.as_ref().map(|monitor| monitor.qmp.clone()),
                roots: self.host.roots(id),
            })
            .collect();
        let boot_id = if groups.is_empty() { String::new() } else { store.boot_id.clone() };
        let saved = store.groups.save(Groups { boot_id, groups });
        self.unsaved = saved.as_ref().err().map(|error| format!("{error:#}"));
        saved
    }

    /// The caller enforces.
    pub fn save_rules(&mut self) -> anyhow::Result<()> {
        // A disk may take longer than a pause has left.
        self.relax();
        let Some(store) = &mut self.store else { return Ok(()) };
        let registered = self.rules.iter().filter(|standing| !standing.configured);
        let rules = registered.map(|s| SavedRule { rule: s.rule.clone(), by: s.by }).collect();
        store.rules.save(Rules { off: self.engine.phase() == Phase::Off, rules })
    }
}
