//! Who is asking, by the kernel's word, and how much one user may ask.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Instant;

use crate::groups::registry::is_owner;
use tokio::net::UnixStream;

/// Each `run` and `exec` keeps a connection for as long as its jobs last. Root and the daemon's
/// own user may have this many, and so may all other users together.
const MOST_CONNECTIONS: usize = 2048;
const CONNECTIONS_PER_USER: usize = 256;
/// For each other user: requests and connections a second, and how many may be saved up.
const RATE: f64 = 200.0;
const BURST: f64 = 2000.0;
/// Supplementary groups past this many are not looked at, and then none is.
const MOST_GROUPS: usize = 1024;

/// The process that connected, as it was then.
#[derive(Clone, Debug)]
pub struct Peer {
    pub uid: u32,
    gids: Vec<u32>,
}

impl Peer {
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let credentials = stream.peer_cred()?;
        let mut gids = vec![0; MOST_GROUPS];
        let mut bytes = size_of_val(&gids[..]) as libc::socklen_t;
        // SAFETY: the kernel writes at most `bytes` bytes into `gids`, which has that many.
        let status = unsafe {
            let (fd, into) = (stream.as_raw_fd(), gids.as_mut_ptr().cast());
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, into, &raw mut bytes)
        };
        gids.truncate(if status == 0 { bytes as usize / size_of::<u32>() } else { 0 });
        gids.push(credentials.gid());
        gids.shrink_to_fit();
        Ok(Self { uid: credentials.uid(), gids })
    }

    /// Its uid if it is an ordinary user. `None` for an operator, who may do everything.
    pub fn user(&self, admin_gid: Option<u32>) -> Option<u32> {
        let admin = is_owner(self.uid) || admin_gid.is_some_and(|gid| self.gids.contains(&gid));
        (!admin).then_some(self.uid)
    }
}

struct Account {
    connections: usize,
    credit: f64,
    at: Instant,
}

impl Account {
    fn credit_now(&self) -> f64 {
        (self.credit + RATE * self.at.elapsed().as_secs_f64()).min(BURST)
    }
}

/// Counts connections and requests. An error is the cause, to be sent to the peer.
#[derive(Default)]
pub struct Quotas {
    owners: usize,
    users: HashMap<u32, Account>,
}

impl Quotas {
    pub fn request(&mut self, peer: &Peer) -> Result<(), String> {
        if is_owner(peer.uid) {
            return Ok(());
        }
        let fresh = Account { connections: 0, credit: BURST, at: Instant::now() };
        let account = self.users.entry(peer.uid).or_insert(fresh);
        let credit = account.credit_now();
        if credit < 1.0 {
            return Err(format!("one user may make at most {RATE} requests a second"));
        }
        (account.credit, account.at) = (credit - 1.0, Instant::now());
        Ok(())
    }

    /// On success, [`Self::disconnect`] must follow.
    pub fn connect(&mut self, peer: &Peer) -> Result<(), String> {
        self.users.retain(|_, account| account.connections > 0 || account.credit_now() < BURST);
        self.request(peer)?;
        let others: usize = self.users.values().map(|account| account.connections).sum();
        let (count, all) = match self.users.get_mut(&peer.uid) {
            Some(Account { connections: CONNECTIONS_PER_USER.., .. }) => {
                return Err(format!(
                    "one user may have at most {CONNECTIONS_PER_USER} connections"
                ));
            }
            Some(account) => (&mut account.connections, others),
            None => {
                let all = self.owners;
                (&mut self.owners, all)
            }
        };
        if all >= MOST_CONNECTIONS {
            return Err(format!("the daemon takes at most {MOST_CONNECTIONS} connections"));
        }
        *count += 1;
        Ok(())
    }

    pub fn disconnect(&mut self, peer: &Peer) {
        match self.users.get_mut(&peer.uid) {
            Some(account) => account.connections -= 1,
            None => self.owners -= 1,
        }
    }
}
