//! Asks systemd which units it takes to be frozen. Nothing in cgroupfs shows that: `systemctl freeze` writes
//! nothing to a cgroup that is frozen already.

use std::path::{Path, PathBuf};

use rustbus::connection::Timeout;
use rustbus::connection::ll_conn::DuplexConn;
use rustbus::wire::unmarshal::traits::Variant;
use rustbus::{MessageBuilder, connection};

use super::cgroups;

const UNIT_TYPES: [&str; 3] = [".service", ".scope", ".slice"];
/// Of the units in a registered slice, this many are asked about.
const MOST_UNITS: usize = 64;

/// The cgroups of the units at and below `dir` that belong to the same manager.
pub(crate) fn units(dir: &Path) -> Vec<PathBuf> {
    let is_unit = |dir: &Path| UNIT_TYPES.iter().any(|end| cgroups::name(dir).ends_with(end));
    let is_slice = |dir: &Path| cgroups::name(dir).ends_with(".slice");
    let all = if is_slice(dir) { cgroups::walk(dir, is_slice) } else { vec![dir.into()] };
    all.into_iter().filter(|dir| is_unit(dir) && cgroups::systemd_runs()).take(MOST_UNITS).collect()
}

/// The socket of the manager that this unit belongs to.
fn manager(unit: &Path) -> String {
    let user = |dir| cgroups::name(dir).strip_prefix("user@")?.strip_suffix(".service");
    unit.ancestors()
        .skip(1)
        .find_map(user)
        .map_or("/run/systemd/private".into(), |uid| format!("/run/user/{uid}/systemd/private"))
}

/// As `sd_bus_path_encode` writes it.
fn object(unit: &Path) -> String {
    let name = cgroups::name(unit);
    let escape = |(at, byte): (usize, u8)| match byte.is_ascii_alphabetic()
        || at > 0 && byte.is_ascii_digit()
    {
        true => char::from(byte).to_string(),
        false => format!("_{byte:02x}"),
    };
    let escaped: String =
        name.strip_prefix('_').unwrap_or(name).bytes().enumerate().map(escape).collect();
    format!("/org/freedesktop/systemd1/unit/{escaped}")
}

fn is_frozen(bus: &mut DuplexConn, unit: &Path) -> Result<bool, connection::Error> {
    let call = MessageBuilder::new().call("Get").with_interface("org.freedesktop.DBus.Properties");
    let mut call = call.on(object(unit)).at("org.freedesktop.systemd1").build();
    call.body.push_param2("org.freedesktop.systemd1.Unit", "FreezerState")?;
    let serial = bus.send.send_message_write_all(&call)?;
    loop {
        // The manager sends its signals to every such connection too.
        let reply = bus.recv.get_next_message(Timeout::Infinite)?;
        if reply.dynheader.response_serial == Some(serial) {
            let state =
                reply.body.parser().get::<Variant>().and_then(|state| state.get::<String>());
            return Ok(state.is_ok_and(|state| ["frozen", "freezing"].contains(&&*state)));
        }
    }
}

/// Those of one manager's `units` that it has been told to freeze. It blocks for as long as that is busy.
/// Whoever may not talk to it is told of none.
pub(crate) fn frozen(mut units: Vec<PathBuf>) -> Vec<PathBuf> {
    let address = units
        .first()
        .and_then(|first| rustbus_nix::sys::socket::UnixAddr::new(&*manager(first)).ok());
    let Some(mut bus) = address.and_then(|address| DuplexConn::connect_to_bus(address, false).ok())
    else {
        return Vec::new();
    };
    units.retain(|unit| is_frozen(&mut bus, unit).unwrap_or(false));
    units
}
