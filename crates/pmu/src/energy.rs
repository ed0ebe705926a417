//! The machine's energy use: from perf's `power` PMU, else from powercap.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use perf_event_open::config::{Cpu, Opts, Proc};
use perf_event_open::count::Counter;
use perf_event_open::event::dp::DynamicPmu;
use types::{CpuSet, Joules};

use crate::domain::{Domain, EnergyError};
use crate::powercap::{Powercap, read};

/// RAPL counters tick about every millisecond. One that stands still for this long is a dummy.
const SETTLE: Duration = Duration::from_millis(20);

/// perf's events, what powercap calls each, and whether it is in the total.
const PERF_DOMAINS: [(&str, &str, bool); 5] = [
    ("energy-pkg", "", true),
    ("energy-ram", "/dram", true),
    ("energy-cores", "/core", false),
    ("energy-gpu", "/uncore", false),
    ("energy-psys", "psys", false),
];

struct PerfEvent {
    name: String,
    in_total: bool,
    counter: Counter,
    joules_per_count: f64,
    last: u64,
}

enum Source {
    Perf(PathBuf, Vec<PerfEvent>),
    Powercap(Powercap),
}

/// Packages plus DRAM.
pub struct Energy(Source);

impl Energy {
    /// Opens the first source that works, and checks that it counts.
    pub fn open(sys_root: &Path) -> Result<Self, EnergyError> {
        Self::with(sys_root, false)
    }

    /// As [`Self::open`], but it also reads the domains that are not in the total.
    pub fn with_every_domain(sys_root: &Path) -> Result<Self, EnergyError> {
        Self::with(sys_root, true)
    }

    fn with(sys_root: &Path, all: bool) -> Result<Self, EnergyError> {
        let counting = |source| {
            let mut energy = Self(source);
            std::thread::sleep(SETTLE);
            energy.take().map(|_| energy)
        };
        open_perf(sys_root, all).and_then(counting).or_else(|first| {
            match Powercap::open(sys_root, all).map(Source::Powercap).and_then(counting) {
                Err(EnergyError::Absent) => Err(first),
                second => second,
            }
        })
    }

    /// `perf` or `powercap`.
    pub fn source(&self) -> &'static str {
        match self.0 {
            Source::Perf(..) => "perf",
            Source::Powercap(_) => "powercap",
        }
    }

    /// The energy used since the last call. Call it every few seconds, as powercap wraps.
    pub fn take(&mut self) -> Result<Joules, EnergyError> {
        let domains = self.take_domains()?.into_iter().filter(|domain| domain.in_total);
        let used = Joules(domains.map(|domain| domain.joules.0).sum());
        if used.0 > 0.0 { Ok(used) } else { Err(EnergyError::Constant) }
    }

    /// As [`Self::take`], for each domain.
    pub fn take_domains(&mut self) -> Result<Vec<Domain>, EnergyError> {
        let (pmu, events) = match &mut self.0 {
            Source::Powercap(zones) => return zones.take(),
            Source::Perf(pmu, events) => (pmu, events),
        };
        let take = |event: &mut PerfEvent| {
            let now =
                event.counter.stat().map_err(|e| EnergyError::Unreadable(pmu.clone(), e))?.count;
            let counted = now.wrapping_sub(std::mem::replace(&mut event.last, now));
            let joules = Joules(counted as f64 * event.joules_per_count);
            Ok(Domain { name: event.name.clone(), joules, in_total: event.in_total })
        };
        events.iter_mut().map(take).collect()
    }
}

