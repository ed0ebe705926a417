//! The loader's objects and their symbols.
//!
//! `dlsym` would do much of this, but it takes the loader's lock, may allocate, and replaces the error
//! that the program is about to ask `dlerror` for.

use core::ffi::{CStr, c_char};
use core::ops::Range;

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

    fn table<T>(&self, tag: usize) -> Option<*const T> {
        // SAFETY: the dynamic section ends with a tag of zero.
        let entries = (0..).map(|at| unsafe { *self.dynamic.add(at) });
        let mut entries = entries.take_while(|[tag, _]| *tag != 0);
        let [_, address] = entries.find(|[found, _]| *found == tag)?;
        // The loader adds the base in place, unless the section is read-only.
        Some(if address < self.base { self.base + address } else { address } as _)
    }

    /// The address of a function that it defines, in its default version.
    pub fn defines(&self, name: &[u8]) -> Option<usize> {
        let (symbols, names) = (self.table::<Symbol>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let versions = self.table::<u16>(DT_VERSYM);
        self.candidates(name)?.find_map(|at| {
            // SAFETY: the hash tables hold only indices of symbols.
            unsafe {
                let symbol = &*symbols.add(at);
                let hidden = versions.is_some_and(|versions| *versions.add(at) & 0x8000 != 0);
                let named = CStr::from_ptr(names.add(symbol.name as usize)).to_bytes() == name;
                (named && !hidden && symbol.section != 0).then(|| self.base + symbol.value)
            }
        })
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

    /// Whether it uses a symbol of another object whose name passes the test.
    pub fn imports(&self, test: impl Fn(&[u8]) -> bool) -> bool {
        let tables = self.table::<Symbol>(DT_SYMTAB).zip(self.table::<c_char>(DT_STRTAB));
        // A GNU hash table leaves out the undefined symbols, which come first.
        let hash = self.table::<u32>(DT_GNU_HASH).or_else(|| self.table(DT_HASH));
        // SAFETY: in either table, the second word is a count of symbols that exist.
        tables.zip(hash).is_some_and(|((symbols, names), hash)| unsafe {
            let symbols = (1..*hash.add(1) as usize).map(|at| &*symbols.add(at));
            let mut undefined = symbols.filter(|symbol| symbol.section == 0);
            undefined.any(|symbol| test(CStr::from_ptr(names.add(symbol.name as usize)).to_bytes()))
        })
    }

    /// Its loaded segments, and whether each is writable. There are none for a program that is not
    /// relocatable, or if the headers are not in the first page.
    pub fn segments(&self) -> impl Iterator<Item = (Range<usize>, bool)> {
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
        loaded.map(|segment| {
            let start = self.base + segment.address;
            (start..start + segment.size, segment.flags & WRITABLE != 0)
        })
    }
}
