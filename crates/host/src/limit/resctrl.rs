//! Cache ways and memory bandwidth, through the resctrl file system. A group with ways of its own
//! gets a resctrl group, and the default one, which has all other tasks, is kept off them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fs, io};

use types::Ways;

use crate::cgroup::{self, cgroupfs};
use crate::procfs::procs::{Procs, numbers, text};
use crate::undo::log::{Change, UndoLog};
use crate::undo::logged::LoggedSettings;

#[derive(Debug)]
pub(crate) struct Resctrl {
    root: PathBuf,
    settings: LoggedSettings,
    /// Each counter of bytes, when they were last read.
    counts: Option<(Instant, BTreeMap<PathBuf, u64>)>,
}

/// The ids and masks of a `schemata` file's L3 line. The ids are caches', and may have gaps.
fn masks(dir: &Path) -> Option<Vec<(u32, u64)>> {
    let schemata = text(dir.join("schemata"))?;
    let line = schemata.lines().find_map(|line| line.trim().strip_prefix("L3:"))?;
    let domain = |domain: &str| {
        let (id, mask) = domain.split_once('=')?;
        Some((id.trim().parse().ok()?, u64::from_str_radix(mask.trim(), 16).ok()?))
    };
    line.split(';').map(domain).collect()
}

fn line(masks: impl Iterator<Item = (u32, u64)>) -> String {
    format!("L3:{}", masks.map(|(id, mask)| format!("{id}={mask:x}")).collect::<Vec<_>>().join(";"))
}

fn subdirs(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
}

impl Resctrl {
    pub fn new(sys_root: &Path) -> Self {
        Self {
            root: sys_root.join("fs/resctrl"),
            settings: LoggedSettings::default(),
            counts: None,
        }
    }

    fn classes(&self) -> impl Iterator<Item = PathBuf> + use<> {
        subdirs(&self.root).filter(|dir| dir.join("schemata").exists())
    }

    /// The error says why the cache cannot be split.
    pub fn ways(&self) -> Result<Ways, String> {
        let info = |path: PathBuf, radix| u64::from_str_radix(text(path)?.trim(), radix).ok();
        let l3 = self.root.join("info/L3");
        let (mask, least) = info(l3.join("cbm_mask"), 16)
            .zip(info(l3.join("min_cbm_bits"), 10))
            .ok_or("resctrl is not mounted, has no L3 allocation, or splits code from data")?;
        rustix::fs::access(&self.root, rustix::fs::Access::WRITE_OK)
            .map_err(|_| "resctrl is for root")?;
        // Another manager's groups could use any way, so none would be a group's own.
        if let Some(other) =
            self.classes().find(|dir| !cgroup::name(dir).starts_with(cgroup::PREFIX))
        {
            return Err(format!("someone else manages resctrl, and has made {}", other.display()));
        }
        let classes = subdirs(&self.root.join("info"))
            .filter_map(|dir| info(dir.join("num_closids"), 10))
            .min();
        let shareable = info(l3.join("shareable_bits"), 16).unwrap_or(0);
        let masks = classes.unwrap_or(1).saturating_sub(1) as u32;
        Ok(Ways { count: mask.count_ones(), least: least as u32, masks, shareable })
    }

