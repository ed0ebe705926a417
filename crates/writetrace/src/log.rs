//! The kept checkpoints: a full one first, and after it, full ones or the chunks that changed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use fixedbitset::FixedBitSet;

use crate::error::Error;

/// Names one state of one region. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Checkpoint(u64);

#[derive(Debug)]
struct Entry {
    id: Checkpoint,
    /// The chunks that `data` holds, in that order. `None` if it holds all.
    chunks: Option<Vec<u32>>,
    data: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct Log {
    chunk: usize,
    entries: VecDeque<Entry>,
    /// Entries are numbered from the first there ever was. These are the oldest that is kept, and
    /// the newest full one.
    first: u64,
    last_full: u64,
    /// For each chunk, the entry with its latest copy and its slot there. An entry up to
    /// `last_full` stands for that one. This saves a checkpoint the walk back.
    homes: Vec<(u64, u32)>,
}

impl Log {
    pub fn new(chunks: usize, chunk: usize) -> Self {
        let homes = vec![(0, 0); chunks];
        Self { chunk, entries: VecDeque::new(), first: 0, last_full: 0, homes }
    }

    fn bytes(&self, slot: usize) -> Range<usize> {
        slot * self.chunk..(slot + 1) * self.chunk
    }

    pub fn kept(&self) -> impl Iterator<Item = Checkpoint> {
        self.entries.iter().map(|entry| entry.id)
    }

    pub fn stored_bytes(&self) -> usize {
        let index = |entry: &Entry| entry.chunks.as_deref().map_or(0, size_of_val);
        self.entries.iter().map(|entry| entry.data.len() + index(entry)).sum()
    }

    pub fn find(&self, id: Checkpoint) -> Result<usize, Error> {
        self.entries.binary_search_by_key(&id, |entry| entry.id).map_err(|_| Error::NotKept)
    }

    fn push(&mut self, chunks: Option<Vec<u32>>, data: Vec<u8>) -> Checkpoint {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = Checkpoint(NEXT.fetch_add(1, Ordering::Relaxed));
        self.entries.push_back(Entry { id, chunks, data });
        id
    }

    pub fn add_full(&mut self, memory: &[u8]) -> Checkpoint {
        self.last_full = self.first + self.entries.len() as u64;
        self.push(None, memory.to_vec())
    }

    /// Keeps those of the `dirty` chunks that differ from their latest copies.
    pub fn add(&mut self, memory: &[u8], dirty: &FixedBitSet) -> Checkpoint {
        if self.entries.is_empty() {
            return self.add_full(memory);
        }
        let differs = |&chunk: &usize| {
            let (entry, slot) = match self.homes[chunk] {
                (entry, slot) if entry > self.last_full => (entry, slot as usize),
                _ => (self.last_full, chunk),
            };
            let saved = &self.entries[(entry - self.first) as usize].data;
            saved[self.bytes(slot)] != memory[self.bytes(chunk)]
        };
        let chunks: Vec<u32> = dirty.ones().filter(differs).map(|chunk| chunk as u32).collect();
        let mut data = Vec::with_capacity(chunks.len() * self.chunk);
        for (slot, &chunk) in chunks.iter().enumerate() {
            data.extend_from_slice(&memory[self.bytes(chunk as usize)]);
            self.homes[chunk as usize] = (self.first + self.entries.len() as u64, slot as u32);
        }
        self.push(Some(chunks), data)
    }

    /// Adds the chunks that may have changed since entry `at`.
    pub fn changed_since(&self, at: usize, changed: &mut FixedBitSet) {
        for entry in self.entries.range(at + 1..) {
            match &entry.chunks {
                Some(chunks) => chunks.iter().for_each(|&chunk| changed.insert(chunk as usize)),
                None => changed.insert_range(..),
            }
        }
    }

    /// Walks back from entry `at`, and hands over the newest copy of each `wanted` chunk with its
    /// place in memory. With `cut`, the entries after `at` are dropped; `wanted` must then have
    /// every chunk that changed in them.
    pub fn walk_back(
        &mut self,
        at: usize,
        mut wanted: FixedBitSet,
        cut: bool,
        mut each: impl FnMut(Range<usize>, &[u8]),
    ) {
        let (mut left, size) = (wanted.count_ones(..), self.chunk);
        for (index, entry) in self.entries.range(..=at).enumerate().rev() {
            let number = self.first + index as u64;
            let mut hand = |chunk: usize, slot: usize| {
                each(chunk * size..(chunk + 1) * size, &entry.data[slot * size..][..size]);
                if cut {
                    self.homes[chunk] = (number, slot as u32);
                }
            };
            let Some(chunks) = &entry.chunks else {
                wanted.ones().for_each(|chunk| hand(chunk, chunk));
                break;
            };
            for (slot, chunk) in chunks.iter().map(|&chunk| chunk as usize).enumerate() {
                if wanted.contains(chunk) {
                    hand(chunk, slot);
                    wanted.remove(chunk);
                    left -= 1;
                }
            }
            if left == 0 {
                break;
            }
        }
        if cut {
            self.entries.truncate(at + 1);
            if self.last_full > self.first + at as u64 {
                self.last_full = self.first + self.full_before(at) as u64;
            }
        }
    }

    fn full_before(&self, at: usize) -> usize {
        self.entries.range(..=at).rposition(|entry| entry.chunks.is_none()).unwrap_or(0)
    }

    /// Drops the entries before `at`, which becomes a full one.
    pub fn prune(&mut self, at: usize) {
        let full = self.full_before(at);
        let mut data = std::mem::take(&mut self.entries[full].data);
        for entry in self.entries.range(full + 1..at + 1) {
            for (slot, &chunk) in entry.chunks.iter().flatten().enumerate() {
                data[self.bytes(chunk as usize)].copy_from_slice(&entry.data[self.bytes(slot)]);
            }
        }
        self.entries.drain(..at);
        (self.entries[0].chunks, self.entries[0].data) = (None, data);
        self.first += at as u64;
        self.last_full = self.last_full.max(self.first);
    }
}
