//! Finds the QEMU that `register --qemu` names by a pidfile or a QMP socket.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use api::base::{bad, proc_root, read_text};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// Anything else is a libvirt name.
pub fn is_path(what: &str) -> bool {
    what.contains('/') || std::fs::metadata(what).is_ok_and(|file| !file.is_dir())
}

/// The process that listens. It need not accept us, so this works while one other client has the socket.
fn listener(path: &Path) -> std::io::Result<i32> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    host::peer_of(&socket)?
        .0
        .ok_or_else(|| std::io::Error::other("it is outside this PID namespace"))
}

/// Its PID, and the socket if the daemon must ask there about migrations.
pub fn identify(path: &Path) -> anyhow::Result<(i32, Option<PathBuf>)> {
    let shown = path.display();
    let is_socket = std::fs::metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let pid = match is_socket {
        true => listener(path).map_err(|error| match error.kind() {
            std::io::ErrorKind::WouldBlock => {
                bad(format!("{shown} is busy; give QEMU's pidfile instead"))
            }
            _ => bad(format!("cannot connect to {shown}: {error}")),
        })?,
        false => read_text(path)?.trim().parse().map_err(|_| {
            bad(format!("{shown} holds no PID; give QEMU's -pidfile or its QMP socket"))
        })?,
    };
    if !host::is_vm(proc_root(), pid) {
        return Err(bad(format!(
            "{shown} leads to process {pid}, which is no running QEMU; give a libvirt domain by its name"
        )));
    }
    let must_ask = is_socket && host::is_migrating(proc_root(), pid).is_none();
    Ok((pid, must_ask.then(|| std::path::absolute(path)).transpose()?))
}
