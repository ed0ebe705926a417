//! The loader's objects and their symbols.
//!
//! `dlsym` would do much of this, but it takes the loader's lock, may allocate, and replaces the error
//! that the program is about to ask `dlerror` for.

use core::ffi::{CStr, c_char};
use core::ops::Range;
use core::sync::atomic::AtomicU64;

const DT_PLTRELSZ: usize = 2;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_HASH: usize = 4;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;

/// The public start of glibc's `link_map`. One is valid until its object is unloaded.
#[repr(C)]
pub struct Object {
    base: usize,
    name: *const c_char,
    dynamic: *const [usize; 2],
    next: *const Object,
}

#[repr(C)]
struct Debug {
    version: i32,
    first: *const Object,
}

#[repr(C)]
struct Symbol {
    name: u32,
    kind: [u8; 2],
    section: u16,
    value: usize,
    size: usize,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

unsafe extern "C" {
    static _r_debug: Debug;
    /// The linker's name for this library's own dynamic section.
    static _DYNAMIC: [usize; 2];
}

/// The objects in the order of loading. Those that were loaded at the start are never unloaded. To go
/// past them safely, the loader's list must be locked.
pub fn objects() -> impl Iterator<Item = &'static Object> {
    // SAFETY: the loader keeps the list valid before any of our code runs.
    core::iter::successors(unsafe { _r_debug.first.as_ref() }, |object| unsafe {
        object.next.as_ref()
    })
}

/// The objects whose symbols this library's hide.
pub fn after_us() -> impl Iterator<Item = &'static Object> {
    objects().skip_while(|object| object.dynamic != &raw const _DYNAMIC).skip(1)
}

impl Object {
    pub fn path(&self) -> &[u8] {
        // SAFETY: every object has a name, though the program's own is empty.
        unsafe { CStr::from_ptr(self.name) }.to_bytes()
    }

    pub fn file(&self) -> &[u8] {
        self.path().rsplit(|byte| *byte == b'/').next().unwrap_or_default()
    }

    /// Addresses that take in all its code, since linkers put that before the dynamic section.
    pub fn code(&self) -> Range<usize> {
        self.base..self.dynamic as usize
    }

    fn entry(&self, tag: usize) -> Option<usize> {
        // SAFETY: the dynamic section ends with a tag of zero.
        let entries = (0..).map(|at| unsafe { *self.dynamic.add(at) });
        let mut entries = entries.take_while(|[tag, _]| *tag != 0);
        entries.find(|[found, _]| *found == tag).map(|[_, value]| value)
    }

    fn table<T>(&self, tag: usize) -> Option<*const T> {
        let address = self.entry(tag)?;
        // The loader adds the base in place, unless the section is read-only.
        Some(if address < self.base { self.base + address } else { address } as _)
    }

