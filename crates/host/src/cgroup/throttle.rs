//! A cgroup of the priority gate's. Under cgroup v1 it holds single threads, and under v2 whole processes.
//!
//! v2 has cgroups of threads too, but their `cgroup.procs` cannot be read. systemd then takes its SIGTERM to
//! have failed, and sends SIGKILL at once. So one is made only where a manager has made such cgroups already.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fit::kernel::GATE_QUOTA;
use fit::settings::GATE;

use crate::cgroup;
use crate::procfs::procs::{Procs, is_gate, numbers, text};

/// A cgroup stays busy for a moment after its last thread has exited.
const REMOVAL_PATIENCE: Duration = Duration::from_millis(200);

/// The weight of what is idle, in ordinary threads.
pub(crate) const IDLE_WEIGHT: f64 = 3.0 / 1024.0;
const PROCS: &str = "cgroup.procs";

/// What differs between the versions.
struct Version {
    /// Lists its members, and takes a new one.
    members: &'static str,
    quota: &'static str,
    no_quota: &'static str,
    weight: &'static str,
    /// The weight of an ordinary thread, and the least and the greatest that a cgroup can have.
    weights: [u32; 3],
}

const V1: Version = Version {
    members: "tasks",
    quota: "cpu.cfs_quota_us",
    no_quota: "-1",
    weight: "cpu.shares",
    weights: [1024, 2, 262_144],
};
const V2: Version = Version {
    members: PROCS,
    quota: "cpu.max",
    no_quota: "max",
    weight: "cpu.weight",
    weights: [100, 1, 10_000],
};

const THREADED: Version = Version { members: "cgroup.threads", ..V2 };

fn is_threaded(dir: &Path) -> bool {
    text(dir.join("cgroup.type")).is_some_and(|kind| kind.ends_with("threaded\n"))
}

fn version(dir: &Path) -> &'static Version {
    match cgroup::is_v2(dir) {
        true if is_threaded(dir) => &THREADED,
        true => &V2,
        false => &V1,
    }
}

fn named(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn write(path: &Path, value: &str) -> io::Result<()> {
    let file = File::options().write(true).open(path);
    file.and_then(|file| file.write_all_at(value.as_bytes(), 0)).map_err(|e| named(path, &e))
}

/// On v2, only a cgroup with no process of its own can pass a controller on. So while there is a gate in a
/// `home`, that one's other processes are in this cgroup.
fn rest_of(home: &Path) -> PathBuf {
    home.join(format!("{GATE}rest"))
}

fn make(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir).map_err(|error| named(dir, &error))
}

/// Makes `dir` in its `home`, unless it is there, and readies that to pass the CPU controller on.
pub(crate) fn create(home: &Path, dir: &Path) -> io::Result<()> {
    home.try_exists()?.then_some(()).ok_or(io::ErrorKind::NotFound)?;
    make(dir)?;
    if is_threaded(home) {
        return write(&dir.join("cgroup.type"), "threaded");
    }
    let (must_vacate, began) = (cgroup::is_below_v2_root(home), Instant::now());
    // A process may fork before its turn to be moved.
    while must_vacate && !members(home).is_empty() && began.elapsed() < REMOVAL_PATIENCE {
        make(&rest_of(home))?;
        members(home)
            .iter()
            .for_each(|pid| _ = write(&rest_of(home).join(PROCS), &pid.to_string()));
    }
    Ok(())
}

pub(crate) struct Throttle {
    pub dir: PathBuf,
    version: &'static Version,
    /// These two are written at each switch, and so stay open. `cpu.idle` came with Linux 5.15.
    idle: Option<File>,
    weight_file: File,
    weight: u32,
    is_held: bool,
    pub has_quota: bool,
    /// A kernel may be built without quotas.
    pub can_have_quota: bool,
}

impl std::fmt::Debug for Throttle {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.dir.fmt(out)
    }
}

