//! Reads the config again. All that can fail is done first, so that a bad file changes nothing.

use engine::{Event, GroupId, SearchMode};
use partitioner::{EXHAUSTIVE_LIMIT, EnumerateError};
use tokio::sync::mpsc;

use super::state::{Setup, Shared};
use super::{checks, machine, rules};
use crate::base::input::bad;
use crate::daemon::aside;
use crate::daemon::doors::exporter::Exporter;
use crate::daemon::doors::socket::Message;
use crate::daemon::readers::instruments::Instruments;
use crate::formats::config::Config;
use crate::formats::flags::DaemonOptions;

/// `inbox` is where an exporter sends its questions.
pub async fn reload(shared: &Shared, options: &DaemonOptions, inbox: &mpsc::Sender<Message>) {
    let refused =
        take_config(shared, options.clone(), inbox).await.err().map(|error| format!("{error:#}"));
    match &refused {
        Some(cause) => tracing::error!("the old config stays in force: {cause}"),
        None => tracing::info!("the config is reloaded"),
    }
    shared.edit(|daemon| daemon.setup.refused = refused);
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
    shared: &Shared,
    options: DaemonOptions,
    inbox: &mpsc::Sender<Message>,
) -> anyhow::Result<()> {
    let (old, groups) = (shared.read().setup.config.clone(), shared.read().registry.groups.len());
    let (setup, instruments) = aside::run(move || read(&options, &old, groups)).await?;
    let new = setup.config.clone();
    let old = shared.edit(|daemon| {
        if new.metrics.address() != daemon.setup.config.metrics.address() {
            // Should this fail, the next chores listen on the old address again.
            daemon.exporter = None;
            daemon.exporter = Exporter::start(new.metrics.address(), inbox)?;
        }
        let old = std::mem::replace(&mut daemon.setup, setup).config;
        daemon.host.set_gate(new.gate);
        daemon.host.set_exclusive(new.protect.exclusive);
        instruments.into_iter().for_each(|new| machine::use_instruments(daemon, new));
        if new.scheduler != old.scheduler {
            daemon.tell(Event::Settings(new.scheduler.clone().into()));
        }
        if new.protect != old.protect {
            daemon.tell(Event::Protection(new.protect.clone().into()));
            let ids: Vec<GroupId> = daemon.registry.groups.keys().copied().collect();
            ids.into_iter().for_each(|id| daemon.listen_to(id));
        }
        rules::configure(daemon).map(|()| old)
    })?;
    if new.protect.shuffle != old.protect.shuffle {
        machine::renew_neighbours(shared).await;
    }
    if new.detector != old.detector {
        machine::renew_detector(shared).await;
    }
    Ok(())
}
