//! The answer to `explain`, and the file in which a daemon leaves it when its last job has ended.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use engine::report::Explanation;
use serde::{Deserialize, Serialize};

use crate::base::runtime;

const VERSION: u32 = 1;
const FILE: &str = "explanation.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Explained {
    #[serde(default)]
    version: u32,
    #[serde(flatten)]
    pub explanation: Explanation,
    /// How many groups it is about.
    #[serde(default)]
    pub groups: Option<usize>,
    /// When the last of them ended, if they all have.
    #[serde(default, with = "humantime_serde")]
    pub ended: Option<SystemTime>,
}

/// A private daemon's directory goes with it, so its file is in the one above.
fn path(dir: &Path) -> PathBuf {
    dir.parent().filter(|_| runtime::is_private(dir)).unwrap_or(dir).join(FILE)
}

impl Explained {
    pub fn new(explanation: Explanation, groups: usize) -> Self {
        Self { version: VERSION, explanation, groups: Some(groups), ended: None }
    }

    /// Whether it is about jobs that are still there.
    pub fn is_live(&self) -> bool {
        self.ended.is_none() && self.groups != Some(0)
    }

    /// `dir` is the daemon's runtime directory.
    pub fn save(&self, dir: &Path) -> std::io::Result<()> {
        let path = path(dir);
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(dir))?;
        draft.write_all(&serde_json::to_vec(self)?)?;
        Ok(draft.persist(path).map(drop)?)
    }

    /// `None` if there is none that this release can read.
    pub fn load(dir: &Path) -> Option<Self> {
        runtime::check_owner(dir).ok()?;
        let saved: Self = serde_json::from_slice(&std::fs::read(path(dir)).ok()?).ok()?;
        (saved.version <= VERSION).then_some(saved)
    }
}
