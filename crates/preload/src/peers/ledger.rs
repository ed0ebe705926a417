//! Reads and writes the ledger. It is never mapped, since a file that is cut short or a disk that is
//! full would then kill the program.

use fit::ledger::{ARRIVALS, COUNTED, CROWDS, KEPT, LOADS, LoadEntry, WIDTH_LOGS};
use fit::share::{WORTH_A_CPU, Wish};
use fit::width_log::{self, Change};

use crate::os::file::{File, Path};
use crate::os::sys;

/// A crowd that has lasted is taken on trust for this long, so that few processes wait to see it last.
const CROWD_MICROS: u64 = 1_000_000;

/// The other busy processes that have our limits.
pub struct Peers {
    wishes: [Wish; LOADS.rows as usize],
    count: usize,
    /// What those use, in thousandths of a CPU.
    pub used: u32,
    /// What the rest use, each of which is not worth a CPU.
    pub used_lightly: u32,
}

impl Peers {
    pub const NONE: Self = Self {
        wishes: [Wish { pid: 0, cpus: 0, serial: 0 }; LOADS.rows as usize],
        count: 0,
        used: 0,
        used_lightly: 0,
    };

    pub fn clear(&mut self) {
        (self.count, self.used, self.used_lightly) = (0, 0, 0);
    }

    pub fn wishes(&self) -> &[Wish] {
        self.wishes.get(..self.count).unwrap_or_default()
    }

    pub fn add(&mut self, entry: LoadEntry) {
        match self.wishes.get_mut(self.count).filter(|_| entry.used >= WORTH_A_CPU) {
            Some(wish) => {
                *wish = Wish { pid: entry.pid, cpus: entry.wish, serial: entry.serial };
                (self.count, self.used) = (self.count + 1, self.used + entry.used);
            }
            None => self.used_lightly += entry.used,
        }
    }
}

pub struct Ledger(File);

impl Ledger {
    pub fn open(path: &Path) -> Option<Self> {
        File::open(path, File::UPDATE).map(Self)
    }

    pub fn arrive(&self) {
        let pid = sys::pid();
        self.0.write_at(ARRIVALS.offset(pid), &[sys::now(), pid.into()]);
    }

    /// The PIDs of the processes that arrived last, newest first. Some will have ended.
    pub fn arrivals(&self) -> impl Iterator<Item = u32> + use<> {
        let mut rows = [[0; 2]; ARRIVALS.rows as usize];
        self.0.read_at(ARRIVALS.offset(0), rows.as_flattened_mut());
        core::iter::from_fn(move || {
            let [at, pid] = core::mem::take(rows.iter_mut().max_by_key(|[at, _]| *at)?);
            (at > 0).then_some(pid as u32)
        })
    }

    /// Hands over each row of the loads, with whoever has it.
    pub fn loads(&self, now: u64, mut each: impl FnMut(u32, Option<LoadEntry>)) {
        let mut rows = [[0; 4]; 128];
        for first in (0..LOADS.rows).step_by(rows.len()) {
            self.0.read_at(LOADS.offset(first), rows.as_flattened_mut());
            (first..).zip(&rows).for_each(|(row, words)| each(row, LoadEntry::read(*words, now)));
        }
    }

    /// Renews our entry, or takes the first free one from the row of our PID onwards, and lists the
    /// peers. If two take the same entry, the one who finds it overwritten takes another next time.
    pub fn publish(&self, ours: LoadEntry, peers: &mut Peers) {
        let mut best = None;
        self.loads(ours.at, |row, entry| match entry {
            Some(entry) if entry.pid != ours.pid && entry.place == ours.place => peers.add(entry),
            Some(entry) if entry.pid != ours.pid => {}
            _ => {
                let rank = (entry.is_none(), row.wrapping_sub(ours.pid) % LOADS.rows, row);
                best = Some(best.map_or(rank, |best| rank.min(best)));
            }
        });
        if let Some((_, _, row)) = best {
            self.0.write_at(LOADS.offset(row), &ours.words());
        }
    }

    pub fn has_lasting_crowd(&self, place: u64, now: u64) -> bool {
        let mut crowd = [0; 2];
        self.0.read_at(CROWDS.offset((place >> 32) as u32), &mut crowd);
        crowd[1] == place && now.abs_diff(crowd[0]) < CROWD_MICROS
    }

    pub fn note_lasting_crowd(&self, place: u64, now: u64) {
        self.0.write_at(CROWDS.offset((place >> 32) as u32), &[now, place]);
    }

    pub fn has_counted(&self, budget: u32) -> bool {
        let mut row = [0];
        self.0.read_at(COUNTED.offset(budget), &mut row);
        row == [budget.into()]
    }

    pub fn note_counted(&self, budget: u32) {
        self.0.write_at(COUNTED.offset(budget), &[budget.into()]);
    }

    /// Stores a process's change of this number, over its oldest.
    pub fn tell(&self, number: usize, change: Change) {
        let within = (number % KEPT * width_log::WORDS * 8) as u64;
        self.0.write_at(WIDTH_LOGS.offset(change.pid) + within, &change.words());
    }
}
