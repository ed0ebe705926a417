//! Tells from outside whether processes answer on sockets, and whether they are being asked now.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use nix::sys::socket::{getsockopt, sockopt};
use procfs::net::{TcpNetEntry, TcpState, UdpNetEntry, UnixNetEntry, UnixState};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::procs::Procs;

/// A connection that has received data within this time is being asked.
const LATELY: Duration = Duration::from_secs(1);
/// The kernel sends no longer part of a dump.
const LONGEST_PART: usize = 32 << 10;

/// What some processes do with sockets. Connections among themselves do not count.
#[derive(Debug, Default)]
pub(crate) struct Sockets {
    /// They hold a TCP or UDP socket that waits for clients.
    pub listen: bool,
    /// They hold a connection that was accepted.
    pub have_clients: bool,
    /// One of those has had a request lately.
    pub are_asked: bool,
    /// The names of the Unix sockets that they serve.
    pub names: Vec<PathBuf>,
}

/// The sockets of one network namespace.
struct Tables {
    tcp: Vec<TcpNetEntry>,
    udp: Vec<UdpNetEntry>,
    unix: Vec<UnixNetEntry>,
}

/// Reads the kernel's tables when they are first needed, and keeps them. That takes milliseconds.
#[derive(Default)]
pub(crate) struct Network {
    tables: BTreeMap<Option<PathBuf>, Tables>,
    silences: Option<BTreeMap<u64, Duration>>,
}

/// For each connection in our own namespace, by inode: the time since it last received data.
fn silences(family: u8, socket_id: SocketId) -> io::Result<BTreeMap<u64, Duration>> {
    let (kind, flags) = (SocketType::DGRAM, SocketFlags::CLOEXEC);
    let socket = net::socket_with(AddressFamily::NETLINK, kind, flags, Some(netlink::SOCK_DIAG))?;
    let (extensions, states) = (ExtensionFlags::INFO, StateFlags::ESTABLISHED);
    let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
    let mut request = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let (mut buffer, mut found) = (vec![0; LONGEST_PART], BTreeMap::new());
    request.serialize(&mut buffer[..request.buffer_len()]);
    net::send(&socket, &buffer[..request.buffer_len()], SendFlags::empty())?;
    loop {
        let (length, _) = net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get(message.header.length as usize..).unwrap_or_default();
            let NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(one)) = message.payload
            else {
                return Ok(found);
            };
            for nla in &one.nlas {
                if let Nla::TcpInfo(info) = nla {
                    let silence = Duration::from_millis(info.last_data_recv.into());
                    found.insert(one.header.inode.into(), silence);
                }
            }
        }
    }
}

