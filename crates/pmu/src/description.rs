//! What procfs and sysfs say about a machine's CPUs, PMUs and energy zones. It is read once into a
//! map of files, which is also the bundle that goes with a bug report.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use types::CpuSet;

const DEVICES: &str = "sys/bus/event_source/devices";
const CORE_PMUS: [&str; 6] = ["cpu", "cpu_core", "cpu_atom", "cpu_lowpower", "armv8*", "armv9*"];
const PMU_FILES: [&str; 6] = ["type", "cpus", "cpumask", "format/*", "events/*", "caps/*"];
const OTHER_FILES: [&str; 7] = [
    "proc/sys/kernel/osrelease",
    "proc/sys/kernel/perf_event_paranoid",
    "proc/sys/kernel/nmi_watchdog",
    "sys/devices/system/cpu/online",
    "sys/devices/system/cpu/smt/active",
    "sys/devices/system/cpu/cpu[0-9]*/regs/identification/midr_el1",
    "sys/class/powercap/*/[mn]a[xm][e_]*",
];
/// The rest of cpuinfo repeats itself, and on some boards has a serial number.
const CPUINFO_KEYS: [&str; 5] = ["vendor_id", "cpu family", "model", "model name", "stepping"];

/// A machine's description. It holds no reading, and nothing about any process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// Of this format.
    pub version: u32,
    /// False if it was read from a machine, and true if it was put together from documents.
    pub composed: bool,
    /// Each file's text, by its path without the first slash.
    pub files: BTreeMap<String, String>,
}

/// What `perf_event_open` is given to name an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code {
    pub pmu: u32,
    pub config: [u64; 3],
}

/// A PMU that counts the events of one kind of core.
#[derive(Clone, Debug)]
pub(crate) struct Pmu {
    pub name: String,
    /// `GenuineIntel-6-8F`, or `arm-D49-r0p3`.
    pub cpu: String,
    pub stepping: u32,
    /// `None` if it serves all.
    pub cpus: Option<CpuSet>,
    pub smt: bool,
    pub slots: Option<f64>,
    number: u32,
    /// By their paths within its directory.
    files: BTreeMap<String, String>,
}

pub(crate) fn number(text: &str) -> Option<u64> {
    match text.trim().to_lowercase().strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.trim().parse().ok(),
    }
}

impl Description {
    /// Reads it from this procfs and this sysfs. What is missing or unreadable is left out.
    pub fn read(proc_root: &Path, sys_root: &Path) -> Self {
        let pmus = CORE_PMUS.iter().chain(&["power*"]);
        let patterns = pmus.flat_map(|pmu| PMU_FILES.map(|file| format!("{DEVICES}/{pmu}/{file}")));
        let mut files = BTreeMap::new();
        for pattern in patterns.chain(OTHER_FILES.map(String::from)) {
            let (top, below) = pattern.split_once('/').unwrap_or_default();
            let root = if top == "proc" { proc_root } else { sys_root };
            let pattern = format!("{}/{below}", glob::Pattern::escape(&root.to_string_lossy()));
            for path in glob::glob(&pattern).into_iter().flatten().flatten() {
                if let (Ok(text), Ok(below)) = (fs::read_to_string(&path), path.strip_prefix(root))
                {
                    files.insert(format!("{top}/{}", below.display()), text.trim().to_owned());
                }
            }
        }
        let info = fs::read_to_string(proc_root.join("cpuinfo")).unwrap_or_default();
        let first = info.lines().take_while(|line| !line.is_empty());
        let kept = |line: &&str| {
            line.split_once(':').is_some_and(|(key, _)| CPUINFO_KEYS.contains(&key.trim()))
        };
        files.insert("proc/cpuinfo".into(), first.filter(kept).collect::<Vec<_>>().join("\n"));
        Self { version: 1, composed: false, files }
    }

    fn info(&self, key: &str) -> Option<&str> {
        let mut fields =
            self.files.get("proc/cpuinfo")?.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    }

    fn cpu(&self, first: u32) -> Option<String> {
        if let Some(vendor) = self.info("vendor_id") {
            let (family, model) = (number(self.info("cpu family")?)?, number(self.info("model")?)?);
            return Some(format!("{vendor}-{family:X}-{model:02X}"));
        }
        let file = format!("sys/devices/system/cpu/cpu{first}/regs/identification/midr_el1");
        let midr = number(self.files.get(&file)?)?;
        // Part numbers are each maker's own, and the tables have only those of Arm itself.
        let part = if midr >> 24 & 0xff == 0x41 { midr >> 4 & 0xfff } else { 0 };
        Some(format!("arm-{part:03X}-r{}p{}", midr >> 20 & 0xf, midr & 0xf))
    }

    pub(crate) fn pmus(&self) -> Vec<Pmu> {
        let mut dirs: BTreeMap<&str, BTreeMap<String, String>> = BTreeMap::new();
        for (path, text) in &self.files {
            let within =
                path.strip_prefix(DEVICES).and_then(|rest| rest.strip_prefix('/')?.split_once('/'));
            if let Some((name, file)) = within.filter(|(name, _)| !name.starts_with("power")) {
                dirs.entry(name).or_default().insert(file.into(), text.clone());
            }
        }
        let smt = self.files.get("sys/devices/system/cpu/smt/active").is_some_and(|on| on == "1");
        let pmu = |(name, files): (&str, BTreeMap<String, String>)| {
            let cpus: Option<CpuSet> = files.get("cpus").and_then(|list| list.parse().ok());
            let first = cpus.as_ref().map_or(Some(0), |cpus| cpus.iter().next())?;
            Some(Pmu {
                name: name.into(),
                cpu: self.cpu(first).unwrap_or_default(),
                stepping: self.info("stepping").and_then(number).unwrap_or(0) as u32,
                slots: files
                    .get("caps/slots")
                    .and_then(|n| number(n))
                    .filter(|n| *n > 0)
                    .map(|n| n as f64),
                number: files.get("type")?.parse().ok()?,
                cpus,
                smt,
                files,
            })
        };
        dirs.into_iter().filter_map(pmu).collect()
    }
}

impl Pmu {
    pub fn raw(&self, config: u64) -> Code {
        Code { pmu: self.number, config: [config, 0, 0] }
    }

    pub fn lists(&self, event: &str) -> bool {
        self.files.contains_key(&format!("events/{event}"))
    }

    pub fn listed(&self, event: &str) -> Option<Code> {
        self.encode(self.files.get(&format!("events/{event}"))?)
    }

    /// Encodes terms such as `event=0x1a0,umask=0x01,edge`. A field's bits may be in several
    /// runs, as AMD's `config:0-7,32-35` is. `None` if this PMU lacks a field, or room in one.
    pub fn encode(&self, terms: &str) -> Option<Code> {
        let mut config = [0; 3];
        for term in terms.split(',') {
            let (field, value) = term.split_once('=').unwrap_or((term, "1"));
            let (word, bits) = self.files.get(&format!("format/{field}"))?.split_once(':')?;
            let word = ["config", "config1", "config2"].iter().position(|name| *name == word)?;
            let mut value = number(value)?;
            // The kernel writes these lists as it writes lists of CPUs.
            for bit in bits.parse::<CpuSet>().ok()?.iter() {
                config[word] |= (value & 1).checked_shl(bit)?;
                value >>= 1;
            }
            (value == 0).then_some(())?;
        }
        Some(Code { pmu: self.number, config })
    }
}
