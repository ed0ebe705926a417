//! Keeps two daemons from holding one process or cgroup, whatever their users and runtime
//! directories.
//!
//! An ownership lock is a listening socket in the abstract namespace, named after what is held. The kernel
//! drops it when its holder dies, and tells whoever connects who the holder is.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::procfs::process::Identity;
use crate::procfs::sockets::peer_of;

const QUEUE: i32 = 1024;

#[derive(Clone, Copy)]
pub(crate) enum Owned {
    /// With its descendants.
    Process(Identity),
    /// A process in a gang, without them.
    Member(Identity),
    /// By its inode.
    Cgroup(u64),
}

fn socket(subject: Owned) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let name = match subject {
        Owned::Process(Identity { pid, start }) => format!("consolidator/{pid}/{start}"),
        Owned::Member(Identity { pid, start }) => format!("consolidator/gang/{pid}/{start}"),
        Owned::Cgroup(inode) => format!("consolidator/cgroup/{inode}"),
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

/// Holds it for as long as the result is kept.
pub(crate) fn take(subject: Owned) -> io::Result<OwnedFd> {
    let (socket, address) = socket(subject)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, QUEUE)?;
    Ok(socket)
}

/// Hangs up on those who have asked. Once its queue is full, a lock answers nobody.
pub(crate) fn clear(ownership: &OwnedFd) {
    (0..QUEUE).map_while(|_| net::accept_with(ownership, SocketFlags::CLOEXEC).ok()).for_each(drop);
}

/// The PID of the daemon that holds something of `owner`'s. Anyone can bind any name, so
/// only root's locks and the owner's count.
pub(crate) fn holder(subject: Owned, owner: u32) -> Option<i32> {
    let (socket, address) = socket(subject).ok()?;
    net::connect(&socket, &address).ok()?;
    let (pid, uid) = peer_of(&socket).ok()?;
    pid.filter(|_| [0, owner].contains(&uid))
}
