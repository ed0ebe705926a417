//! RAPL through the kernel's powercap files: each zone once.

use std::path::{Path, PathBuf};
use std::{fs, io};

use types::Joules;

use crate::domain::{Domain, EnergyError};

#[derive(Debug)]
struct Zone {
    counter: PathBuf,
    name: String,
    /// Its name without the die's number: the zones that may mirror each other share it.
    socket: String,
    in_total: bool,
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
    /// With `all`, the zones that are not in the total too.
    pub fn open(sys_root: &Path, all: bool) -> Result<Self, EnergyError> {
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
            let own: String = read(&class.join(&id).join("name"))?;
            let (in_total, part) =
                (own == "dram" || own.starts_with("package-"), format!("/{own}"));
            let part = if id == top { "" } else { &part };
            if !(all || in_total) {
                continue;
            }
            let counter = class.join(&id).join("energy_uj");
            let zone = Zone {
                name: format!("{package}{part}"),
                socket: format!("{}{part}", package.split("-die-").next().unwrap_or_default()),
                in_total,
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

    pub fn take(&mut self) -> Result<Vec<Domain>, EnergyError> {
        let mut domains = Vec::new();
        for zone in &mut self.0 {
            let now: u64 = read(&zone.counter)?;
            let wrapped = || (now + zone.range).saturating_sub(zone.last);
            let joules = Joules(now.checked_sub(zone.last).unwrap_or_else(wrapped) as f64 / 1e6);
            domains.push(Domain { name: zone.name.clone(), joules, in_total: zone.in_total });
            zone.last = now;
        }
        Ok(domains)
    }
}

impl Zone {
    /// Multi-die AMD parts show one socket's counter as each die's. The counter may tick between
    /// two reads, so this one must lie between two readings of the other.
    fn mirrors(&self, other: &Self) -> bool {
        self.socket == other.socket
            && read(&other.counter).is_ok_and(|after| (other.last..=after).contains(&self.last))
    }
}
