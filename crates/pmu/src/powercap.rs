//! RAPL through the kernel's powercap files: packages plus DRAM, each counted once.

use std::path::{Path, PathBuf};
use std::{fs, io};

use engine::Joules;

use crate::EnergyError;

#[derive(Debug)]
struct Zone {
    counter: PathBuf,
    /// `package-0` for `package-0-die-1`: the zones that may mirror each other share it.
    socket: String,
    dram: bool,
    range: u64,
    last: u64,
}

#[derive(Debug)]
pub(crate) struct Powercap(Vec<Zone>);

pub(crate) fn read<T: std::str::FromStr>(path: &Path) -> Result<T, EnergyError> {
    let value = fs::read_to_string(path)
        .and_then(|text| text.trim().parse().map_err(|_| io::ErrorKind::InvalidData.into()));
    value.map_err(|error| EnergyError::Unreadable(path.into(), error))
}

impl Powercap {
    pub fn open(sys_root: &Path) -> Result<Self, EnergyError> {
        let class = sys_root.join("class/powercap");
        let entries = fs::read_dir(&class).map_err(|_| EnergyError::Absent)?.flatten();
        // `intel-rapl-mmio:` zones measure the same packages again.
        let ids = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let mut ids: Vec<String> = ids.filter(|id| id.starts_with("intel-rapl:")).collect();
        ids.sort();
        let mut zones: Vec<Zone> = Vec::new();
        for id in ids {
            let top = id.split(':').take(2).collect::<Vec<_>>().join(":");
            let package: String = read(&class.join(&top).join("name"))?;
            let dram = read::<String>(&class.join(&id).join("name"))? == "dram";
            // Cores and uncore are inside their package; psys overlaps everything.
            if !(dram || (id == top && package.starts_with("package-"))) {
                continue;
            }
            let counter = class.join(&id).join("energy_uj");
            let zone = Zone {
                socket: package.split("-die-").next().unwrap_or_default().to_owned(),
                dram,
                range: read(&class.join(&id).join("max_energy_range_uj"))?,
                last: read(&counter)?,
                counter,
            };
            if !zones.iter().any(|other| zone.mirrors(other)) {
                zones.push(zone);
            }
        }
        if zones.is_empty() { Err(EnergyError::Absent) } else { Ok(Self(zones)) }
    }

    pub fn take(&mut self) -> Result<Joules, EnergyError> {
        let mut microjoules = 0;
        for zone in &mut self.0 {
            let now: u64 = read(&zone.counter)?;
            let wrapped = || (now + zone.range).saturating_sub(zone.last);
            microjoules += now.checked_sub(zone.last).unwrap_or_else(wrapped);
            zone.last = now;
        }
        Ok(Joules(microjoules as f64 / 1e6))
    }
}

impl Zone {
    /// Multi-die AMD parts show one socket's counter as each die's. The counter may tick between
    /// two reads, so this one must lie between two readings of the other.
    fn mirrors(&self, other: &Self) -> bool {
        (&self.socket, self.dram) == (&other.socket, other.dram)
            && read(&other.counter).is_ok_and(|after| (other.last..=after).contains(&self.last))
    }
}
