//! Adds up written pages by mapping and by interval, and prints them.

use std::collections::{BTreeMap, BTreeSet};

use api::base::{row, table, tame_line};
use bytesize::ByteSize;
use procfs::process::{MMapPath, MemoryMap};
use serde::Serialize;

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Mapping {
    name: String,
    start: u64,
    bytes: u64,
    /// Of the pages that were seen written, each once.
    written_bytes: u64,
    /// Samples; or for a source of pages, the pages written in each interval, summed.
    hits: u64,
    #[serde(skip)]
    pages: BTreeSet<u64>,
}

#[derive(Serialize)]
struct Interval {
    end_s: f64,
    written_bytes: u64,
}

#[derive(Serialize)]
pub struct Writes {
    version: u32,
    pid: i32,
    source: &'static str,
    /// What the source shows, and what it misses.
    about: String,
    /// Why better sources were passed over.
    pub notes: Vec<String>,
    pub lost_samples: Option<u64>,
    mappings: Vec<Mapping>,
    working_set: Vec<Interval>,
}

fn name(path: &MMapPath) -> String {
    match path {
        MMapPath::Path(path) => path.display().to_string(),
        MMapPath::Other(name) => format!("[{name}]"),
        other => format!("[{other:?}]").to_lowercase(),
    }
}

impl Writes {
    pub fn new(pid: i32, source: &'static str, about: String) -> Self {
        let (notes, mappings, working_set) = Default::default();
        Self {
            version: VERSION,
            pid,
            source,
            about,
            notes,
            lost_samples: None,
            mappings,
            working_set,
        }
    }

    /// Ends an interval. `hits` are by page.
    pub fn add(&mut self, end_s: f64, hits: &BTreeMap<u64, u64>, maps: &[MemoryMap]) {
        let size = procfs::page_size();
        self.working_set.push(Interval { end_s, written_bytes: hits.len() as u64 * size });
        let mut by_mapping: BTreeMap<Option<usize>, Vec<(u64, u64)>> = BTreeMap::new();
        for (&page, &count) in hits {
            let at = maps.partition_point(|map| map.address.1 <= page);
            let within = maps.get(at).is_some_and(|map| map.address.0 <= page);
            by_mapping.entry(within.then_some(at)).or_default().push((page, count));
        }
        for (at, pages) in by_mapping {
            let (name, (start, end)) = match at {
                Some(at) => (name(&maps[at].pathname), maps[at].address),
                None => ("[since unmapped]".into(), (0, 0)),
            };
            // A heap grows at its end, and a stack at its start.
            let same = |known: &Mapping| {
                known.name == name && (known.start == start || known.start + known.bytes == end)
            };
            let at = self.mappings.iter().position(same).unwrap_or_else(|| {
                let (written_bytes, hits, pages) = Default::default();
                self.mappings.push(Mapping { name, start, bytes: 0, written_bytes, hits, pages });
                self.mappings.len() - 1
            });
            let mapping = &mut self.mappings[at];
            mapping.hits += pages.iter().map(|(_, count)| count).sum::<u64>();
            mapping.pages.extend(pages.iter().map(|(page, _)| page));
            (mapping.start, mapping.bytes) = (start, end - start);
            mapping.written_bytes = mapping.pages.len() as u64 * size;
        }
        self.mappings.sort_by_key(|mapping| std::cmp::Reverse(mapping.hits));
    }

    pub fn text(&self) -> String {
        let all = self.mappings.iter().map(|mapping| mapping.hits).sum::<u64>() as f64;
        let mappings = self.mappings.iter().map(|m| {
            let (start, share) = (format!("{:x}", m.start), m.hits as f64 / all * 100.0);
            let [size, written] = [m.bytes, m.written_bytes].map(ByteSize);
            row![start, size, written, format!("{share:.1}%"), tame_line(&m.name)]
        });
        let heading = row!["ADDRESS", "SIZE", "WRITTEN", "SHARE", "MAPPING"];
        let intervals = self.working_set.iter();
        let intervals =
            intervals.map(|i| row![format!("{:.1} s", i.end_s), ByteSize(i.written_bytes)]);
        let mut lines = vec![format!("source: {} ({})", self.source, self.about)];
        lines.extend(self.lost_samples.map(|lost| format!("lost samples: {lost}")));
        lines.extend(self.notes.iter().map(|note| format!("note: {}", tame_line(note))));
        format!(
            "{}\n\n{}\n\n{}",
            lines.join("\n"),
            table([heading].into_iter().chain(mappings)),
            table([row!["UNTIL", "WORKING SET"]].into_iter().chain(intervals))
        )
    }
}
