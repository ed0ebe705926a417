//! Follows forks and execs through the kernel's process connector, which misses no child however soon its
//! parent exits. It needs the first PID and network namespaces, and on most kernels root.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use types::GroupId;

// From <linux/connector.h> and <linux/cn_proc.h>. Offsets are in 32-bit words from the start of
// a message: four of `nlmsghdr`, five of `cn_msg`, then `proc_event`.
const CN_PROC: u32 = 1;
const LISTEN: u32 = 1;
const WHAT: usize = 9;
const ACK: u32 = 0;
const ACK_ERROR: usize = 13;
const FORK: u32 = 1;
const EXEC: u32 = 2;
const EXEC_TGID: usize = 14;
const PARENT_TGID: usize = 14;
const CHILD_PID: usize = 15;
const CHILD_TGID: usize = 16;
/// A fork storm must not hold up a slot switch; what is left waits for the next call.
const MOST_EVENTS: usize = 4096;
/// Room for the events of a few seconds of a busy build.
const BUFFER: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct Forks {
    socket: OwnedFd,
    owners: HashMap<i32, GroupId>,
    /// The processes that have begun a new program, and their children. `None` while nobody wants
    /// them, and after some were missed.
    pub execs: Option<BTreeSet<i32>>,
}

/// What happened since the last look.
#[derive(Debug, Default)]
pub(crate) struct Births {
    /// New processes whose parents were followed.
    pub children: HashMap<i32, GroupId>,
    /// Events were lost, so procfs must be searched too.
    pub lost: bool,
}

impl Forks {
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let connector = Some(netlink::CONNECTOR);
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, connector)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, CN_PROC))?;
        net::sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER)
            .or_else(|_| net::sockopt::set_socket_recv_buffer_size(&socket, BUFFER))?;
        let halves = |first: u16| {
            let [a, b] = first.to_ne_bytes();
            u32::from_ne_bytes([a, b, 0, 0])
        };
        let done = halves(libc::NLMSG_DONE as u16);
        let request = [40, done, 0, 0, CN_PROC, CN_PROC, 0, 0, halves(4), LISTEN];
        net::send(&socket, request.map(u32::to_ne_bytes).as_flattened(), SendFlags::empty())?;
        // The kernel answers before `send` returns, or in another namespace not at all.
        let forks = Self { socket, owners: HashMap::new(), execs: None };
        while let Ok(words) = forks.receive() {
            if (words[WHAT], words[ACK_ERROR]) == (ACK, 0) {
                return Ok(forks);
            }
        }
        Err(io::Error::other("the kernel sends no process events to this user or namespace"))
    }

    fn receive(&self) -> Result<[u32; 20], Errno> {
        let mut words = [[0; 4]; 20];
        net::recv(&self.socket, words.as_flattened_mut(), RecvFlags::empty())?;
        Ok(words.map(u32::from_ne_bytes))
    }

    pub fn follow(&mut self, pid: i32, id: GroupId) {
        self.owners.insert(pid, id);
    }

    /// Reads the waiting events, then stops following old processes that fail `is_member`.
    pub fn drain(&mut self, is_member: impl Fn(i32, GroupId) -> bool) -> Births {
        let mut births = Births::default();
        for events in 0..MOST_EVENTS {
            let words = match self.receive() {
                Ok(words) if words[WHAT] == FORK && words[CHILD_PID] == words[CHILD_TGID] => words,
                Ok(words) if words[WHAT] == EXEC => {
                    self.execs.iter_mut().for_each(|execs| execs.extend([words[EXEC_TGID] as i32]));
                    continue;
                }
                Ok(_) => continue,
                Err(Errno::NOBUFS) => {
                    // Any PID may have been reused unseen.
                    self.owners.clear();
                    self.execs = None;
                    births = Births { children: HashMap::new(), lost: true };
                    continue;
                }
                Err(_) if events == 0 => break,
                Err(_) => {
                    self.owners.retain(|pid, id| {
                        births.children.contains_key(pid) || is_member(*pid, *id)
                    });
                    break;
                }
            };
            let (parent, child) = (words[PARENT_TGID] as i32, words[CHILD_PID] as i32);
            if let Some(execs) = self.execs.as_mut().filter(|execs| execs.contains(&parent)) {
                execs.insert(child);
            }
            let owner = self.owners.get(&parent).copied();
            for known in [&mut self.owners, &mut births.children] {
                match owner {
                    Some(id) => known.insert(child, id),
                    None => known.remove(&child),
                };
            }
        }
        births
    }
}
