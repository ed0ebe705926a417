//! Reads the config again. All that can fail is done first, so that a bad file changes nothing.

use api::base::bad;
use api::config::Config;
use api::config::flags::DaemonOptions;
use partitioner::{EXHAUSTIVE_LIMIT, EnumerateError};
use scheduler::{Event, SearchMode};
use types::GroupId;

use crate::blocking;
use crate::daemon::Daemon;
use crate::groups::state::Setup;
use crate::groups::{checks, machine};
use crate::sensors::instruments::Instruments;
use crate::server::exporter::MetricsServer;

pub async fn reload(daemon: &Daemon, options: &DaemonOptions, metrics: &mut MetricsServer) {
    let refused = take_config(daemon, options.clone(), metrics).await;
    let refused = refused.err().map(|error| format!("{error:#}"));
    match &refused {
        Some(cause) => tracing::error!("the old config stays in force: {cause}"),
        None => tracing::info!("the config is reloaded"),
    }
    daemon.state.edit(|state| state.setup.refused = refused);
}

/// The slow part: the file may be on a slow disk, and a user group in a directory service. It also
/// opens new instruments, if the config needs them.
fn read(
    options: &DaemonOptions,
    old: &Config,
    groups: usize,
) -> anyhow::Result<(Setup, Option<Instruments>)> {
    let config = Config::from_options(options)?;
    if config.record != old.record {
        return Err(bad("record has changed, but a trace must begin with its daemon; restart"));
    }
    if config.scheduler.search == SearchMode::Exhaustive && groups > EXHAUSTIVE_LIMIT {
        return Err(bad(EnumerateError::Size(groups)));
    }
    checks::check_gate(config.gate)?;
    let meter = config.scheduler.meter;
    // Profiles taken at different periods cannot be compared either.
    let differs = (meter, config.sample_period) != (old.scheduler.meter, old.sample_period);
    let instruments = differs.then(|| Instruments::open(&config)?.check(meter)).transpose()?;
    Ok((Setup::new(config)?, instruments))
}

async fn take_config(
    daemon: &Daemon,
    options: DaemonOptions,
    metrics: &mut MetricsServer,
) -> anyhow::Result<()> {
    let shared = &daemon.state;
    let (old, groups) = (shared.read().setup.config.clone(), shared.read().registry.groups.len());
    let (setup, instruments) = blocking::run(move || read(&options, &old, groups)).await?;
    let new = setup.config.clone();
    let old = shared.edit(|state| {
        if new.metrics.address() != state.setup.config.metrics.address() {
            // Should this fail, the next housekeeping listens on the old address again.
            metrics.stop();
            metrics.start(&new, &mut state.serves_metrics)?;
        }
        let old = std::mem::replace(&mut state.setup, setup).config;
        state.host.gates.choice = new.gate;
        state.host.shares.outer.exclusive = new.protect.exclusive;
        instruments.into_iter().for_each(|new| machine::use_instruments(state, new));
        if new.scheduler != old.scheduler {
            state.tell(Event::Settings(new.scheduler.clone().into()));
        }
        if new.protect != old.protect {
            state.tell(Event::Protection(new.protect.clone().into()));
            let ids: Vec<GroupId> = state.registry.groups.keys().copied().collect();
            ids.into_iter().for_each(|id| state.poll_latency(id));
        }
        daemon.rules.configure(state).map(|()| old)
    })?;
    if new.protect.shuffle != old.protect.shuffle {
        machine::renew_neighbours(shared).await;
    }
    if new.detector != old.detector {
        machine::renew_detector(shared).await;
    }
    Ok(())
}
