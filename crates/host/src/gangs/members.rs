//! Tells which processes belong to one gang: the ranks of one launch, and siblings that share writable memory.

use std::collections::{BTreeMap, BTreeSet};

use crate::procfs::process::Identity;
use crate::procfs::procs::Procs;
use crate::procfs::program::LAUNCHERS;

/// A semaphore is shared memory too, but those who wait for one sleep. The workers of a pool share some.
const SEMAPHORE: &str = "/dev/shm/sem.";

/// Something that the members of a gang have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Bond {
    Launcher(i32),
    /// Their parent, and the device and inode of the memory.
    Memory(i32, String, String),
}

/// What is known of a process's place among others.
#[derive(Clone, Debug)]
pub(crate) struct GangMembers {
    pub who: Identity,
    pub user: u32,
    /// Itself, its parent, and so on.
    pub lineage: Vec<i32>,
    /// How many ranks its launch has, and how many of them are on this machine.
    pub ranks: Option<(usize, usize)>,
    pub opts_out: bool,
    ties: BTreeSet<Bond>,
}

fn shared_memory(maps: &str) -> impl Iterator<Item = (String, String)> + '_ {
    maps.lines().filter_map(|line| {
        let mut fields = line.split_ascii_whitespace().skip(1);
        fields.next().filter(|rights| rights.starts_with("rw") && rights.ends_with('s'))?;
        let (device, inode, path) = (fields.nth(1)?, fields.next()?, fields.next()?);
        // The kernel's own objects, such as a ring of io_uring, may all have one inode.
        let is_memory = path.starts_with('/') && !path.starts_with(SEMAPHORE);
        is_memory.then(|| (device.into(), inode.into()))
    })
}

impl GangMembers {
    /// `None` if it has ended, or is a kernel thread.
    pub fn read(procs: &Procs, pid: i32) -> Option<Self> {
        let stat = procs.stat(pid).filter(|stat| stat.flags & libc::PF_KTHREAD as u32 == 0)?;
        let (user, environment) = (procs.status(pid)?.real_uid, procs.environment(pid));
        let above: Vec<i32> = procs.ancestors(pid).map(|stat| stat.pid).collect();
        let maps = procs.file(pid, "maps").unwrap_or_default();
        let memory =
            shared_memory(&maps).map(|(device, inode)| Bond::Memory(stat.ppid, device, inode));
        let mut ties: BTreeSet<Bond> = memory.collect();
        let count = |name: &str| environment.get(name)?.parse::<usize>().ok();
        let launch =
            LAUNCHERS.iter().find_map(|(all, here)| Some((*all, count(all)?, count(here))));
        let ranks = launch.filter(|(_, all, _)| *all > 1).map(|(variable, all, here)| {
            // A rank may be a script that starts the program.
            let mut launchers =
                above.iter().filter(|up| !procs.environment(**up).contains_key(variable));
            let launcher = launchers.next().copied().unwrap_or(1);
            ties.insert(Bond::Launcher(launcher));
            (all, here.unwrap_or_else(|| procs.children(launcher).len()))
        });
        Some(Self {
            who: Identity { pid, start: stat.starttime },
            user,
            lineage: [pid].into_iter().chain(above).chain([1]).collect(),
            ranks,
            opts_out: environment
                .get("CONSOLIDATOR")
                .is_some_and(|value| value.trim().eq_ignore_ascii_case("off")),
            ties,
        })
    }
}

/// Divides processes into those that belong together. Each set is in the order of its PIDs.
pub(crate) fn cluster<'a>(
    all: impl IntoIterator<Item = &'a GangMembers>,
) -> Vec<Vec<&'a GangMembers>> {
    let (mut clusters, mut homes) =
        (Vec::<Vec<&GangMembers>>::new(), BTreeMap::<(u32, &Bond), usize>::new());
    for gang_members in all {
        let met: BTreeSet<usize> = gang_members
            .ties
            .iter()
            .filter_map(|tie| homes.get(&(gang_members.user, tie)).copied())
            .collect();
        let mut joined: Vec<&GangMembers> =
            met.into_iter().flat_map(|at| std::mem::take(&mut clusters[at])).collect();
        joined.push(gang_members);
        joined.sort_by_key(|gang_members| gang_members.who);
        let ties = joined
            .iter()
            .flat_map(|gang_members| gang_members.ties.iter().map(|tie| (gang_members.user, tie)));
        homes.extend(ties.map(|tie| (tie, clusters.len())));
        clusters.push(joined);
    }
    clusters.retain(|cluster| !cluster.is_empty());
    clusters
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writable_shared_memory_ties_and_no_semaphore() {
        let maps = "7f00-7f01 rw-s 00000000 00:19 11   /dev/shm/vader_segment.0\n\
                    7f01-7f02 rw-s 00000000 00:19 12   /dev/shm/sem.Xa3 (deleted)\n\
                    7f02-7f03 r--s 00000000 fe:00 13   /usr/lib/gconv/gconv-modules.cache\n\
                    7f03-7f04 rw-p 00000000 fe:00 14   /usr/lib/libc.so.6\n\
                    7f04-7f05 rw-s 00000000 00:0e 15   anon_inode:[io_uring]\n\
                    7f05-7f06 rw-s 00000000 00:01 16   /dev/zero (deleted)\n";
        assert_eq!(Vec::from_iter(shared_memory(maps).map(|(_, inode)| inode)), ["11", "16"]);
    }

    #[test]
    fn ties_join_through_others_and_never_across_users() {
        let gang_members = |pid, user, ties: &[i32]| GangMembers {
            who: Identity { pid, start: 0 },
            user,
            lineage: Vec::new(),
            ranks: None,
            opts_out: false,
            ties: ties.iter().copied().map(Bond::Launcher).collect(),
        };
        let all = [
            gang_members(1, 7, &[10]),
            gang_members(2, 7, &[20]),
            gang_members(3, 8, &[10]),
            gang_members(4, 7, &[10, 20]),
            gang_members(5, 7, &[]),
        ];
        let pids = |cluster: &Vec<&GangMembers>| {
            cluster.iter().map(|gang_members| gang_members.who.pid).collect::<Vec<_>>()
        };
        assert_eq!(
            Vec::from_iter(cluster(&all).iter().map(pids)),
            [vec![3], vec![1, 2, 4], vec![5]]
        );
    }
}