impl Throttle {
    /// Call once the CPU controller reaches it.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let (version, open) =
            (version(dir), |name| File::options().write(true).open(dir.join(name)));
        let period = match cgroup::is_v2(dir) {
            true => write(&dir.join(V2.quota), &format!("max {}", GATE_QUOTA.1)),
            false => write(&dir.join("cpu.cfs_period_us"), &GATE_QUOTA.1.to_string()),
        };
        Ok(Self {
            dir: dir.into(),
            version,
            idle: open("cpu.idle").ok(),
            weight_file: open(version.weight).map_err(|e| named(&dir.join(version.weight), &e))?,
            weight: version.weights[0],
            is_held: false,
            has_quota: false,
            can_have_quota: period.is_ok(),
        })
    }

    /// Whether the cgroup or its controller has gone. As it reloads, systemd switches that off in a
    /// unit that does not delegate.
    pub fn is_stale(&self) -> bool {
        let now = fs::metadata(self.dir.join(self.version.weight)).map(|file| file.ino());
        now.ok() != self.weight_file.metadata().map(|file| file.ino()).ok()
    }

    /// Each member, with its threads.
    pub fn members(&self, procs: &Procs) -> Vec<(i32, Vec<i32>)> {
        let threads = |id| if self.version.members == PROCS { procs.threads(id) } else { vec![id] };
        members(&self.dir).into_iter().map(|id| (id, threads(id))).collect()
    }

    /// Returns whether the thread was still there.
    pub fn admit(&self, procs: &Procs, tid: i32) -> io::Result<bool> {
        match write(&self.dir.join(self.version.members), &tid.to_string()) {
            Err(_) if procs.stat(tid).is_none() => Ok(false),
            moved => moved.map(|()| true),
        }
    }

    pub fn evict(&self, member: i32) {
        evict(&self.dir, member);
    }

    fn set_weight(&mut self, weight: u32) -> io::Result<()> {
        if weight != self.weight {
            let written = self.weight_file.write_all_at(weight.to_string().as_bytes(), 0);
            written.map_err(|error| named(&self.dir, &error))?;
            self.weight = weight;
        }
        Ok(())
    }

    /// Gives it the weight of this many ordinary threads, or as near as the kernel allows. The rest of its
    /// home gets as much, since any number of threads may be busy there.
    pub fn weigh(&mut self, threads: f64) -> io::Result<()> {
        let [ordinary, least, most] = self.version.weights;
        let weight = ((threads * f64::from(ordinary)) as u32).clamp(least, most);
        if let Some(home) =
            self.dir.parent().filter(|_| weight != self.weight && self.version.members == PROCS)
        {
            let _ = write(&rest_of(home).join(V2.weight), &weight.max(ordinary).to_string());
        }
        self.set_weight(weight)
    }

    fn set_quota(&mut self, wanted: bool) -> io::Result<()> {
        if wanted != self.has_quota {
            let Version { quota, no_quota, .. } = self.version;
            let least = GATE_QUOTA.0.to_string();
            write(&self.dir.join(quota), if wanted { &least } else { no_quota })?;
            self.has_quota = wanted;
        }
        Ok(())
    }

    fn set_held(&mut self, wanted: bool) -> io::Result<()> {
        let [ordinary, least, _] = self.version.weights;
        match &self.idle {
            _ if wanted == self.is_held => {}
            Some(idle) => {
                let written = idle.write_all_at(if wanted { b"1" } else { b"0" }, 0);
                written.map_err(|error| named(&self.dir, &error))?;
                // The kernel gives a cgroup the ordinary weight as it ceases to be idle.
                self.weight = ordinary;
            }
            None => self.set_weight(if wanted { least } else { ordinary })?,
        }
        self.is_held = wanted;
        Ok(())
    }

    pub fn hold(&mut self, with_quota: bool) -> io::Result<()> {
        self.set_held(true)?;
        self.set_quota(with_quota)
    }

    pub fn lift(&mut self) -> io::Result<()> {
        self.set_quota(false).and(self.set_held(false))
    }
}

fn members(dir: &Path) -> Vec<i32> {
    let listed = text(dir.join(version(dir).members)).unwrap_or_default();
    numbers(&listed).filter(|id| *id > 0).collect()
}

/// Moves a process into a cgroup, or into the rest of that if it has a gate.
pub(super) fn join(home: &Path, pid: i32) -> io::Result<()> {
    let join = |dir: &Path| write(&dir.join(PROCS), &pid.to_string());
    join(&rest_of(home)).or_else(|_| join(home))
}

/// One that has just exited cannot be moved, and need not be.
fn evict(dir: &Path, member: i32) {
    let (Some(home), members) = (dir.parent(), version(dir).members) else { return };
    let _ = match members == PROCS && dir != rest_of(home) {
        true => join(home, member),
        false => write(&home.join(members), &member.to_string()),
    };
}

/// Lets the threads of such a cgroup run, whatever was set. Returns whether it is one.
pub(crate) fn free(dir: &Path) -> bool {
    let is_there = is_gate(dir) && dir.exists();
    let Version { quota, no_quota, weight, weights, .. } = version(dir);
    // A file that is missing holds nothing back.
    for (file, value) in [(*quota, *no_quota), ("cpu.idle", "0"), (weight, &weights[0].to_string())]
    {
        let _ = is_there.then(|| write(&dir.join(file), value));
    }
    is_there
}

fn remove(dir: &Path) -> io::Result<()> {
    let began = Instant::now();
    loop {
        members(dir).into_iter().for_each(|member| evict(dir, member));
        match fs::remove_dir(dir) {
            Err(error) if dir.exists() && began.elapsed() > REMOVAL_PATIENCE => return Err(error),
            Err(_) if dir.exists() => std::thread::sleep(Duration::from_micros(500)),
            _ => return Ok(()),
        }
    }
}

/// Frees its threads, moves them back, and removes it. With the last gate in a home, the rest go back too.
/// Returns whether there was anything to do.
pub(crate) fn dissolve(dir: &Path) -> io::Result<bool> {
    let Some(home) = dir.parent().filter(|_| is_gate(dir)) else { return Ok(false) };
    let rest = rest_of(home);
    let was_there = dir != rest && free(dir);
    if was_there {
        remove(dir)?;
    }
    let others = || cgroup::walk(home, |_| false).into_iter().skip(1).filter(|it| *it != rest);
    if rest.exists() && !others().any(|child| is_gate(&child)) {
        if let Some(user) = others().find(|child| cgroup::uses_cpu(child)) {
            return Err(io::Error::other(format!("{} uses the CPU controller", user.display())));
        }
        write(&home.join("cgroup.subtree_control"), "-cpu")?;
        remove(&rest)?;
    }
    Ok(was_there)
}
