//! Turns a process's code addresses into places that hold for every process with the same file.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use procfs::process::{MMPermissions, MMapPath, Process};
use types::Place;

/// One process's executable mappings, by start address.
#[derive(Clone, Debug, Default)]
pub(crate) struct Maps(BTreeMap<u64, Mapping>);

#[derive(Clone, Debug)]
struct Mapping {
    end: u64,
    offset: u64,
    place: Place,
    name: Arc<[u8]>,
}

impl Maps {
    /// Empty if the process has gone, or hides its mappings.
    pub fn read(proc_root: &Path, pid: u32) -> Self {
        let mut maps = Self::default();
        let listed = Process::new_with_root(proc_root.join(pid.to_string())).and_then(|p| p.maps());
        for map in listed.iter().flatten().filter(|m| m.perms.contains(MMPermissions::EXECUTE)) {
            let name = match &map.pathname {
                MMapPath::Path(path) => path.as_os_str().as_bytes(),
                MMapPath::Vdso => b"[vdso]",
                _ => b"//anon",
            };
            maps.insert(map.address.0, map.address.1, map.offset, name);
        }
        maps
    }

    /// Notes a mapping, named as perf names it.
    pub fn insert(&mut self, start: u64, end: u64, offset: u64, name: &[u8]) {
        self.0.retain(|&other, mapping| mapping.end <= start || end <= other);
        // A JIT's code has no file. Its address is the only thing about it that stays put.
        let offset = if name == b"//anon" { start } else { offset };
        self.0
            .insert(start, Mapping { end, offset, place: Place::new(name, 0), name: name.into() });
    }

    /// The name of the mapping that an address is in.
    pub fn name(&self, address: u64) -> Option<Arc<[u8]>> {
        Some(self.0.range(..=address).next_back()?.1.name.clone())
    }

    pub fn place(&self, address: u64) -> Option<Place> {
        let (start, mapping) = self.0.range(..=address).next_back()?;
        (address < mapping.end).then(|| mapping.place.at(address - start + mapping.offset))
    }
}