    fn definition(&self, name: &[u8]) -> Option<&Symbol> {
        let (symbols, names) = (self.table::<Symbol>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let versions = self.table::<u16>(DT_VERSYM);
        self.candidates(name)?.find_map(|at| {
            // SAFETY: the hash tables hold only indices of symbols.
            unsafe {
                let symbol = &*symbols.add(at);
                let hidden = versions.is_some_and(|versions| *versions.add(at) & 0x8000 != 0);
                let named = CStr::from_ptr(names.add(symbol.name as usize)).to_bytes() == name;
                (named && !hidden && symbol.section != 0).then_some(symbol)
            }
        })
    }

    /// The address of a function that it defines, in its default version.
    pub fn defines(&self, name: &[u8]) -> Option<usize> {
        Some(self.base.wrapping_add(self.definition(name)?.value))
    }

    /// Where to write what, for the loader to find this function at another address.
    pub fn redefinition(&self, name: &[u8], address: usize) -> Option<(*const usize, usize)> {
        Some((&raw const self.definition(name)?.value, address.wrapping_sub(self.base)))
    }

    /// Each place where the loader writes a symbol's address, with the symbol's index.
    pub fn bindings(&self) -> impl Iterator<Item = (*const usize, usize)> {
        let table = |tag, size| match self.table::<[usize; 3]>(tag).zip(self.entry(size)) {
            // SAFETY: the table has this size.
            Some((start, size)) => unsafe {
                core::slice::from_raw_parts(start, size / size_of::<[usize; 3]>())
            },
            None => &[],
        };
        // Those that name no symbol come first, and are the most by far.
        let data = table(DT_RELA, DT_RELASZ).iter().skip(self.entry(DT_RELACOUNT).unwrap_or(0));
        let all = data.chain(table(DT_JMPREL, DT_PLTRELSZ));
        all.map(|[offset, info, _]| (self.base.wrapping_add(*offset) as _, info >> 32))
            .filter(|(_, symbol)| *symbol > 0)
    }

    /// The symbols that could have this name: one chain of the GNU hash table, or else all.
    fn candidates(&self, name: &[u8]) -> Option<Range<usize>> {
        // SAFETY: this follows the layout of the two tables, which the loader has used already.
        unsafe {
            let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
                return Some(0..*self.table::<u32>(DT_HASH)?.add(1) as usize);
            };
            let [buckets, first, filter] = table.cast::<[u32; 3]>().read().map(|n| n as usize);
            let hash = name
                .iter()
                .fold(5381_u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(u32::from(*byte)));
            let heads = table.add(4 + 2 * filter);
            let head = *heads.add((hash as usize).checked_rem(buckets)?) as usize;
            let chain = heads.add(buckets).add(head.checked_sub(first).filter(|_| head > 0)?);
            Some(head..head + (0..).position(|at| *chain.add(at) & 1 == 1)? + 1)
        }
    }

    /// The names of the symbols that it takes from other objects.
    pub fn imports(&self) -> impl Iterator<Item = &[u8]> {
        let tables = self.table::<Symbol>(DT_SYMTAB).zip(self.table::<c_char>(DT_STRTAB));
        let hash = self.table::<u32>(DT_GNU_HASH).or_else(|| self.table(DT_HASH));
        // SAFETY: in either table, the second word is a count of symbols that exist. In GNU's it is
        // that of the undefined ones, which come first, but it is 1 if the object defines none.
        let count = match hash.map_or(0, |hash| unsafe { *hash.add(1) } as usize) {
            1 => self.bindings().map(|(_, symbol)| symbol + 1).max().unwrap_or(0),
            count => count,
        };
        (1..count).filter_map(move |at| {
            let (symbols, names) = tables?;
            // SAFETY: as above.
            unsafe {
                let symbol = &*symbols.add(at);
                (symbol.section == 0)
                    .then(|| CStr::from_ptr(names.add(symbol.name as usize)).to_bytes())
            }
        })
    }

    /// The words of each of its writable segments. There are none for a program that is not
    /// relocatable, or if the headers are not in the first page.
    pub fn data(&self) -> impl Iterator<Item = &[AtomicU64]> {
        const PT_LOAD: u32 = 1;
        const WRITABLE: u32 = 2;
        // SAFETY: a shared object's first page is mapped at its base, and nothing past it is read.
        let headers = (self.base != 0).then(|| unsafe {
            let offset = *((self.base + 32) as *const usize);
            let count = usize::from(*((self.base + 56) as *const u16));
            let fits = offset.saturating_add(count * size_of::<Segment>()) <= 4096;
            fits.then(|| core::slice::from_raw_parts((self.base + offset) as *const Segment, count))
        });
        let loaded = headers.flatten().unwrap_or_default().iter().filter(|s| s.kind == PT_LOAD);
        loaded.filter(|segment| segment.flags & WRITABLE != 0).map(|segment| {
            let start = (self.base + segment.address).next_multiple_of(8);
            let words = (self.base + segment.address + segment.size).saturating_sub(start) / 8;
            // SAFETY: the segment is mapped for as long as the object is.
            unsafe { core::slice::from_raw_parts(start as *const AtomicU64, words) }
        })
    }
}