fn open_perf(sys_root: &Path, all: bool) -> Result<Source, EnergyError> {
    let pmu = sys_root.join("bus/event_source/devices/power");
    let unreadable = |error| EnergyError::Unreadable(pmu.clone(), error);
    if !pmu.join("events/energy-pkg").exists() {
        return Err(EnergyError::Absent);
    }
    let mut events = Vec::new();
    for (event, domain, in_total) in PERF_DOMAINS {
        let name = &pmu.join("events").join(event);
        if !(name.exists() && (all || in_total)) {
            continue;
        }
        let encoding: String = read(name)?;
        let code =
            encoding.strip_prefix("event=0x").and_then(|hex| u64::from_str_radix(hex, 16).ok());
        let config = code.ok_or_else(|| unreadable(io::ErrorKind::InvalidData.into()))?;
        let event =
            DynamicPmu { ty: read(&pmu.join("type"))?, config, config1: 0, config2: 0, config3: 0 };
        let cpus = read::<CpuSet>(&pmu.join("cpumask"))?;
        // The mask names one CPU in each die. Some dies repeat their package's count and some have their
        // own, which only powercap's readings can tell.
        let package = |cpu| {
            read::<u32>(
                &sys_root.join(format!("devices/system/cpu/cpu{cpu}/topology/physical_package_id")),
            )
        };
        let packages: Vec<u32> = cpus.iter().flat_map(package).collect();
        if packages.len() > BTreeSet::from_iter(&packages).len() {
            return Err(unreadable(io::Error::other("it counts by die, and may repeat a package")));
        }
        // There is one psys, whichever package it is read on.
        for (package, cpu) in
            cpus.iter().enumerate().take(if domain == "psys" { 1 } else { usize::MAX })
        {
            let options = Opts { enable: true, ..Opts::default() };
            events.push(PerfEvent {
                name: if domain == "psys" {
                    domain.into()
                } else {
                    format!("package-{package}{domain}")
                },
                in_total,
                counter: Counter::new(&event, (Proc::ALL, Cpu(cpu)), options)
                    .map_err(unreadable)?,
                joules_per_count: read(&name.with_extension("scale"))?,
                last: 0,
            });
        }
    }
    Ok(Source::Perf(pmu, events))
}

#[cfg(test)]
mod tests {
    //! On sysfs trees composed from the kernel's documentation, but for the last test.

    use std::fs;

    use tempfile::TempDir;

    use super::*;

