//! The flags by which `run` and `exec` fit and calm their jobs.

use std::path::Path;

use api::base::warn;
use api::config::preferences::Preferences;
use clap::Args;
use fit::settings::{self, Mode};

use super::budget::Variables;
use super::environment::{self, Purpose};

#[derive(Args, Default)]
pub struct Fitting {
    /// Fit the jobs' thread pools to the free CPUs, as `consolidator fit` does
    #[arg(long, overrides_with = "no_fit")]
    pub fit: bool,
    /// Leave the pools as they are, whatever your config says
    #[arg(long)]
    pub no_fit: bool,
    /// Let the jobs' waiting threads spin even while CPUs are short
    #[arg(long)]
    pub no_calm: bool,
}

impl Fitting {
    /// Whether pools are to be fitted.
    pub fn fits(&self) -> anyhow::Result<bool> {
        Ok(!self.no_fit && (self.fit || Preferences::load()?.fit))
    }

    /// What to add to the environment of a job whose daemon has this directory.
    pub fn variables(&self, daemon: &Path) -> anyhow::Result<Variables> {
        // Inside another command of ours, the library is there already, and goes on as it was told.
        let inherited =
            std::env::var_os(settings::MODE).map(|mode| Mode::parse(mode.as_encoded_bytes()));
        let mode = match inherited {
            _ if self.fits()? => Mode::Follow,
            Some(Some(mode)) => mode,
            None if !self.no_calm => Mode::Calm,
            _ => return Ok(Variables::new()),
        };
        let what = if mode == Mode::Calm { "calmed" } else { "fitted" };
        let purpose = Purpose::Job { daemon, calms: !self.no_calm };
        let variables = environment::variables(mode, purpose);
        Ok(variables
            .inspect_err(|error| warn(format!("{error:#}; nothing will be {what}")))
            .unwrap_or_default())
    }
}
