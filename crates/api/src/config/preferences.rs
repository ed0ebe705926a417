//! A user's own config, which sets the defaults of their commands.

use serde::Deserialize;

use crate::base::{BadKey, named_by, read_toml};

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preferences {
    version: u32,
    /// `run` and `exec` fit their jobs.
    pub fit: bool,
}

impl Default for Preferences {
    fn default() -> Self {
        Self { version: VERSION, fit: false }
    }
}

impl Preferences {
    pub fn load() -> anyhow::Result<Self> {
        let dir = named_by("XDG_CONFIG_HOME").or_else(|| Some(named_by("HOME")?.join(".config")));
        match dir.map(|dir| dir.join("consolidator/user.toml")).filter(|path| path.exists()) {
            Some(path) => read_toml(&path, "config", Self::check),
            None => Ok(Self::default()),
        }
    }

    fn check(&self) -> Result<(), BadKey> {
        let cause = format!("version is {}, and this release reads {VERSION}", self.version);
        if self.version == VERSION { Ok(()) } else { Err(BadKey::new("version", cause)) }
    }
}