    fn write(root: &TempDir, file: &str, text: impl ToString) {
        let path = root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.to_string() + "\n").unwrap();
    }

    /// `(zone, name, first reading)`.
    fn tree(zones: &[(&str, &str, u64)]) -> TempDir {
        let root = TempDir::new().unwrap();
        for (id, name, energy) in zones {
            write(&root, &format!("class/powercap/{id}/name"), name);
            write(&root, &format!("class/powercap/{id}/energy_uj"), energy);
            write(&root, &format!("class/powercap/{id}/max_energy_range_uj"), 262_143_328_850_u64);
        }
        root
    }

    /// Microjoules counted when the zones go from their first readings to `later`.
    fn counted(zones: &[(&str, &str, u64)], later: &[u64]) -> u64 {
        let root = tree(zones);
        let mut energy = Energy(Source::Powercap(Powercap::open(root.path(), true).unwrap()));
        for ((id, ..), reading) in zones.iter().zip(later) {
            write(&root, &format!("class/powercap/{id}/energy_uj"), reading);
        }
        (energy.take().unwrap().0 * 1e6).round() as u64
    }

    #[test]
    fn a_counter_that_wraps_is_followed() {
        assert_eq!(counted(&[("intel-rapl:0", "package-0", 262_143_000_000)], &[500_000]), 828_850);
    }

    #[test]
    fn packages_and_dram_are_counted_once() {
        let zones = [
            ("intel-rapl:0", "package-0", 0),
            ("intel-rapl:0:0", "core", 0),
            ("intel-rapl:0:1", "uncore", 0),
            ("intel-rapl:0:2", "dram", 0),
            ("intel-rapl:1", "psys", 0),
            ("intel-rapl-mmio:0", "package-0", 0),
            ("intel-rapl:2", "package-1", 0),
            ("intel-rapl:2:0", "dram", 0),
        ];
        assert_eq!(counted(&zones, &[1, 2, 4, 8, 16, 32, 64, 128]), 1 + 8 + 64 + 128);
        let root = tree(&zones);
        let domains = Powercap::open(root.path(), true).unwrap().take().unwrap();
        let names: Vec<String> = domains.into_iter().map(|domain| domain.name).collect();
        let first = "package-0 package-0/core package-0/uncore package-0/dram";
        assert_eq!(names.join(" "), format!("{first} psys package-1 package-1/dram"));
    }

    #[test]
    fn dies_that_mirror_one_counter_count_once_and_others_both() {
        let dies = |second| {
            [("intel-rapl:0", "package-0-die-0", 100), ("intel-rapl:1", "package-0-die-1", second)]
        };
        assert_eq!(counted(&dies(100), &[150, 150]), 50);
        assert_eq!(counted(&dies(700), &[150, 720]), 70);
    }

    #[test]
    fn a_constant_or_unreadable_counter_is_unavailable_and_not_zero() {
        let root = tree(&[("intel-rapl:0", "package-0", 5)]);
        assert!(matches!(Energy::open(root.path()), Err(EnergyError::Constant)));
        fs::remove_file(root.path().join("class/powercap/intel-rapl:0/energy_uj")).unwrap();
        let message = Energy::open(root.path()).err().unwrap().to_string();
        assert!(message.contains("intel-rapl:0/energy_uj"), "{message}");
    }

    #[test]
    fn no_powercap_directory_is_reported() {
        assert!(matches!(Energy::open(tree(&[]).path()), Err(EnergyError::Absent)));
    }

    /// The software CPU clock stands in for RAPL: at 1e-9 J a count, it draws 1 W for each event.
    #[test]
    fn the_perf_source_is_opened_from_sysfs_and_scaled() {
        let root = tree(&[]);
        let file = |name: &str, text| {
            write(&root, &format!("bus/event_source/devices/power/{name}"), text)
        };
        file("type", "1");
        file("cpumask", "0");
        for (name, scale) in [("energy-pkg", "1e-9"), ("energy-ram", "2e-9"), ("energy-cores", "1")]
        {
            file(&format!("events/{name}"), "event=0x00");
            file(&format!("events/{name}.scale"), scale);
        }
        let outer = std::time::Instant::now();
        let mut energy = match Energy::open(root.path()) {
            Err(EnergyError::Unreadable(_, error)) => {
                return skips::skip(format!("per-CPU perf: {error}"));
            }
            other => other.unwrap(),
        };
        std::thread::sleep(SETTLE);
        let used = energy.take().unwrap().0;
        assert_eq!(energy.source(), "perf");
        assert!((2.9 * SETTLE.as_secs_f64()..3.0 * outer.elapsed().as_secs_f64()).contains(&used));
    }

    #[test]
    fn perf_is_not_used_where_it_counts_one_package_several_times() {
        let root = tree(&[]);
        for (name, text) in [("type", "1"), ("cpumask", "0,8"), ("events/energy-pkg", "event=0x00")]
        {
            write(&root, &format!("bus/event_source/devices/power/{name}"), text);
        }
        for cpu in [0, 8] {
            write(&root, &format!("devices/system/cpu/cpu{cpu}/topology/physical_package_id"), 0);
        }
        assert!(Energy::open(root.path()).err().unwrap().to_string().contains("counts by die"));
    }

    #[test]
    fn real_rapl_gives_a_plausible_power() {
        let mut energy = match Energy::open(Path::new("/sys")) {
            Ok(energy) => energy,
            Err(error) => return skips::skip_for_hardware(error),
        };
        let start = std::time::Instant::now();
        std::thread::sleep(10 * SETTLE);
        let watts = energy.take().unwrap().0 / start.elapsed().as_secs_f64();
        assert!((0.1..5000.0).contains(&watts), "{watts} W");
    }
}