fn inode(file: &Path) -> Option<u64> {
    file.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

/// The PID and the uid at the other end of a Unix socket. It has no PID for us if it is outside our namespace.
pub fn peer_of(socket: &impl AsRawFd) -> io::Result<(Option<i32>, u32)> {
    let peer = getsockopt(socket.as_raw_fd(), sockopt::PeerCredentials)?;
    Ok((Some(peer.pid()).filter(|pid| *pid != 0), peer.uid()))
}

/// An IPv4 client of an IPv6 socket has an address of each kind.
fn plain(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

impl Network {
    /// `files` are the open files of processes that are all in the network namespace of `pid`.
    pub fn sockets(&mut self, procs: &Procs, pid: i32, files: &[PathBuf]) -> Sockets {
        let inodes: BTreeSet<u64> = files.iter().filter_map(|file| inode(file)).collect();
        let dir = procs.root().join(pid.to_string());
        let process = procfs::process::Process::new_with_root(dir.clone());
        let Some(process) = process.ok().filter(|_| !inodes.is_empty()) else {
            return Sockets::default();
        };
        let read = || Tables {
            tcp: [process.tcp(), process.tcp6()].into_iter().flatten().flatten().collect(),
            udp: [process.udp(), process.udp6()].into_iter().flatten().flatten().collect(),
            unix: process.unix().unwrap_or_default(),
        };
        let Tables { tcp, udp, unix } =
            self.tables.entry(dir.join("ns/net").read_link().ok()).or_insert_with(read);
        let listens = |socket: &&TcpNetEntry| socket.state == TcpState::Listen;
        let ports: BTreeSet<u16> =
            tcp.iter().filter(listens).map(|s| s.local_address.port()).collect();
        let theirs = || tcp.iter().filter(|socket| inodes.contains(&socket.inode));
        let own_ends: BTreeSet<SocketAddr> = theirs().map(|s| plain(s.local_address)).collect();
        let is_accepted = |socket: &&TcpNetEntry| {
            socket.state == TcpState::Established
                && ports.contains(&socket.local_address.port())
                && !own_ends.contains(&plain(socket.remote_address))
        };
        let mut is_asked = |socket: &TcpNetEntry| {
            let both = || {
                let families = [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())];
                families
                    .into_iter()
                    .flat_map(|(family, id)| silences(family, id))
                    .flatten()
                    .collect()
            };
            // The kernel tells no times for another namespace. A client from outside it may be asking.
            let is_remote = !plain(socket.remote_address).ip().is_loopback();
            let silence = self.silences.get_or_insert_with(both).get(&socket.inode);
            socket.rx_queue > 0 || silence.map_or(is_remote, |silence| *silence < LATELY)
        };
        // An accepted connection has its listener's name, while a client may have one of its own, as sd-bus gives
        // each. The kernel keeps no times for it, so it is taken to be in use.
        let waiting = unix.iter().filter(|socket| socket.state == UnixState::UNCONNECTED);
        let listeners: BTreeSet<&PathBuf> = waiting.flat_map(|socket| &socket.path).collect();
        let is_served = |socket: &&UnixNetEntry| {
            let takes_datagrams = i32::from(socket.socket_type) == libc::SOCK_DGRAM;
            socket.path.as_ref().is_some_and(|name| takes_datagrams || listeners.contains(name))
        };
        let served = || unix.iter().filter(|it| inodes.contains(&it.inode)).filter(is_served);
        let names: Vec<PathBuf> = served().filter_map(|socket| socket.path.clone()).collect();
        let open = || {
            udp.iter().filter(|socket| {
                inodes.contains(&socket.inode) && socket.remote_address.port() == 0
            })
        };
        Sockets {
            listen: theirs().any(|socket| listens(&socket)) || open().next().is_some(),
            have_clients: !names.is_empty() || theirs().any(|socket| is_accepted(&socket)),
            are_asked: served().any(|socket| socket.state == UnixState::CONNECTED)
                || open().any(|socket| socket.rx_queue > 0)
                || theirs().filter(is_accepted).any(&mut is_asked),
            names,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::RawFd;
    use std::os::unix::net::UnixListener;

    use rustix::net::SocketAddrUnix;

    use super::*;

    #[test]
    fn a_unix_client_with_a_name_is_no_server_and_the_end_that_accepted_it_is() {
        let dir = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(dir.path().join("bus")).unwrap();
        let client = net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
        let name = format!("{:x}/bus/python3/system", std::process::id());
        net::bind(&client, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()).unwrap();
        net::connect(&client, &SocketAddrUnix::new(dir.path().join("bus")).unwrap()).unwrap();
        let accepted = listener.accept().unwrap().0;
        let seen = |fd: RawFd| {
            let file = std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap();
            let procs = Procs::new("/proc".as_ref());
            let found = Network::default().sockets(&procs, std::process::id() as i32, &[file]);
            (found.have_clients, found.are_asked)
        };
        assert_eq!(
            [client.as_raw_fd(), accepted.as_raw_fd(), listener.as_raw_fd()].map(seen),
            [(false, false), (true, true), (true, false)]
        );
    }
}
