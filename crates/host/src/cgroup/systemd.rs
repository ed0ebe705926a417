//! Talks to systemd over a manager's private socket, so that no bus daemon is needed.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use nix::sys::socket::UnixAddr;
use rustbus::MessageBuilder;
use rustbus::connection::Timeout;
use rustbus::connection::ll_conn::DuplexConn;
use rustbus::message_builder::{MarshalledMessage, MessageType};
use rustbus::wire::unmarshal::traits::Variant;
use rustix::io::{FdFlags, fcntl_setfd};

use crate::cgroup;

const NAME: &str = "org.freedesktop.systemd1";
const ROOT: &str = "/org/freedesktop/systemd1";
const UNIT_TYPES: [&str; 3] = [".service", ".scope", ".slice"];
/// Of the units in a registered slice, this many are asked about.
const MOST_UNITS: usize = 64;

/// The cgroups of the units at and below `dir` that belong to the same manager.
pub(crate) fn units(dir: &Path) -> Vec<PathBuf> {
    let is_unit = |dir: &Path| UNIT_TYPES.iter().any(|end| cgroup::name(dir).ends_with(end));
    let is_slice = |dir: &Path| cgroup::name(dir).ends_with(".slice");
    let all = if is_slice(dir) { cgroup::walk(dir, is_slice) } else { vec![dir.into()] };
    all.into_iter().filter(|dir| is_unit(dir) && cgroup::systemd_runs()).take(MOST_UNITS).collect()
}

/// The socket of a user's manager, or of the system's.
pub(crate) fn socket(user: Option<u32>) -> String {
    user.map_or("/run/systemd/private".into(), |uid| format!("/run/user/{uid}/systemd/private"))
}

/// As `sd_bus_path_encode` writes it.
fn object(unit: &str) -> String {
    let escape = |(at, byte): (usize, u8)| match byte.is_ascii_alphabetic()
        || at > 0 && byte.is_ascii_digit()
    {
        true => char::from(byte).to_string(),
        false => format!("_{byte:02x}"),
    };
    let escaped: String =
        unit.strip_prefix('_').unwrap_or(unit).bytes().enumerate().map(escape).collect();
    format!("{ROOT}/unit/{escaped}")
}

type Numbers = Vec<u32>;
type Texts = Vec<String>;
rustbus::dbus_variant_sig!(Property, Text => String; Number => u64; Pids => Numbers; Names => Texts);

/// A connection to one manager. Each call blocks for as long as that is busy.
pub(crate) struct Manager(DuplexConn);

impl Manager {
    pub fn connect(user: Option<u32>) -> io::Result<Self> {
        // systemd reads 256 bytes for the handshake, and may not wake for a call that came wholly among them.
        // With the offer to pass descriptors, none of ours fits.
        let connection = DuplexConn::connect_to_bus(UnixAddr::new(&*socket(user))?, true);
        let connection = connection.map_err(io::Error::other)?;
        // SAFETY: the connection keeps its descriptor open.
        fcntl_setfd(unsafe { BorrowedFd::borrow_raw(connection.as_raw_fd()) }, FdFlags::CLOEXEC)?;
        Ok(Self(connection))
    }

    fn call(&mut self, call: &MarshalledMessage) -> io::Result<MarshalledMessage> {
        let serial = self.0.send.send_message_write_all(call).map_err(io::Error::other)?;
        loop {
            // The manager sends its signals to every such connection too.
            let reply =
                self.0.recv.get_next_message(Timeout::Infinite).map_err(io::Error::other)?;
            match reply.typ {
                _ if reply.dynheader.response_serial != Some(serial) => {}
                MessageType::Error => {
                    let cause = reply.body.parser().get::<String>();
                    return Err(io::Error::other(cause.unwrap_or_default()));
                }
                _ => return Ok(reply),
            }
        }
    }

    /// A unit's property that is text. `kind` is its interface, such as `Unit` or `Service`.
    pub fn property(&mut self, unit: &str, kind: &str, name: &str) -> Option<String> {
        let call =
            MessageBuilder::new().call("Get").with_interface("org.freedesktop.DBus.Properties");
        let mut call = call.on(object(unit)).at(NAME).build();
        call.body.push_param2(format!("{NAME}.{kind}"), name).ok()?;
        self.call(&call).ok()?.body.parser().get::<Variant>().ok()?.get().ok()
    }

    /// Queues the start of a new unit.
    pub fn start(&mut self, unit: &str, properties: &[(&str, Property)]) -> io::Result<()> {
        let call = MessageBuilder::new().call("StartTransientUnit");
        let mut call = call.with_interface(format!("{NAME}.Manager")).on(ROOT).at(NAME).build();
        let other_units: &[(&str, &[(&str, Property)])] = &[];
        call.body.push_param4(unit, "fail", properties, other_units).map_err(io::Error::other)?;
        self.call(&call).map(drop)
    }
}

/// Those of one manager's `units` that it has been told to freeze. Nothing in cgroupfs shows that: `systemctl
/// freeze` writes nothing to a cgroup that is frozen already. Whoever may not talk to the manager is told of none.
pub(crate) fn frozen(mut units: Vec<PathBuf>) -> Vec<PathBuf> {
    let user =
        |dir| cgroup::name(dir).strip_prefix("user@")?.strip_suffix(".service")?.parse().ok();
    let manager = units.first().map(|it| Manager::connect(it.ancestors().skip(1).find_map(user)));
    let Some(Ok(mut manager)) = manager else { return Vec::new() };
    units.retain(|unit| {
        let state = manager.property(cgroup::name(unit), "Unit", "FreezerState");
        matches!(state.as_deref(), Some("frozen" | "freezing"))
    });
    units
}
