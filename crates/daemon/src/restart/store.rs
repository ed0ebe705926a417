//! What outlives a daemon. Groups of PIDs mean nothing after a reboot, so they are kept in the
//! runtime directory. Rules and `off` go to the service's state directory, if it has one.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use api::base::runtime::{self, GROUPS};
use api::base::{bad, proc_root, state_directory};
use api::protocol::rule::Rule;
use host::Root;
use scheduler::GroupSpec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::blocking;
use crate::sensors::monitor::Qmp;

const VERSION: u32 = 1;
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
pub struct SavedGroup {
    pub spec: GroupSpec,
    pub by: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(default, with = "api::base::any_path::optional")]
    pub progress_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub qmp: Option<Qmp>,
    pub roots: Vec<Root>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub gangs: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<host::Gate>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct SavedRules {
    pub off: bool,
    pub rules: Vec<SavedRule>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedRule {
    pub rule: Rule,
    pub by: Option<u32>,
}

/// A file, and what it holds. The default content is kept as no file.
struct Kept<T> {
    path: PathBuf,
    content: T,
}

fn write(path: &Path, text: Option<String>) -> std::io::Result<()> {
    let Some(text) = text else {
        return if path.exists() { fs::remove_file(path) } else { Ok(()) };
    };
    let (draft, mut options) = (path.with_extension("new"), File::options());
    let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(text.as_bytes())?;
    if path.ends_with(RULES) {
        file.sync_all()?;
    }
    fs::rename(draft, path)
}

impl<T: Default + PartialEq + Serialize + DeserializeOwned> Kept<T> {
    async fn save(&mut self, content: T) -> anyhow::Result<()> {
        if content == self.content {
            return Ok(());
        }
        let text =
            serde_json::to_string_pretty(&Versioned { version: VERSION, content: &content })?;
        let (path, text) = (self.path.clone(), (content != T::default()).then_some(text));
        let written = blocking::run(move || write(&path, text)).await;
        written.with_context(|| format!("cannot save {}", self.path.display()))?;
        self.content = content;
        Ok(())
    }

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
}

/// No daemon follows a private one. It keeps only its groups, in case its undo log is damaged.
#[derive(Default)]
pub struct Store {
    groups: Option<Kept<Groups>>,
    rules: Option<Kept<SavedRules>>,
    /// Those of a daemon that ran in this directory without the service's state directory.
    inherited: Option<Kept<SavedRules>>,
    boot_id: String,
}

impl Store {
    pub fn open(dir: &Path, on_demand: bool) -> anyhow::Result<Self> {
        if runtime::is_private(dir) {
            let groups = Some(Kept { path: dir.join(GROUPS), content: Groups::default() });
            return Ok(Self { groups, boot_id: host::boot_id(proc_root()), ..Self::default() });
        }
        // A daemon started on demand would have the variable of whatever service ran its client.
        let state = state_directory().filter(|state| !on_demand && state != dir);
        Ok(Self {
            groups: Some(Kept::open(dir.join(GROUPS))?),
            inherited: state.is_some().then(|| Kept::open(dir.join(RULES))).transpose()?,
            rules: Some(Kept::open(state.as_deref().unwrap_or(dir).join(RULES))?),
            boot_id: host::boot_id(proc_root()),
        })
    }

    /// Those that were saved in this boot.
    pub fn groups(&self) -> impl Iterator<Item = &SavedGroup> {
        let saved = self.groups.iter().map(|kept| &kept.content);
        saved.filter(|saved| saved.boot_id == self.boot_id).flat_map(|saved| &saved.groups)
    }

    pub fn rules(&self) -> impl Iterator<Item = &SavedRules> {
        self.rules.iter().chain(&self.inherited).map(|kept| &kept.content)
    }

    pub async fn save_groups(&mut self, groups: Vec<SavedGroup>) -> anyhow::Result<()> {
        let Some(kept) = &mut self.groups else { return Ok(()) };
        let boot_id = if groups.is_empty() { String::new() } else { self.boot_id.clone() };
        kept.save(Groups { boot_id, groups }).await
    }

    /// Once they are safe, the inherited file is removed.
    pub async fn save_rules(&mut self, rules: SavedRules) -> anyhow::Result<()> {
        let Some(kept) = &mut self.rules else { return Ok(()) };
        kept.save(rules).await?;
        let Some(mut inherited) = self.inherited.take() else { return Ok(()) };
        inherited.save(SavedRules::default()).await
    }
}
