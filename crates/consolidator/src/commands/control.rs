//! `register`, `unregister`, `off`, `on` and `restore`.

use host::Restored;

use crate::cli::{Format, GroupArgs, RegisterArgs};
use crate::client::Client;
use crate::input::bad;
use crate::output::{report, warn};
use crate::protocol::{Registration, Request};
use crate::runtime;

/// A checked registration, as yet without processes.
pub fn registration(args: &GroupArgs) -> anyhow::Result<Registration> {
    let registration = Registration {
        name: args.name.clone(),
        weight: args.weight,
        max_pause: args.max_pause,
        never_pause: args.never_pause,
        progress_file: args
            .progress_file
            .as_ref()
            .map(std::path::absolute)
            .transpose()
            .map_err(bad)?,
        ..Registration::default()
    };
    registration.onto(engine::GroupSpec::default())?;
    Ok(registration)
}

/// Registers with this user's daemon, and passes its warnings on.
pub fn submit(registration: Registration) -> anyhow::Result<Client> {
    let mut client = Client::shared()?;
    client.ask::<Vec<String>>(Request::Register(registration))?.into_iter().for_each(warn);
    Ok(client)
}

pub fn register(args: &RegisterArgs) -> anyhow::Result<()> {
    submit(Registration { pids: args.pid.clone(), ..registration(&args.group)? }).map(drop)
}

pub fn unregister(name: String) -> anyhow::Result<()> {
    let mut outcome = Ok(());
    for mut client in Client::all()? {
        outcome = client.ask(Request::Unregister { name: name.clone() });
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

pub fn enable(enabled: bool) -> anyhow::Result<()> {
    Client::all()?.iter_mut().try_for_each(|client| client.ask(Request::Enable { enabled }))
}

pub fn restore(format: Format) -> anyhow::Result<()> {
    let (mut total, mut outcome) = (Restored::default(), Ok(()));
    let dirs = runtime::private_dirs().into_iter().chain([runtime::dir()]);
    // One directory's trouble must not keep another's jobs stopped.
    for dir in dirs.filter(|dir| dir.exists()) {
        match runtime::check_owner(&dir).and_then(|()| Ok(runtime::clean_if_dead(&dir)?)) {
            Ok(Some(restored)) => total += restored,
            Ok(None) => warn(format!(
                "a daemon is running in {}; `consolidator off` releases its groups",
                dir.display()
            )),
            Err(error) => outcome = Err(error),
        }
    }
    report(format, &total, |Restored { resumed, cgroups, affinities, .. }| {
        format!(
            "resumed {resumed} processes, removed {cgroups} cgroups, moved {affinities} processes back"
        )
    })?;
    outcome
}
