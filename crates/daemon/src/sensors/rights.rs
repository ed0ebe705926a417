//! Keeps a root daemon from reaching, on an ordinary user's word, what that user could not reach.
//! The service may not change its uid, so the permissions are worked out here.

use std::fs::{self, File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use api::base::proc_root;
use procfs::process::Process;

// An access list is a header of 4 bytes, and then entries of 8: a tag, permissions and an id.
const NAMED_USER: u8 = 0x02;
const OWNING_GROUP: u8 = 0x04;
const NAMED_GROUP: u8 = 0x08;
const LONGEST_LIST: usize = 4096;

#[derive(Clone)]
pub struct Rights {
    uid: u32,
    gids: Vec<u32>,
}

impl Rights {
    /// A user's, with the groups of the first of these processes that is theirs.
    pub fn of(uid: u32, pids: impl IntoIterator<Item = i32>) -> Self {
        let mut statuses = pids.into_iter().filter_map(|pid| Process::new(pid).ok()?.status().ok());
        let theirs = statuses.find(|status| status.ruid == uid);
        let gids = theirs.map(|status| [status.groups, vec![status.rgid]].concat());
        Self { uid, gids: gids.unwrap_or_default() }
    }

    fn may_enter(&self, path: &Path, dir: &Metadata) -> bool {
        let [by_owner, by_group, by_other] = [0o100, 0o010, 0o001].map(|bit| dir.mode() & bit != 0);
        if dir.uid() == self.uid {
            return by_owner;
        }
        let mut list = [0; LONGEST_LIST];
        let length = rustix::fs::getxattr(path, "system.posix_acl_access", &mut list).unwrap_or(0);
        let Some(entries) = list[..length].get(4..) else {
            return if self.gids.contains(&dir.gid()) { by_group } else { by_other };
        };
        let grants = |tag: u8, is_theirs: &dyn Fn(u32) -> bool| {
            let entries = entries.as_chunks::<8>().0.iter();
            let theirs = entries
                .filter(|e| e[0] == tag && is_theirs(u32::from_le_bytes([e[4], e[5], e[6], e[7]])));
            theirs.map(|entry| entry[2] & 1 == 1).max()
        };
        let as_member = grants(NAMED_GROUP, &|gid| self.gids.contains(&gid))
            .max(grants(OWNING_GROUP, &|_| self.gids.contains(&dir.gid())));
        // With a list, the group's bits are the most that any of these entries may grant.
        let listed = grants(NAMED_USER, &|uid| uid == self.uid).or(as_member);
        listed.map_or(by_other, |granted| granted && by_group)
    }

    /// The outermost directory on the way to `path` that they may not enter, if there is one.
    pub fn barrier(&self, path: &Path) -> Option<PathBuf> {
        let is_shut = |dir: &&Path| fs::metadata(dir).is_ok_and(|m| !self.may_enter(dir, &m));
        path.ancestors().skip(1).filter(is_shut).last().map(PathBuf::from)
    }
}

/// Takes hold of a file without opening it: opening a FIFO blocks, and opening a device acts. For an
/// ordinary user it must be theirs, and within their reach. Also returns a path that opens that very
/// file, for as long as it is held.
pub fn locate(path: &Path, user: Option<&Rights>) -> Option<(File, PathBuf)> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    let same = proc_root().join(format!("self/fd/{}", place.as_raw_fd()));
    if let Some(user) = user {
        let (owner, real) = (place.metadata().ok()?.uid(), fs::read_link(&same).ok()?);
        let is_open =
            user.barrier(&real).is_none() && (real == path || user.barrier(path).is_none());
        (owner == user.uid && is_open).then_some(())?;
    }
    Some((place, same))
}
