//! Sends the calls of an object's functions to others, in this process only.
//!
//! That takes two steps: changing the object's symbols, for those who bind to them later, and changing
//! the addresses that are bound already. Both are in read-only pages, which the process's own memory
//! file can write without making them writable.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use super::elf::{self, Object};
use super::file::{File, Path};
use super::libc;

/// A function's real address, and that of its stand-in.
pub struct Move([AtomicUsize; 2]);

impl Move {
    pub const fn new() -> Self {
        Self([const { AtomicUsize::new(0) }; 2])
    }

    pub fn from(&self) -> usize {
        self.0[0].load(SeqCst)
    }
}

pub struct Memory(File);

impl Memory {
    pub fn open() -> Option<Self> {
        File::open(&Path::of(&[b"/proc/self/mem"]), File::UPDATE).map(Self)
    }

    fn write(&self, place: *const usize, value: usize) -> Option<()> {
        self.0.write_at(place as u64, &[value as u64])
    }

    /// Has the loader find `to` for this function, if the object has it. `entry` is filled in first,
    /// so the stand-in can read it.
    pub fn redefine(&self, object: &Object, name: &[u8], entry: &Move, to: usize) -> Option<()> {
        let from = object.defines(name).unwrap_or(0);
        entry.0.iter().zip([from, to]).for_each(|(word, address)| word.store(address, SeqCst));
        object.redefinitions(name, from, to).try_for_each(|(place, value)| self.write(place, value))
    }

    /// Has one object call `to` instead of a function that it imports. `None` if it does not import that.
    pub fn rebind_import(&self, object: &Object, name: &[u8], to: usize) -> Option<()> {
        let mut places = object.bindings_of(name).peekable();
        places.peek()?;
        places.try_for_each(|place| self.write(place, to))
    }

    /// Changes every address of these functions of the object's that is bound already.
    pub fn rebind(&self, object: &Object, moves: &[Move]) -> Option<()> {
        let (code, mut all_written) = (object.code(), None);
        libc::with_objects_locked(&mut |_| {
            all_written = elf::objects().flat_map(Object::bindings).try_for_each(|(place, _)| {
                // SAFETY: the loader writes an address there.
                let bound = Some(unsafe { place.read_unaligned() }).filter(|at| code.contains(at));
                match bound.and_then(|bound| moves.iter().find(|entry| entry.from() == bound)) {
                    Some(entry) => self.write(place, entry.0[1].load(SeqCst)),
                    None => Some(()),
                }
            });
        });
        all_written
    }
}
