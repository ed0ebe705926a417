//! Reads which CPUs share a core, and which cores share their last-level cache.

use std::path::Path;

use types::{Core, CpuSet, Topology};

use super::procs::text;

fn list(path: impl AsRef<Path>) -> Option<CpuSet> {
    text(path)?.parse().ok()
}

/// One of the kernel's lists of CPUs, such as `online`.
pub(crate) fn cpus(sys_root: &Path, which: &str) -> CpuSet {
    list(sys_root.join("devices/system/cpu").join(which)).unwrap_or_default()
}

/// The directory of a CPU's last-level cache.
pub(crate) fn last_cache(sys_root: &Path, cpu: u32) -> Option<std::path::PathBuf> {
    let indices =
        (0..).map(|index| sys_root.join(format!("devices/system/cpu/cpu{cpu}/cache/index{index}")));
    indices.take_while(|dir| dir.exists()).last()
}

/// The id that resctrl has for that cache.
pub(crate) fn cache_id(sys_root: &Path, cpu: u32) -> Option<u32> {
    text(last_cache(sys_root, cpu)?.join("id"))?.trim().parse().ok()
}

/// The machine's cores and caches. Siblings are read for each core, since any of them may be offline.
pub fn read(sys_root: &Path) -> Topology {
    let (mut left, mut topology) = (cpus(sys_root, "online"), Topology::default());
    let node_dir = sys_root.join("devices/system/node");
    let with_cpus = |node| Some((node, list(node_dir.join(format!("node{node}/cpulist")))?));
    let nodes: Vec<(u32, CpuSet)> =
        list(node_dir.join("has_cpu")).unwrap_or_default().iter().filter_map(with_cpus).collect();
    while let Some(cpu) = { left.iter().next() } {
        let dir = sys_root.join(format!("devices/system/cpu/cpu{cpu}/topology"));
        let mut siblings = list(dir.join("thread_siblings_list")).unwrap_or_default().and(&left);
        siblings.extend([cpu]);
        left = left.without(&siblings);
        // A cache's id is not unique across levels or always there; its first CPU is both.
        let sharers = last_cache(sys_root, cpu).and_then(|dir| list(dir.join("shared_cpu_list")));
        let mut core =
            Core::new(siblings, sharers.and_then(|cpus| cpus.iter().next()).unwrap_or(0));
        core.node = nodes.iter().find(|(_, cpus)| cpus.contains(cpu)).map_or(0, |(node, _)| *node);
        topology.cores.push(core);
    }
    topology
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_stay_disjoint_with_gaps_and_an_offline_sibling() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join("devices/system/cpu").join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        };
        for (cpu, siblings, cache) in [
            (0, "0,4", "0-1,4-5"),
            (4, "0,4", "0-1,4-5"),
            (2, "2,6", "2-3,6-7"),
            (3, "3", "2-3"),
            (7, "3,7", "2-3,7"),
        ] {
            write(&format!("cpu{cpu}/topology/thread_siblings_list"), siblings);
            write(&format!("cpu{cpu}/cache/index0/shared_cpu_list"), siblings);
            write(&format!("cpu{cpu}/cache/index1/shared_cpu_list"), cache);
        }
        for (online, cores) in [("0,2", "0@0 2@2"), ("0,2-4", "0,4@0 2@2 3@2"), ("3,7", "3@2 7@2")]
        {
            write("online", online);
            let found = read(root.path())
                .cores
                .into_iter()
                .map(|core| format!("{}@{}", core.cpus, core.cache));
            assert_eq!(found.collect::<Vec<_>>().join(" "), cores);
        }
    }
}
