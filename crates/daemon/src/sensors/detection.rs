//! Feeds the detector, from counters or from a file of recorded counts.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::time::Instant;

use api::base::{proc_root, sys_root};
use api::formats::counts::Recorded;
use pmu::{CacheWatch, Description};
use scheduler::{Detection, Detector};
use serde::Deserialize;
use types::{CpuSet, GroupId};

/// Of a replayed file, this much is read at a time.
const MOST_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct Replayed {
    pid: i32,
    #[serde(flatten)]
    counts: Recorded,
}

enum Source {
    Counters(CacheWatch),
    /// With the part of a line that has been read so far.
    Replay(BufReader<File>, Vec<u8>),
}

pub struct DetectorFeed {
    source: Result<Source, String>,
    detector: Detector,
    /// Each group's processes at the last look.
    members: BTreeMap<GroupId, Vec<i32>>,
    looked_at: Instant,
    /// Why the last replayed line was passed over.
    fault: Option<String>,
}

impl DetectorFeed {
    /// `None` unless it is configured.
    pub fn open(settings: &Detection, cpus: &CpuSet) -> Option<Self> {
        settings.thresholds?;
        let source = match &settings.replay {
            Some(path) if !path.is_file() => {
                Err(format!("{} is not a regular file", path.display()))
            }
            Some(path) => File::open(path)
                .map(|file| Source::Replay(BufReader::new(file), Vec::new()))
                .map_err(|error| format!("cannot read {}: {error}", path.display())),
            None => CacheWatch::open(
                &Description::read(proc_root(), sys_root()),
                cpus,
                settings.least_window,
            )
            .map(Source::Counters),
        };
        let watch = Self {
            source,
            detector: Detector::default(),
            members: BTreeMap::new(),
            looked_at: Instant::now(),
            fault: None,
        };
        watch.note().inspect(|note| tracing::warn!("{note}"));
        Some(watch)
    }

    /// `counters`, `replay` or `unavailable`.
    pub fn state(&self) -> &'static str {
        match self.source {
            Ok(Source::Counters(ref watch)) if watch.is_starved() => "unavailable",
            Ok(Source::Counters(_)) => "counters",
            Ok(Source::Replay(..)) => "replay",
            Err(_) => "unavailable",
        }
    }

    pub fn note(&self) -> Option<String> {
        match (&self.source, &self.fault) {
            (Err(cause), _) => Some(format!("the detector is unavailable: {cause}")),
            (Ok(Source::Counters(watch)), _) if watch.is_starved() => Some(
                "the detector is unavailable: its events get no counters; stop other users of perf, or set kernel.nmi_watchdog=0".into(),
            ),
            (_, Some(fault)) => Some(format!("the detector passed over a replayed line: {fault}")),
            (Ok(Source::Replay(..)), _) => {
                Some("the detector reads replayed counts, and measures nothing".into())
            }
            _ => None,
        }
    }

    /// Takes in the counts since the last call, for these groups' processes. Returns a suspected
    /// process for each group that has one.
    pub fn suspects(
        &mut self,
        members: BTreeMap<GroupId, Vec<i32>>,
        settings: &Detection,
    ) -> BTreeMap<GroupId, i32> {
        self.detector.pass(std::mem::replace(&mut self.looked_at, Instant::now()).elapsed());
        let before = std::mem::replace(&mut self.members, members);
        for (id, pids) in &self.members {
            let earlier = before.get(id).map_or(&[][..], Vec::as_slice);
            for pid in pids.iter().filter(|pid| !earlier.contains(pid)) {
                let stat = procfs::process::Process::new(*pid).and_then(|process| process.stat());
                let parent = [stat.map_or(0, |stat| stat.ppid)];
                // An orphan could be anyone's, so it starts with the worst score of its group.
                let known = self.detector.is_suspected(parent[0]).is_some();
                self.detector.watch(*pid, if known { &parent } else { earlier });
            }
        }
        let live: BTreeSet<i32> = self.members.values().flatten().copied().collect();
        self.detector.retain(|pid| live.contains(&pid));
        self.read(settings);
        let suspect = |(id, pids): (&GroupId, &Vec<i32>)| {
            Some((*id, *pids.iter().find(|pid| self.detector.is_suspected(**pid) == Some(true))?))
        };
        self.members.iter().filter_map(suspect).collect()
    }

    fn read(&mut self, settings: &Detection) {
        match &mut self.source {
            Ok(Source::Counters(watch)) => {
                watch.drain(|pid, counts| self.detector.add(pid as i32, counts, settings))
            }
            Ok(Source::Replay(file, line)) => {
                let mut file = file.take(MOST_BYTES);
                while file.read_until(b'\n', line).is_ok() && line.ends_with(b"\n") {
                    match String::from_utf8_lossy(&std::mem::take(line))
                        .trim_start_matches('\u{feff}')
                        .trim()
                    {
                        "" => {}
                        text => match serde_json::from_str(text) {
                            Ok(Replayed { pid, counts }) => {
                                self.detector.add(pid, counts.0, settings)
                            }
                            Err(error) => self.fault = Some(error.to_string()),
                        },
                    }
                }
                line.truncate(MOST_BYTES as usize);
            }
            Err(_) => {}
        }
    }
}
