//! Describes the machine that a trial ran on, and what held it back meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use api::base::{proc_root, sys_root};
use bytesize::ByteSize;
use pmu::{Core, Description, Energy};
use procfs::{CpuInfo, FromRead, FromReadSI, KernelStats};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub processor: Option<String>,
    /// Those that we may use.
    pub cpus: usize,
    pub smt: Option<bool>,
    pub governor: Option<String>,
    pub memory_bytes: u64,
    pub kernel: Option<String>,
    pub counters: bool,
    pub energy_source: Option<String>,
    pub mitigations: BTreeMap<String, String>,
    /// QEMU's version and accelerator, if guests were run.
    pub hypervisor: Option<String>,
    pub consolidator: String,
}

fn line(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

fn entries(dir: PathBuf) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Machine {
    pub fn read() -> anyhow::Result<Self> {
        let mut machine = Self::under(proc_root(), sys_root());
        machine.cpus = host::cpus(proc_root())?.1.0.ceil() as usize;
        machine.memory_bytes = host::memory(proc_root()).map_or(0, |memory| memory.total);
        machine.counters = !Core::all(&Description::read(proc_root(), sys_root())).is_empty();
        machine.energy_source = Energy::open(sys_root()).ok().map(|energy| energy.source().into());
        Ok(machine)
    }

    fn under(proc_root: &Path, sys_root: &Path) -> Self {
        let cpu = sys_root.join("devices/system/cpu");
        let governors =
            entries(cpu.clone()).filter_map(|c| line(c.join("cpufreq/scaling_governor")));
        let governors = Vec::from_iter(governors.collect::<BTreeSet<_>>());
        let state = |path: PathBuf| Some((path.file_name()?.to_str()?.to_owned(), line(&path)?));
        let info = CpuInfo::from_file(proc_root.join("cpuinfo")).ok();
        Self {
            processor: info.and_then(|info| info.model_name(0).map(str::to_owned)),
            smt: line(cpu.join("smt/active")).map(|active| active == "1"),
            governor: (!governors.is_empty()).then(|| governors.join(", ")),
            kernel: line(proc_root.join("sys/kernel/osrelease")),
            mitigations: entries(cpu.join("vulnerabilities")).filter_map(state).collect(),
            consolidator: env!("CARGO_PKG_VERSION").into(),
            ..Self::default()
        }
    }

    /// As people read it.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let or = |value: &Option<String>, without: &str| value.clone().unwrap_or(without.into());
        let mut facts = vec![
            ("processor", or(&self.processor, "unknown")),
            ("CPUs", self.cpus.to_string()),
            ("SMT", self.smt.map_or("unknown", on_or_off).into()),
            ("governor", or(&self.governor, "none is exposed")),
            ("memory", ByteSize(self.memory_bytes).to_string()),
            ("kernel", or(&self.kernel, "unknown")),
            ("counters", on_or_off(self.counters).into()),
            ("energy", self.energy_source.as_ref().map_or("cannot be read", |_| "RAPL").into()),
        ];
        facts.extend(self.hypervisor.clone().map(|hypervisor| ("hypervisor", hypervisor)));
        facts
    }
}

pub fn on_or_off(on: bool) -> &'static str {
    if on { "on" } else { "off" }
}

/// `None` where the kernel keeps no count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Throttling {
    /// Times that a core or a package was slowed for heat.
    pub thermal_events: Option<u64>,
    /// CPU time that a hypervisor gave to others.
    pub stolen_ms: Option<u64>,
}

impl Throttling {
    /// The counts since boot.
    pub fn read(proc_root: &Path, sys_root: &Path) -> Self {
        let files = entries(sys_root.join("devices/system/cpu")).flat_map(|cpu| {
            ["core", "package"].map(|of| cpu.join(format!("thermal_throttle/{of}_throttle_count")))
        });
        let counts = files.filter_map(|file| line(file)?.parse::<u64>().ok());
        let stats = KernelStats::from_file(proc_root.join("stat"), procfs::current_system_info());
        Self {
            thermal_events: counts.reduce(|a, b| a + b),
            stolen_ms: stats.ok().and_then(|stats| stats.total.steal_ms()),
        }
    }

    pub fn since(self, before: Self) -> Self {
        let growth = |now: Option<u64>, then: Option<u64>| now?.checked_sub(then?);
        Self {
            thermal_events: growth(self.thermal_events, before.thermal_events),
            stolen_ms: growth(self.stolen_ms, before.stolen_ms),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn governor_smt_and_throttling_are_read_from_a_composed_sysfs() {
        let root = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            let path = root.path().join("devices/system/cpu").join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        };
        let throttling = || Throttling::read(root.path(), root.path());
        assert_eq!(throttling().thermal_events, None);
        write("smt/active", "1");
        write("cpu0/cpufreq/scaling_governor", "powersave");
        write("cpu1/cpufreq/scaling_governor", "performance");
        write("cpu1/thermal_throttle/core_throttle_count", "4");
        let (machine, before) = (Machine::under(root.path(), root.path()), throttling());
        write("cpu1/thermal_throttle/core_throttle_count", "7");
        assert_eq!(machine.governor.unwrap(), "performance, powersave");
        assert_eq!((machine.smt, throttling().since(before).thermal_events), (Some(true), Some(3)));
    }
}
