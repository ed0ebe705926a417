//! Keeps two daemons from holding one process, whatever their users and runtime directories.
//!
//! A claim is a listening socket in the abstract namespace, named after the process. The kernel
//! drops it when its holder dies, and tells whoever connects who the holder is.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::process::Identity;

fn socket(identity: Identity) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let name = format!("consolidator/{}/{}", identity.pid, identity.start);
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

/// Claims a process for as long as the result is kept.
pub(crate) fn take(identity: Identity) -> io::Result<OwnedFd> {
    let (socket, address) = socket(identity)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 1024)?;
    Ok(socket)
}

/// The PID of the daemon that has claimed a process of `owner`'s. Anyone can bind any name, so
/// only root's claims and the owner's count.
pub(crate) fn holder(identity: Identity, owner: u32) -> Option<i32> {
    let (socket, address) = socket(identity).ok()?;
    net::connect(&socket, &address).ok()?;
    let peer = net::sockopt::socket_peercred(&socket).ok()?;
    [0, owner].contains(&peer.uid.as_raw()).then(|| peer.pid.as_raw_pid())
}
