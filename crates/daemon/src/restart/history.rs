//! The file of what has been learnt about programs. Losing it only costs learning that again, so no
//! fault here is an error.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use api::base::{own_cache, state_directory};
use scheduler::ProgramRecord;
use serde::{Deserialize, Serialize};

use crate::blocking;

const VERSION: u32 = 1;
const FILE: &str = "programs.json";
/// A longer file is not read. The newest records that are written fit well within it.
const LONGEST: u64 = 1 << 20;
const MOST: usize = 4096;

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    version: u32,
    #[serde(default)]
    programs: serde_json::Value,
}

pub struct HistoryFile {
    path: Option<PathBuf>,
    /// The scheduler's records when they were last read or written.
    known: Vec<ProgramRecord>,
}

/// `None` if the file is a later release's, which is left alone.
fn read(path: &Path) -> Option<Vec<ProgramRecord>> {
    let is_fit = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() <= LONGEST);
    let text = is_fit.then(|| fs::read(path).ok()).flatten().unwrap_or_default();
    let Contents { version, programs } = serde_json::from_slice(&text).unwrap_or_default();
    (version <= VERSION).then(|| serde_json::from_value(programs).unwrap_or_default())
}

/// Keeps what other daemons have written since the records were `known`.
fn write(path: &Path, known: &[ProgramRecord], ours: &[ProgramRecord]) -> io::Result<()> {
    let Some((mut all, dir)) = read(path).zip(path.parent()) else { return Ok(()) };
    all.retain(|record| !known.contains(record));
    all.extend(ours);
    let programs = serde_json::to_value(&all[all.len().saturating_sub(MOST)..])?;
    fs::create_dir_all(dir)?;
    let mut draft = tempfile::NamedTempFile::new_in(dir)?;
    draft.write_all(&serde_json::to_vec(&Contents { version: VERSION, programs })?)?;
    Ok(draft.persist(path).map(drop)?)
}

impl HistoryFile {
    /// The service keeps it with its other state, and any other daemon in its user's cache.
    pub fn find(on_demand: bool) -> Self {
        let dir = state_directory().filter(|_| !on_demand).or_else(own_cache);
        Self { path: dir.map(|dir| dir.join(FILE)), known: Vec::new() }
    }

    pub async fn read(&mut self) -> Vec<ProgramRecord> {
        let path = self.path.clone();
        self.known = blocking::run(move || read(&path?)).await.unwrap_or_default();
        self.known.clone()
    }

    pub async fn write(&mut self, records: Vec<ProgramRecord>) {
        let Some(path) = self.path.clone().filter(|_| records != self.known) else { return };
        let known = std::mem::replace(&mut self.known, records.clone());
        if let Err(error) = blocking::run(move || write(&path, &known, &records)).await {
            tracing::info!("what was learnt about programs is not kept: {error}");
        }
    }
}