    pub fn class(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// On any cache but the `only` ones, the mask is all ways.
    fn set(&self, dir: &Path, mask: u64, only: Option<&BTreeSet<u32>>) -> io::Result<()> {
        let ids = masks(&self.root).ok_or_else(|| io::Error::other("resctrl has no L3 line"))?;
        let all = text(self.root.join("info/L3/cbm_mask"))
            .and_then(|all| u64::from_str_radix(all.trim(), 16).ok());
        let mask_on =
            |id| all.filter(|_| only.is_some_and(|only| !only.contains(&id))).unwrap_or(mask);
        let wanted: Vec<(u32, u64)> = ids.into_iter().map(|(id, _)| (id, mask_on(id))).collect();
        if masks(dir).as_ref() != Some(&wanted) {
            fs::write(dir.join("schemata"), line(wanted.into_iter()) + "\n").map_err(|error| {
                let status = text(self.root.join("info/last_cmd_status")).unwrap_or_default();
                io::Error::other(format!(
                    "resctrl refused the mask {mask:x}: {error}; {}",
                    status.trim()
                ))
            })?;
        }
        Ok(())
    }

    /// `classes` has the mask and the threads of each resctrl group that there should be. If those
    /// threads can run only on some `caches`, the others stay whole.
    pub fn apply(
        &mut self,
        procs: &Procs,
        log: &mut UndoLog,
        common: Option<u64>,
        caches: Option<&BTreeSet<u32>>,
        classes: &BTreeMap<PathBuf, (u64, Vec<i32>)>,
    ) -> io::Result<()> {
        if common.is_none() && self.settings.changes().is_empty() {
            return Ok(());
        }
        // The kernel's documentation asks this of all who change resctrl.
        let lock = fs::File::open(&self.root)?;
        lock.try_lock().map_err(|_| io::Error::other("someone else holds resctrl's lock"))?;
        self.settings.undo(procs, log, |change| match change {
            Change::Class(dir) => !classes.contains_key(dir),
            _ => common.is_none(),
        });
        let Some(common) = common else { return Ok(()) };
        if self.settings.changes().is_empty() {
            let old = line(masks(&self.root).unwrap_or_default().into_iter());
            let inode = cgroup::inode(&self.root).unwrap_or(0);
            self.settings
                .record(log, Change::Value(self.root.join("schemata"), inode, vec![old]))?;
        }
        self.set(&self.root, common, caches)?;
        for (dir, (mask, threads)) in classes {
            self.settings.record(log, Change::Class(dir.clone()))?;
            fs::create_dir_all(dir)?;
            self.set(dir, *mask, None)?;
            let inside: BTreeSet<i32> =
                numbers(&text(dir.join("tasks")).unwrap_or_default()).collect();
            for tid in threads.iter().filter(|tid| !inside.contains(tid)) {
                // It may have ended. If it has not, the next pass tries again.
                let _ = cgroupfs::write(dir, "tasks", tid);
            }
        }
        Ok(())
    }

    /// Makes a group, sets its mask, moves `work` into it, and removes it. Returns whether all that held,
    /// and the figures. The error says why it could not be tried.
    pub fn try_out(&mut self, work: impl FnOnce() + Send) -> Result<(bool, String), String> {
        let ways = self.ways()?;
        let (dir, mask) = (
            self.class(&format!("{}test-{}", cgroup::PREFIX, std::process::id())),
            (1 << ways.least.max(2)) - 1,
        );
        fs::create_dir(&dir).map_err(|error| format!("no group can be made: {error}"))?;
        let inside = || {
            self.set(&dir, mask, None)?;
            let us = rustix::thread::gettid().as_raw_pid();
            cgroupfs::write(&dir, "tasks", us)?;
            self.take_bandwidth();
            work();
            let joined = numbers(&text(dir.join("tasks")).unwrap_or_default()).any(|tid| tid == us);
            let kept = masks(&dir).is_some_and(|all| all.iter().all(|(_, now)| *now == mask));
            io::Result::Ok((joined && kept, self.take_bandwidth()))
        };
        let outcome = std::thread::scope(|scope| scope.spawn(inside).join());
        let removed = fs::remove_dir(&dir);
        Ok(
            match outcome
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                .and_then(|held| removed.map(|()| held))
            {
                Ok((held, bytes)) => {
                    let traffic = bytes.map_or("is not counted".into(), |bytes| {
                        format!("was {:.1} GB/s", bytes / 1e9)
                    });
                    (
                        held && bytes != Some(0.0),
                        format!("mask {mask:x} of {} ways; memory traffic {traffic}", ways.count),
                    )
                }
                Err(error) => (false, error.to_string()),
            },
        )
    }

    /// Bytes a second to and from memory since the last call. `None` for a gap: a counter that
    /// gave no number, went back, or is new.
    pub fn take_bandwidth(&mut self) -> Option<f64> {
        let dirs = self
            .classes()
            .chain([self.root.clone()])
            .flat_map(|dir| subdirs(&dir.join("mon_data")));
        let files = dirs.map(|dir| dir.join("mbm_total_bytes")).filter(|file| file.exists());
        let now: Option<BTreeMap<PathBuf, u64>> =
            files.map(|file| Some((file.clone(), text(file)?.trim().parse().ok()?))).collect();
        let (then, before) =
            std::mem::replace(&mut self.counts, now.map(|now| (Instant::now(), now)))?;
        let (_, now) = self.counts.as_ref().filter(|(_, now)| !now.is_empty())?;
        let bytes: Option<u64> =
            now.iter().map(|(file, count)| count.checked_sub(*before.get(file)?)).sum();
        Some(bytes? as f64 / then.elapsed().as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    //! On plain files composed in resctrl's form.

    use super::*;
    use crate::Lock;

    fn write(resctrl: &Resctrl, name: &str, text: &str) {
        fs::create_dir_all(resctrl.root.join(name).parent().unwrap()).unwrap();
        fs::write(resctrl.root.join(name), format!("{text}\n")).unwrap();
    }

    #[test]
    fn masks_go_to_each_cache_by_id_and_a_crash_undoes_them() {
        let (dir, procs) = (tempfile::tempdir().unwrap(), Procs::new(Path::new("/proc")));
        let mut resctrl = Resctrl::new(dir.path());
        assert!(resctrl.ways().unwrap_err().contains("not mounted"));
        let ids = || (0..8).chain(16..24);
        let padded = ids().map(|id| format!("{id}= ffff")).collect::<Vec<_>>().join(";");
        write(&resctrl, "schemata", &format!("    MB:0=2048;1=2048\n    L3:{padded}"));
        for (name, value) in [
            ("L3/cbm_mask", "ffff"),
            ("L3/min_cbm_bits", "0"),
            ("L3/shareable_bits", "c000"),
            ("L3/num_closids", "16"),
            ("MB/num_closids", "8"),
        ] {
            write(&resctrl, &format!("info/{name}"), value);
        }
        let ways = resctrl.ways().unwrap();
        assert_eq!((ways.count, ways.least, ways.masks, ways.shareable), (16, 0, 7, 0xc000));

        let lock = Lock::acquire(procs.root(), dir.path()).unwrap();
        let (mut log, class) =
            (UndoLog::create(&procs, &lock).unwrap(), resctrl.class("consolidator-1"));
        write(&resctrl, "consolidator-1/tasks", "");
        let classes = [(class.clone(), (0xf000, vec![4242]))].into();
        resctrl.apply(&procs, &mut log, Some(0x0fff), Some(&[17].into()), &classes).unwrap();
        let on_one = ids().map(|id| (id, if id == 17 { 0x0fff } else { 0xffff }));
        assert_eq!(masks(&resctrl.root), Some(on_one.collect()));
        resctrl.apply(&procs, &mut log, Some(0x0fff), None, &classes).unwrap();
        let all = |mask| Some(ids().map(|id| (id, mask)).collect());
        assert_eq!((masks(&resctrl.root), masks(&class)), (all(0x0fff), all(0xf000)));
        assert_eq!(text(class.join("tasks")).unwrap(), "4242");
        // The kernel's files go with their directory.
        ["tasks", "schemata"]
            .into_iter()
            .for_each(|file| fs::remove_file(class.join(file)).unwrap());
        crate::restore(procs.root(), &lock).unwrap();
        assert_eq!((masks(&resctrl.root), class.exists()), (all(0xffff), false));

        write(&resctrl, "theirs/schemata", "L3:0=f");
        assert!(resctrl.ways().unwrap_err().contains("someone else"));
    }

    #[test]
    fn a_counter_that_is_no_number_or_goes_back_is_a_gap() {
        let dir = tempfile::tempdir().unwrap();
        let mut resctrl = Resctrl::new(dir.path());
        assert_eq!([resctrl.take_bandwidth(), resctrl.take_bandwidth()], [None; 2]);
        write(&resctrl, "mon_data/mon_L3_00/mbm_total_bytes", "5");
        let readings = ["100", "900", "Unavailable", "1000", "2000", "7", "Error"].map(|count| {
            write(&resctrl, "mon_data/mon_L3_16/mbm_total_bytes", count);
            resctrl.take_bandwidth().is_some_and(|rate| rate > 0.0)
        });
        assert_eq!(readings, [false, true, false, false, true, false, false]);
    }
}
