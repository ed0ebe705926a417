//! Reads the config again. All that can fail is done first, so that a bad file changes nothing.

use engine::{Event, SearchMode};
use partitioner::{EXHAUSTIVE_LIMIT, EnumerateError};

use super::exporter::Exporter;
use super::instruments::Instruments;
use super::state::{Daemon, check_gate};
use crate::cli::DaemonOptions;
use crate::config::Config;
use crate::input::bad;

impl Daemon {
    pub fn reload(&mut self, options: &DaemonOptions) {
        // The file may be on a slow disk, and a user group in a directory service.
        self.relax();
        self.refused_config = self.take_config(options).err().map(|error| format!("{error:#}"));
        match &self.refused_config {
            Some(cause) => tracing::error!("the old config stays in force: {cause}"),
            None => tracing::info!("the config is reloaded"),
        }
        self.do_chores();
    }

    fn take_config(&mut self, options: &DaemonOptions) -> anyhow::Result<()> {
        let (old, new) = (&self.config, Config::from_options(options)?);
        if new.record != old.record {
            return Err(bad("record has changed, but a trace must begin with its daemon; restart"));
        }
        if new.scheduler.search == SearchMode::Exhaustive && self.groups.len() > EXHAUSTIVE_LIMIT {
            return Err(bad(EnumerateError::Size(self.groups.len())));
        }
        check_gate(new.gate)?;
        let admin_gid = new.admin_gid().map_err(bad)?;
        let instruments = (new.scheduler.meter != old.scheduler.meter)
            .then(|| Instruments::open(&new))
            .transpose()?;
        if new.metrics.address() != old.metrics.address() {
            // Should this fail, the next chores listen on the old address again.
            self.exporter = None;
            self.exporter = Exporter::start(new.metrics.address(), &self.inbox)?;
        }

        let old = std::mem::replace(&mut self.config, new);
        self.admin_gid = admin_gid;
        self.host.set_gate(self.config.gate);
        // Profiles taken at different periods cannot be compared, so all is measured anew.
        if instruments.is_some() || self.config.sample_period != old.sample_period {
            instruments.into_iter().for_each(|instruments| self.instruments = instruments);
            self.instruments.set_period(self.config.sample_period);
            self.step(Event::Machine(self.instruments.machine.clone()));
        }
        if self.config.scheduler != old.scheduler {
            self.step(Event::Settings(self.config.scheduler.clone().into()));
        }
        if self.config.protect.shuffle != old.protect.shuffle {
            self.renew_survey();
        }
        if self.config.detector != old.detector {
            self.watch = super::detection::Watch::open(
                &self.config.detector,
                &self.instruments.machine.cpus,
            );
        }
        if self.config.protect != old.protect {
            self.step(Event::Protection(self.config.protect.clone().into()));
            self.groups
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.listen_to(id));
        }
        self.configure_rules()
    }
}
