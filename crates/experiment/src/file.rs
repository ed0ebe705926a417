//! The experiment file. Results store these types, so a field may be added only with a default.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use api::base::mitigation::Mitigation;
use api::base::{BadKey, bad, read_toml};
use bytesize::ByteSize;
use regex_lite::Regex;
use scheduler::Settings;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
pub const MOST_WORKLOADS: usize = 64;
const LONGEST_NAME: usize = 64;
const LONGEST_COMMAND: usize = 16 * 1024;
const LONGEST_TIME: Duration = Duration::from_secs(7 * 86_400);
/// The trials in which a workload has the machine to itself.
pub const ALONE: &str = "alone";
/// What a mix also runs under, if none of its strategies is plain Linux.
pub const PLAIN: &str = "plain Linux";
/// Takes the operations in a second of real time from a line of `--metrics-brief`.
const STRESS_NG: &str = r"^stress-ng: \w+: +\[\d+\] \S+ +\d+(?: +[\d.]+){3} +([\d.]+) +[\d.]+";

/// Environment variables.
pub type Vars = BTreeMap<String, toml::Value>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Experiment {
    version: u32,
    pub title: String,
    pub about: String,
    pub repeats: u32,
    #[serde(with = "humantime_serde")]
    pub cool_down: Duration,
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    /// A guess at a trial's length, until some have run.
    #[serde(with = "humantime_serde")]
    pub takes: Duration,
    /// Workloads start again as they end, until all have ended once and this time has passed.
    #[serde(with = "humantime_serde")]
    pub steady: Option<Duration>,
    pub partitions: usize,
    pub accelerator: Accelerator,
    pub memory: ByteSize,
    pub disk: ByteSize,
    pub needs: Vec<String>,
    pub prepare: Option<String>,
    pub vars: Vars,
    pub paper: Option<Paper>,
    quick: Quick,
    #[serde(rename = "workload")]
    pub workloads: Vec<Workload>,
    #[serde(rename = "mix")]
    pub mixes: Vec<Mix>,
    #[serde(rename = "strategy")]
    pub strategies: Vec<Strategy>,
}

impl Default for Experiment {
    fn default() -> Self {
        let strategy = |name: &str| Strategy { name: name.into(), ..Strategy::default() };
        Self {
            version: VERSION,
            title: String::new(),
            about: String::new(),
            repeats: 3,
            cool_down: Duration::from_secs(5),
            timeout: Duration::from_secs(1800),
            takes: Duration::from_secs(30),
            steady: None,
            partitions: 15,
            accelerator: Accelerator::Auto,
            memory: ByteSize::gib(2),
            disk: ByteSize::gib(1),
            needs: Vec::new(),
            prepare: None,
            vars: Vars::new(),
            paper: None,
            quick: Quick::default(),
            workloads: Vec::new(),
            mixes: Vec::new(),
            strategies: vec![strategy("linux"), strategy("consolidator")],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    Auto,
    Kvm,
    Tcg,
}

/// The set-up of the experiment that this one repeats.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paper {
    pub title: String,
    pub processor: Option<String>,
    pub cpus: Option<usize>,
    pub smt: Option<bool>,
    pub memory: Option<ByteSize>,
    pub kernel: Option<String>,
    pub hypervisor: Option<String>,
    pub counters: Option<bool>,
    pub energy: Option<String>,
    pub repeats: Option<u32>,
    #[serde(with = "humantime_serde")]
    pub cool_down: Option<Duration>,
    pub differences: Vec<String>,
}

/// What `--quick` changes, beyond one round and no cool-down.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Quick {
    #[serde(with = "humantime_serde")]
    takes: Option<Duration>,
    #[serde(with = "humantime_serde")]
    steady: Option<Duration>,
    partitions: Option<usize>,
    mixes: Vec<String>,
    vars: Vars,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    pub command: String,
    pub throughput: Throughput,
    pub vm: Option<Vm>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Throughput {
    #[default]
    Time,
    StressNg,
    Regex(String),
}

impl Throughput {
    /// Its first group is a rate.
    pub fn pattern(&self) -> Result<Option<Regex>, regex_lite::Error> {
        match self {
            Self::Time => Ok(None),
            Self::StressNg => Regex::new(STRESS_NG).map(Some),
            Self::Regex(text) => Regex::new(text).map(Some),
        }
    }
}

/// With none of `kernel`, `initramfs` and `disk`, the default guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vm {
    pub cpus: usize,
    pub memory: ByteSize,
    pub kernel: Option<PathBuf>,
    pub initramfs: Option<PathBuf>,
    pub disk: Option<PathBuf>,
    pub bus: Bus,
    pub append: String,
    #[serde(with = "humantime_serde")]
    pub boot_timeout: Duration,
}

