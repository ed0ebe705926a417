//! The file `result.json` in a job's folder.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::bad;

pub const VERSION: u32 = 1;
pub const FILE: &str = "result.json";
/// The files beside it.
pub const LOGS: [&str; 2] = ["stdout", "stderr"];

/// A template's values for a job, each after its column's name or its number.
pub type Values = Vec<(String, String)>;

/// Why a job was told to end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cut {
    Timeout,
    Halt,
    Signal,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub user_s: f64,
    pub system_s: f64,
    /// The resident memory of its largest process.
    pub peak_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub name: String,
    pub command: String,
    #[serde(default, with = "crate::base::any_path::optional")]
    pub directory: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Values,
    pub exit_code: u8,
    pub signal: Option<i32>,
    pub cut_short: Option<Cut>,
    pub attempt: u32,
    #[serde(with = "humantime_serde")]
    pub started: SystemTime,
    pub wall_s: f64,
    #[serde(flatten)]
    pub usage: Usage,
}

impl Record {
    /// A job that was told to end has not, whatever its status.
    pub fn has_succeeded(&self) -> bool {
        self.exit_code == 0 && self.cut_short.is_none()
    }
}

/// `None` if the folder has none, or one that is damaged.
pub fn read(folder: &Path) -> anyhow::Result<Option<Record>> {
    let path = folder.join(FILE);
    let text = match fs::read_to_string(&path) {
        Err(e) if matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => {
            return Ok(None);
        }
        read => read.map_err(|error| bad(format!("cannot read {}: {error}", path.display())))?,
    };
    let value: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    if let Some(version) = value["version"].as_u64().filter(|version| *version > u64::from(VERSION))
    {
        let path = path.display();
        return Err(bad(format!("{path} has version {version}, and this release reads {VERSION}")));
    }
    Ok(Record::deserialize(value).ok())
}
