//! The answer to `explain`, and the file in which a daemon leaves it when its last job has ended.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use scheduler::report::Explanation;
use serde::{Deserialize, Serialize};

use crate::base::{own_cache, proc_root, runtime};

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

/// The file. Daemons in several runtime directories may share one cache.
#[derive(Serialize, Deserialize)]
struct Saved {
    #[serde(with = "crate::base::any_path")]
    runtime_dir: PathBuf,
    boot_id: String,
    #[serde(flatten)]
    explained: Explained,
}

/// A private daemon's directory goes with it, so it speaks for the one above.
fn shared(dir: &Path) -> &Path {
    dir.parent().filter(|_| runtime::is_private(dir)).unwrap_or(dir)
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
        let cache = own_cache().ok_or(std::io::ErrorKind::NotFound)?;
        let saved = Saved {
            runtime_dir: shared(dir).into(),
            boot_id: host::boot_id(proc_root()),
            explained: self.clone(),
        };
        std::fs::create_dir_all(&cache)?;
        let mut draft = tempfile::NamedTempFile::new_in(&cache)?;
        draft.write_all(&serde_json::to_vec(&saved)?)?;
        Ok(draft.persist(cache.join(FILE)).map(drop)?)
    }

    /// `None` if there is none of this directory and this boot that this release can read.
    pub fn load(dir: &Path) -> Option<Self> {
        let Saved { runtime_dir, boot_id, explained } =
            serde_json::from_slice(&std::fs::read(own_cache()?.join(FILE)).ok()?).ok()?;
        let is_ours = runtime_dir == shared(dir) && boot_id == host::boot_id(proc_root());
        (is_ours && explained.version <= VERSION).then_some(explained)
    }
}