impl Default for Vm {
    fn default() -> Self {
        Self {
            cpus: 2,
            memory: ByteSize::mib(512),
            kernel: None,
            initramfs: None,
            disk: None,
            bus: Bus::Virtio,
            append: String::new(),
            boot_timeout: Duration::from_secs(180),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bus {
    Virtio,
    Nvme,
}

/// Workloads that run together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mix {
    pub name: String,
    pub workloads: Vec<String>,
    /// The first is the baseline. Empty means all.
    pub strategies: Vec<String>,
    /// `workloads` is cut or repeated to give this many for each CPU.
    pub per_cpu: Option<f64>,
    pub vm_cpus: Option<usize>,
    pub vars: Vars,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Strategy {
    pub name: String,
    /// Left out, `name` says it.
    #[serde(rename = "use")]
    method: Option<Method>,
    pub scheduler: Settings,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<host::Gate>,
    /// They override the experiment's and the mix's.
    #[serde(skip_serializing_if = "Vars::is_empty")]
    pub vars: Vars,
    pub mitigate: Vec<Mitigation>,
    /// For guests' kernels.
    pub append: String,
    /// A workload that runs beside the mix, and is not measured.
    pub neighbour: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Linux,
    Consolidator,
    Fit,
    Serial,
    Turns,
    Partitions,
}

impl Strategy {
    /// Whether they differ in nothing but their names and neighbours.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.method(), self.gate, &self.scheduler, &self.vars, &self.mitigate, &self.append)
            == (
                other.method(),
                other.gate,
                &other.scheduler,
                &other.vars,
                &other.mitigate,
                &other.append,
            )
    }

    /// Whether it leaves the mix to Linux, untuned. The first of the partitions does.
    pub fn is_plain(&self) -> bool {
        matches!(self.method(), Method::Linux | Method::Partitions)
            && self.vars.is_empty()
            && self.mitigate.is_empty()
            && self.append.is_empty()
            && self.neighbour.is_none()
    }

    fn named_method(&self) -> Option<Method> {
        let name = IntoDeserializer::<serde::de::value::Error>::into_deserializer(&*self.name);
        self.method.or(Method::deserialize(name).ok())
    }

    pub fn method(&self) -> Method {
        self.named_method().unwrap_or(Method::Linux)
    }
}

fn require(holds: bool, key: &str, cause: impl std::fmt::Display) -> Result<(), BadKey> {
    if holds { Ok(()) } else { Err(BadKey::new(key, cause)) }
}

fn within<T: PartialOrd + Debug>(key: &str, value: T, to: RangeInclusive<T>) -> Result<(), BadKey> {
    let cause = format!("{key} is {value:?}; give from {:?} to {:?}", to.start(), to.end());
    require(to.contains(&value), key, cause)
}

fn check_text(key: &str, text: &str) -> Result<(), BadKey> {
    let fits = text.len() <= LONGEST_COMMAND && !text.contains('\0');
    require(fits, key, format!("{key} may have at most 16 KiB, and no NUL"))
}

fn check_vars(vars: &Vars) -> Result<(), BadKey> {
    let check = |(name, value): (&String, &toml::Value)| {
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let good = plain && name.starts_with(|c: char| !c.is_ascii_digit());
        require(good, name, "a variable's name is letters, digits and _")?;
        require(!value.is_table() && !value.is_array(), name, "give a string or a number")?;
        check_text(name, value.as_str().unwrap_or_default())
    };
    vars.iter().try_for_each(check).map_err(|error| error.within("vars"))
}

/// Checks each entry of an array of tables, and that no two have one name.
fn check_each<T>(
    key: &str,
    entries: &[T],
    name: impl Fn(&T) -> &String,
    check: impl Fn(&T) -> Result<(), BadKey>,
) -> Result<(), BadKey> {
    require(entries.len() <= MOST_WORKLOADS, key, format!("give at most {MOST_WORKLOADS}"))?;
    let mut seen = BTreeSet::new();
    entries.iter().enumerate().try_for_each(|(at, entry)| {
        let name = name(entry);
        let fits = (1..=LONGEST_NAME).contains(&name.chars().count());
        let form = format!("a name is one line of 1 to {LONGEST_NAME} characters");
        require(fits && !name.contains(char::is_control), "name", form)
            .and_then(|()| require(seen.insert(name), "name", format!("{name:?} is given twice")))
            .and_then(|()| check(entry))
            .map_err(|error| error.within(at).within(key))
    })
}

impl Workload {
    fn check(&self) -> Result<(), BadKey> {
        require(!self.command.trim().is_empty(), "command", "a workload needs a command")?;
        check_text("command", &self.command)?;
        let pattern = self.throughput.pattern().map_err(|e| BadKey::new("throughput", e))?;
        let grouped = pattern.is_none_or(|pattern| pattern.captures_len() > 1);
        require(grouped, "throughput", "put the number in a group, as in 'rate: ([0-9.]+)'")?;
        self.vm.as_ref().map_or(Ok(()), Vm::check).map_err(|error| error.within("vm"))
    }
}

impl Vm {
    pub fn is_default_guest(&self) -> bool {
        self.kernel.is_none() && self.initramfs.is_none() && self.disk.is_none()
    }

    fn check(&self) -> Result<(), BadKey> {
        within("cpus", self.cpus, 1..=255)?;
        within("memory", self.memory, ByteSize::mib(32)..=ByteSize::tib(4))?;
        within("boot_timeout", self.boot_timeout, Duration::from_secs(1)..=LONGEST_TIME)?;
        check_text("append", &self.append)?;
        let has_root = self.initramfs.is_some() || self.disk.is_some();
        require(self.kernel.is_none() || has_root, "kernel", "give an initramfs or a disk too")?;
        let bootable = self.kernel.is_some() || self.is_default_guest();
        require(bootable || self.initramfs.is_none(), "initramfs", "give a kernel too")?;
        require(bootable || self.append.is_empty(), "append", "give a kernel too")
    }
}

impl Experiment {
    /// Reads the file, and applies `--quick` and `--set`.
    pub fn load(path: &Path, quick: bool, set: &[String]) -> anyhow::Result<Self> {
        let mut this: Self = read_toml(path, "experiment", Self::check)?;
        if this.mixes.is_empty() {
            let is_neighbour = |name: &&String| this.neighbours().any(|other| other == *name);
            let all = this.workloads.iter().map(|workload| &workload.name);
            let workloads = all.filter(|name| !is_neighbour(name)).cloned().collect();
            this.mixes.push(Mix { name: "all".into(), workloads, ..Mix::default() });
        }
        let short = std::mem::take(&mut this.quick);
        let mut vars = Vars::new();
        if quick {
            (this.repeats, this.cool_down, vars) = (1, Duration::ZERO, short.vars);
            this.takes = short.takes.unwrap_or(this.takes);
            this.steady = short.steady.or(this.steady);
            this.partitions = short.partitions.unwrap_or(this.partitions);
            this.mixes.retain(|mix| short.mixes.is_empty() || short.mixes.contains(&mix.name));
        }
        for setting in set {
            let known = |(name, _): &(&str, &str)| this.vars.contains_key(*name);
            let (name, value) = setting.split_once('=').filter(known).ok_or_else(|| {
                let names: Vec<&str> = this.vars.keys().map(String::as_str).collect();
                bad(format!("--set takes NAME=VALUE, for one of [vars]: {}", names.join(", ")))
            })?;
            vars.insert(name.into(), value.into());
        }
        this.mixes.iter_mut().for_each(|mix| mix.vars.retain(|name, _| !vars.contains_key(name)));
        this.vars.append(&mut vars);
        if this.title.is_empty() {
            this.title = path.file_stem().unwrap_or_default().to_string_lossy().into();
        }
        this.check().map_err(|error| bad(format!("bad experiment {}: {error}", path.display())))?;
        Ok(this)
    }

    fn neighbours(&self) -> impl Iterator<Item = &String> {
        self.strategies.iter().filter_map(|strategy| strategy.neighbour.as_ref())
    }

    pub fn workload(&self, name: &str) -> Option<&Workload> {
        self.workloads.iter().find(|workload| workload.name == name)
    }

    pub fn strategy(&self, name: &str) -> Option<&Strategy> {
        self.strategies.iter().find(|strategy| strategy.name == name)
    }

    /// Those that a mix runs under, its baseline first.
    pub fn strategies_of(&self, mix: &Mix) -> Vec<&Strategy> {
        match &mix.strategies[..] {
            [] => self.strategies.iter().collect(),
            names => names.iter().filter_map(|name| self.strategy(name)).collect(),
        }
    }

    /// The strategy that is a mix's plain Linux. It need not be in the file.
    pub fn plain_of(&self, mix: &Mix) -> &str {
        let plain = self.strategies_of(mix).into_iter().find(|strategy| strategy.is_plain());
        let free = if self.strategy(PLAIN).is_some() { "plain Linux, untuned" } else { PLAIN };
        plain.map_or(free, |strategy| &strategy.name)
    }

    fn check(&self) -> Result<(), BadKey> {
        let cause = format!("version is {}, and this release reads {VERSION}", self.version);
        require(self.version == VERSION, "version", cause)?;
        within("repeats", self.repeats, 1..=1000)?;
        within("partitions", self.partitions, 2..=1000)?;
        within("timeout", self.timeout, Duration::from_secs(1)..=LONGEST_TIME)?;
        within("cool_down", self.cool_down, Duration::ZERO..=LONGEST_TIME)?;
        within("takes", self.takes, Duration::ZERO..=LONGEST_TIME)?;
        let fits = self.steady.is_none_or(|steady| steady < self.timeout);
        require(fits, "steady", "steady must be shorter than timeout")?;
        within("memory", self.memory, ByteSize::mib(1)..=ByteSize::tib(64))?;
        within("disk", self.disk, ByteSize::mib(1)..=ByteSize::tib(64))?;
        check_text("prepare", self.prepare.as_deref().unwrap_or_default())?;
        check_vars(&self.vars)?;
        check_vars(&self.quick.vars).map_err(|error| error.within("quick"))?;
        require(!self.workloads.is_empty(), "workload", "give at least one [[workload]]")?;
        require(!self.strategies.is_empty(), "strategy", "give at least one [[strategy]]")?;
        check_each("workload", &self.workloads, |workload| &workload.name, Workload::check)?;
        check_each("strategy", &self.strategies, |s| &s.name, |s| self.check_strategy(s))?;
        check_each("mix", &self.mixes, |mix| &mix.name, |mix| self.check_mix(mix))?;
        self.quick.mixes.iter().try_for_each(|name| {
            let known = self.mixes.iter().any(|mix| mix.name == *name);
            require(known, "mixes", format!("there is no mix {name:?}"))
                .map_err(|e| e.within("quick"))
        })
    }

    fn check_strategy(&self, strategy: &Strategy) -> Result<(), BadKey> {
        require(
            strategy.name != ALONE,
            "name",
            "workloads run alone unasked; choose another name",
        )?;
        let methods = "give use, as one of linux, consolidator, fit, serial, turns and partitions";
        require(strategy.named_method().is_some(), "name", methods)?;
        let serial = strategy.method() == Method::Serial;
        require(!serial || self.steady.is_none(), "name", "serial cannot run with steady")?;
        strategy.scheduler.check().map_err(|error| BadKey::from(error).within("scheduler"))?;
        check_text("append", &strategy.append)?;
        check_vars(&strategy.vars)?;
        strategy.neighbour.iter().try_for_each(|name| {
            let confined = self.workload(name).is_some_and(|workload| workload.vm.is_some());
            require(
                confined,
                "neighbour",
                "a neighbour may misbehave, so name a workload with a vm",
            )
        })
    }

    fn check_mix(&self, mix: &Mix) -> Result<(), BadKey> {
        within("workloads", mix.workloads.len(), 1..=MOST_WORKLOADS)?;
        within("per_cpu", mix.per_cpu.unwrap_or(1.0), 0.01..=64.0)?;
        within("vm_cpus", mix.vm_cpus.unwrap_or(1), 1..=255)?;
        check_vars(&mix.vars)?;
        for (at, name) in mix.strategies.iter().enumerate() {
            let known = self.strategy(name).is_some();
            require(known, "strategies", format!("there is no strategy {name:?}"))?;
            let once = !mix.strategies[..at].contains(name);
            require(once, "strategies", format!("{name:?} is given twice"))?;
        }
        for name in &mix.workloads {
            let missing = || BadKey::new("workloads", format!("there is no workload {name:?}"));
            let vm = self.workload(name).ok_or_else(missing)?.vm.as_ref();
            let is_fitted = self.strategies_of(mix).iter().any(|s| s.method() == Method::Fit);
            let cause = format!("fit cannot reach into a guest, and {name:?} has one");
            require(!is_fitted || vm.is_none(), "workloads", cause)?;
            let has_options = vm.is_some_and(|vm| vm.kernel.is_some() || vm.is_default_guest());
            if let Some(strategy) = self.strategies_of(mix).iter().find(|s| !s.append.is_empty()) {
                let strategy = &strategy.name;
                let cause =
                    format!("{strategy:?} gives boot options, and {name:?} boots no kernel");
                require(has_options, "workloads", cause)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stress_ngs_rate_is_the_one_in_real_time() {
        let pattern = Throughput::StressNg.pattern().unwrap().unwrap();
        for level in ["info: ", "metrc:"] {
            let line =
                format!("stress-ng: {level} [81] matrix-3d  622  2.00  0.98  0.02  310.95  622.00");
            assert_eq!(&pattern.captures(&line).unwrap()[1], "310.95");
        }
        assert!(!pattern.is_match("stress-ng: metrc: [81] stressor  bogo ops real time  usr time"));
    }
}
