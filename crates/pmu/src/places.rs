//! Turns a window's samples into profiles: follows forks and mappings, so that each sample finds
//! its group and its place.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use perf_event_open::sample::record::Record;
use types::{GroupId, Place, Profile};

use crate::background::Background;
use crate::maps::Maps;
use crate::stream::Mode;
use crate::waiting::Waiting;

/// How often the mappings of ended processes are dropped.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// How long mappings are waited for.
const PATIENCE: Duration = Duration::from_millis(100);

/// What one group did in a window.
#[derive(Clone, Debug, Default)]
pub struct Taken {
    /// Where its samples fell.
    pub profile: Profile,
    /// Slots retired since the sample before, at the same places. `None` without counters.
    pub retired: Option<Profile>,
    /// The part of its slots that were retired. `None` without counters.
    pub retiring: Option<f64>,
}

pub(crate) enum Entry {
    Sample { pid: u32, address: u64, mode: Mode, retired: Option<f64> },
    Other(Record),
}

pub(crate) struct Places {
    proc_root: PathBuf,
    pub owners: HashMap<u32, GroupId>,
    maps: HashMap<u32, Maps>,
    reading: Background<(u32, Maps)>,
    swept: Instant,
    waiting: Waiting,
    /// With its time, and the group that its stream is for, if it is for one.
    entries: Vec<(u64, Option<GroupId>, Entry)>,
}

impl Places {
    pub fn new(proc_root: &Path) -> Self {
        let (owners, maps, entries) = Default::default();
        let waiting = Waiting::new(proc_root);
        let (reading, swept) = (Background::NEW, Instant::now());
        Self { proc_root: proc_root.into(), owners, maps, reading, swept, waiting, entries }
    }

    pub fn note(&mut self, time: u64, group: Option<GroupId>, entry: Entry) {
        self.entries.push((time, group, entry));
    }

    pub fn note_record(&mut self, group: Option<GroupId>, record: Record) {
        let time = match &record {
            Record::Mmap(map) => map.record_id.as_ref().and_then(|id| id.time),
            Record::Fork(fork) => Some(fork.time),
            _ => None,
        };
        self.entries.extend(time.map(|time| (time, group, Entry::Other(record))));
    }

    /// Adds all that has been noted to the groups' profiles.
    pub fn settle(&mut self, taken: &mut BTreeMap<GroupId, Taken>) {
        let mut entries = std::mem::take(&mut self.entries);
        // A fork or a mapping may be on another CPU's ring than the samples that follow it.
        entries.sort_by_key(|(time, ..)| *time);
        self.maps.extend(self.reading.late());
        let mut count = |id, place, retired: Option<f64>| {
            let taken: &mut Taken = taken.entry(id).or_default();
            taken.profile.add(place, 1);
            if let Some(slots) = retired {
                taken.retired.get_or_insert_default().add(place, slots as u32);
            }
        };
        // These were mapped between windows.
        let mut unplaced = Vec::new();
        for (_, group, entry) in entries {
            let Entry::Sample { pid, address, mode, retired } = entry else {
                self.follow(group, entry);
                continue;
            };
            let Some(id) = group.or_else(|| self.owners.get(&pid).copied()) else { continue };
            let place = match mode {
                Mode::User => self.place(pid, address),
                Mode::Guest => Some(Place::new(b"[guest]", address)),
                Mode::Kernel => Some(Place::KERNEL),
            };
            match place {
                Some(place) => count(id, place, retired),
                None => unplaced.push((id, pid, address, retired)),
            }
        }
        let fresh = self.read_maps(unplaced.iter().map(|(_, pid, ..)| *pid).collect());
        for (id, pid, address, retired) in unplaced {
            // The samples of a process whose mappings have not come yet are dropped.
            fresh
                .get(&pid)
                .inspect(|fresh| count(id, self.place_anew(pid, address, fresh), retired));
        }
        self.waiting.look();
        for taken in taken.values_mut() {
            for profile in [&mut taken.profile].into_iter().chain(&mut taken.retired) {
                profile.mark_waiting(|place| self.waiting.has(place));
            }
        }
        if self.swept.elapsed() >= SWEEP_EVERY {
            self.maps.retain(|pid, _| self.proc_root.join(pid.to_string()).exists());
            self.swept = Instant::now();
        }
    }

    fn follow(&mut self, group: Option<GroupId>, entry: Entry) {
        match entry {
            Entry::Other(Record::Fork(fork)) if fork.task.pid != fork.parent_task.pid => {
                let Some(id) = group.or_else(|| self.owners.get(&fork.parent_task.pid).copied())
                else {
                    return;
                };
                self.owners.insert(fork.task.pid, id);
                let inherited = self.maps.get(&fork.parent_task.pid).cloned().unwrap_or_default();
                self.maps.insert(fork.task.pid, inherited);
            }
            Entry::Other(Record::Mmap(map))
                if group.is_some() || self.owners.contains_key(&map.task.pid) =>
            {
                let maps = self.maps.entry(map.task.pid).or_default();
                maps.insert(map.addr, map.addr + map.len, map.page_offset, map.file.to_bytes());
            }
            _ => {}
        }
    }

    fn read_maps(&mut self, pids: BTreeSet<u32>) -> HashMap<u32, Maps> {
        if pids.is_empty() {
            return HashMap::new();
        }
        let root = self.proc_root.clone();
        let read = pids.into_iter().map(move |pid| (pid, Maps::read(&root, pid)));
        self.reading.ask(PATIENCE, read).into_iter().collect()
    }

    fn place(&mut self, pid: u32, address: u64) -> Option<Place> {
        let maps = self.maps.get(&pid)?;
        maps.place(address).inspect(|place| self.waiting.note(*place, pid, || maps.name(address)))
    }

    /// If the process has gone, the page is noted as unknown, so that /proc is not asked about it again.
    fn place_anew(&mut self, pid: u32, address: u64, fresh: &Maps) -> Place {
        let maps = self.maps.entry(pid).or_default();
        match (maps.place(address), fresh.place(address)) {
            (Some(_), _) => {}
            (None, Some(_)) => maps.clone_from(fresh),
            (None, None) => {
                maps.insert(address & !0xfff, (address | 0xfff).saturating_add(1), 0, b"[unknown]")
            }
        }
        self.place(pid, address).unwrap_or(Place::KERNEL)
    }
}
