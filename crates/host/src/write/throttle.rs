//! A cgroup of the priority gate's: it holds single threads, under cgroup v1 or v2.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::read::cgroups;
use crate::read::procs::{is_gate, numbers, text};

/// The kernel's least quota in its longest period, in microseconds.
const QUOTA: &str = "1000";
const PERIOD: &str = "1000000";
/// A cgroup stays busy for a moment after its last thread has exited.
const REMOVAL_PATIENCE: Duration = Duration::from_millis(200);

/// What differs between the two versions.
struct Version {
    threads: &'static str,
    quota: &'static str,
    no_quota: &'static str,
    weight: &'static str,
    /// The weight of an ordinary thread, and the least and the greatest that a cgroup can have.
    weights: [u32; 3],
}

const V1: Version = Version {
    threads: "tasks",
    quota: "cpu.cfs_quota_us",
    no_quota: "-1",
    weight: "cpu.shares",
    weights: [1024, 2, 262_144],
};
const V2: Version = Version {
    threads: "cgroup.threads",
    quota: "cpu.max",
    no_quota: "max",
    weight: "cpu.weight",
    weights: [100, 1, 10_000],
};

fn version(dir: &Path) -> &'static Version {
    if cgroups::is_v2(dir) { &V2 } else { &V1 }
}

fn named(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn write(path: &Path, value: &str) -> io::Result<()> {
    let file = File::options().write(true).open(path);
    file.and_then(|file| file.write_all_at(value.as_bytes(), 0)).map_err(|e| named(path, &e))
}

/// On v2, a cgroup that has processes can pass the CPU controller on only to cgroups of threads.
pub(crate) fn create(dir: &Path) -> io::Result<()> {
    fs::create_dir(dir).map_err(|error| named(dir, &error))?;
    if cgroups::is_v2(dir) { write(&dir.join("cgroup.type"), "threaded") } else { Ok(()) }
}

pub(crate) struct Throttle {
    pub dir: PathBuf,
    version: &'static Version,
    /// These two are written at each switch, and so stay open. `cpu.idle` came with Linux 5.15.
    idle: Option<File>,
    weight_file: File,
    weight: u32,
    is_held: bool,
    has_quota: bool,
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
        // A kernel may be built without quotas. That is reported if one is needed.
        let _ = match cgroups::is_v2(dir) {
            true => write(&dir.join(V2.quota), &format!("max {PERIOD}")),
            false => write(&dir.join("cpu.cfs_period_us"), PERIOD),
        };
        Ok(Self {
            dir: dir.into(),
            version,
            idle: open("cpu.idle").ok(),
            weight_file: open(version.weight).map_err(|e| named(&dir.join(version.weight), &e))?,
            weight: version.weights[0],
            is_held: false,
            has_quota: false,
        })
    }

    pub fn threads(&self) -> Vec<i32> {
        threads(&self.dir)
    }

    /// Returns whether the thread was still there.
    pub fn admit(&self, tid: i32) -> io::Result<bool> {
        match write(&self.dir.join(self.version.threads), &tid.to_string()) {
            Err(_) if !Path::new(&format!("/proc/{tid}")).exists() => Ok(false),
            moved => moved.map(|()| true),
        }
    }

    pub fn evict(&self, tid: i32) {
        evict(&self.dir, tid);
    }

    fn set_weight(&mut self, weight: u32) -> io::Result<()> {
        if weight != self.weight {
            let written = self.weight_file.write_all_at(weight.to_string().as_bytes(), 0);
            written.map_err(|error| named(&self.dir, &error))?;
            self.weight = weight;
        }
        Ok(())
    }

    /// Gives it the weight of this many ordinary threads, or as near as the kernel allows.
    pub fn weigh(&mut self, threads: f64) -> io::Result<()> {
        let [ordinary, least, most] = self.version.weights;
        self.set_weight(((threads * f64::from(ordinary)) as u32).clamp(least, most))
    }

    fn set_quota(&mut self, wanted: bool) -> io::Result<()> {
        if wanted != self.has_quota {
            let Version { quota, no_quota, .. } = self.version;
            write(&self.dir.join(quota), if wanted { QUOTA } else { no_quota })?;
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

fn threads(dir: &Path) -> Vec<i32> {
    let listed = text(dir.join(version(dir).threads)).unwrap_or_default();
    numbers(&listed).filter(|tid| *tid > 0).collect()
}

/// One that has just exited cannot be moved, and need not be.
fn evict(dir: &Path, tid: i32) {
    let _ = dir.parent().map(|home| write(&home.join(version(home).threads), &tid.to_string()));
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

/// Frees its threads, moves them back, and removes it. Returns whether there was anything to do.
pub(crate) fn dissolve(dir: &Path) -> io::Result<bool> {
    let began = Instant::now();
    if !free(dir) {
        return Ok(false);
    }
    loop {
        threads(dir).into_iter().for_each(|tid| evict(dir, tid));
        match fs::remove_dir(dir) {
            Err(error) if dir.exists() && began.elapsed() > REMOVAL_PATIENCE => return Err(error),
            Err(_) if dir.exists() => std::thread::sleep(Duration::from_micros(500)),
            _ => return Ok(true),
        }
    }
}
