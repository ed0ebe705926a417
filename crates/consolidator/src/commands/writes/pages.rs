//! Finds the pages that a process has written without any counter: by the kernel's soft-dirty
//! bits, or else by comparing each page with what it held before.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;

use anyhow::{Context, bail};
use api::base::proc_root;
use procfs::process::{
    MMPermissions, MemoryMap, MemoryPageFlags, PageInfo, Process, SwapPageFlags, VmFlags,
};

/// The pages of a mapping that are looked up at once.
const BATCH: u64 = 1 << 16;

fn is_soft_dirty(page: &PageInfo) -> bool {
    match page {
        PageInfo::MemoryPage(flags) => {
            flags.contains(MemoryPageFlags::PRESENT | MemoryPageFlags::SOFT_DIRTY)
        }
        PageInfo::SwapPage(flags) => flags.contains(SwapPageFlags::SOFT_DIRTY),
    }
}

fn is_present(page: &PageInfo) -> bool {
    matches!(page, PageInfo::MemoryPage(flags) if flags.contains(MemoryPageFlags::PRESENT))
}

/// Reading a device's memory could act on the device.
fn may_be_written(map: &MemoryMap) -> bool {
    map.perms.contains(MMPermissions::WRITE)
        && !map.extension.vm_flags.intersects(VmFlags::IO | VmFlags::PF)
        && map.extension.map.get("Rss") != Some(&0)
}

/// The addresses of the writable pages that pass `test`.
fn pages(process: &Process, test: fn(&PageInfo) -> bool) -> anyhow::Result<Vec<u64>> {
    let (mut pagemap, size, mut found) = (process.pagemap()?, procfs::page_size(), Vec::new());
    for map in process.smaps()?.iter().filter(|map| may_be_written(map)) {
        let end = map.address.1 / size;
        for first in (map.address.0 / size..end).step_by(BATCH as usize) {
            let batch = pagemap.get_range_info(first as usize..end.min(first + BATCH) as usize)?;
            found
                .extend((first..).zip(batch).filter(|(_, page)| test(page)).map(|(n, _)| n * size));
        }
    }
    Ok(found)
}

pub enum Pages {
    SoftDirty,
    Compare { hasher: RandomState, digests: HashMap<u64, u64> },
}

impl Pages {
    pub fn by_soft_dirty(process: &Process) -> anyhow::Result<Self> {
        // The kernel accepts the request to clear them even if it keeps none.
        if pages(&Process::myself()?, is_soft_dirty)?.is_empty() {
            bail!("this kernel lacks CONFIG_MEM_SOFT_DIRTY");
        }
        Self::SoftDirty.begun(process)
    }

    pub fn by_comparing(process: &Process) -> anyhow::Result<Self> {
        Self::Compare { hasher: RandomState::new(), digests: HashMap::new() }.begun(process)
    }

    fn begun(mut self, process: &Process) -> anyhow::Result<Self> {
        self.take(process).map(|_| self)
    }

    /// The pages written since the last call.
    pub fn take(&mut self, process: &Process) -> anyhow::Result<Vec<u64>> {
        let Self::Compare { hasher, digests } = self else {
            let written = pages(process, is_soft_dirty)?;
            std::fs::write(proc_root().join(format!("{}/clear_refs", process.pid)), "4")?;
            return Ok(written);
        };
        // An open file would stay with the old memory if the process began a new program.
        let memory = process.mem().context("cannot read its memory")?;
        let mut page = vec![0; procfs::page_size() as usize];
        let (blank, mut written) = (hasher.hash_one(&page), Vec::new());
        for address in pages(process, is_present)? {
            if memory.read_exact_at(&mut page, address).is_ok() {
                let digest = hasher.hash_one(&page);
                if digests.insert(address, digest).unwrap_or(blank) != digest {
                    written.push(address);
                }
            }
        }
        Ok(written)
    }
}
