//! Reads the module's rings, one for each CPU.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};

use crate::abi;

/// Something that happened on a CPU.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Where.
    pub cpu: u32,
    /// When, by that CPU's time stamp counter.
    pub tsc: u64,
    /// To which thread, in the first PID namespace.
    pub tid: i32,
    /// What.
    pub what: What,
}

/// The kinds of [`Record`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum What {
    /// A thread of this group got the CPU.
    In(u32),
    /// It left the CPU, to wait.
    Blocked(u32),
    /// It left the CPU, and could have gone on.
    Preempted(u32),
    /// It wrote within this range.
    Store {
        /// The first address.
        base: u64,
        /// No fewer bytes than were written.
        size: u32,
    },
}

/// A session's records. They keep the session open.
#[derive(Debug)]
pub struct Rings {
    map: MmapRaw,
    cpus: u32,
    records: u32,
}

fn ring_bytes(records: u32) -> usize {
    abi::HEADER_BYTES + records as usize * size_of::<abi::Record>()
}

impl Rings {
    pub(crate) fn map(file: &File, cpus: u32, records: u32) -> io::Result<Self> {
        let map = MmapOptions::new().len(cpus as usize * ring_bytes(records)).map_raw(file)?;
        Ok(Self { map, cpus, records })
    }

    fn at(&self, cpu: u32, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(cpu as usize * ring_bytes(self.records) + offset)
    }

    fn word(&self, cpu: u32, offset: usize) -> &AtomicU64 {
        // SAFETY: it is an aligned word of a header in our mapping, and the kernel's accesses to
        // it are atomic too.
        unsafe { AtomicU64::from_ptr(self.at(cpu, offset).cast()) }
    }

    /// Hands over the waiting records, CPU by CPU, each CPU's in order.
    pub fn drain(&mut self, mut take: impl FnMut(Record)) {
        for cpu in 0..self.cpus {
            let head = self.word(cpu, offset_of!(abi::Header, head)).load(Ordering::Acquire);
            let tail = self.word(cpu, offset_of!(abi::Header, tail));
            let records = self.at(cpu, abi::HEADER_BYTES).cast::<abi::Record>();
            for number in tail.load(Ordering::Relaxed)..head {
                // SAFETY: it is in this ring, and the kernel leaves it be until the tail passes it.
                let record = unsafe { records.add(number as usize % self.records as usize).read() };
                let what = match record.kind {
                    abi::RECORD_IN => What::In(record.group),
                    abi::RECORD_BLOCKED => What::Blocked(record.group),
                    abi::RECORD_PREEMPTED => What::Preempted(record.group),
                    abi::RECORD_STORE => What::Store { base: record.base, size: record.size },
                    _ => continue,
                };
                take(Record { cpu, tsc: record.tsc, tid: record.tid, what });
            }
            tail.store(head, Ordering::Release);
        }
    }

    /// Records dropped so far, because a ring was full.
    pub fn lost(&self) -> u64 {
        let lost = |cpu| self.word(cpu, offset_of!(abi::Header, lost)).load(Ordering::Relaxed);
        (0..self.cpus).map(lost).sum()
    }
}
