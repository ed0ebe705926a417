//! `exec`: runs one command in a group, with this terminal.

use api::base::{bad, runtime, warn};
use api::protocol::{Registration, Request, shown};
use launch::foreground;
use launch::foreground::membership::Membership;
use launch::keeper::handle::Keeper;

use super::args::ExecArgs;
use super::control;

/// The controls are a thread's, so one of its own sets them, and a daemon that we start has none.
fn spawn(args: &ExecArgs) -> anyhow::Result<Keeper> {
    let variables = args.fitting.variables(&runtime::shared_dir())?;
    let start = || {
        for mitigation in args.mitigate.iter().filter(|mitigation| !mitigation.is_needless()) {
            mitigation.switch_on().map_err(|error| {
                bad(format!("cannot mitigate {mitigation:?}: {error}; the kernel must be booted with its prctl mode"))
            })?;
        }
        Keeper::for_foreground(&variables)
    };
    match args.mitigate[..] {
        [] => start(),
        _ => std::thread::scope(|scope| scope.spawn(start).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
    }
}

pub fn main(args: &ExecArgs) -> anyhow::Result<u8> {
    let registration = control::registration(&args.group)?;
    let keeper = spawn(args)?.in_scope();
    let secure = registration.secure.is_some_and(|level| level != scheduler::Secure::Off);
    let registered = control::submit(Request::Register(Registration {
        pids: vec![keeper.pid()],
        keepers: true,
        gangs: !args.whole && args.group.turn.is_none(),
        command: Some(shown(&args.command.join(" ".as_ref()).to_string_lossy())),
        ..registration
    }));
    let client = match registered {
        // To run it anyway would put it beside those that it must be kept from.
        Err(error) if secure => return Err(error),
        other => other
            .inspect_err(|error| warn(format!("{error:#}; running the command unscheduled")))
            .ok(),
    };
    let group = client.map(|client| {
        Membership::new(client, &args.group.name, args.group.urgent, args.group.gate)
    });
    foreground::attend(keeper, &args.command, group.unwrap_or_default())?
        .map_or_else(Ok, foreground::end_as)
}
