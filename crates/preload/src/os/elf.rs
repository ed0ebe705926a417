//! The loader's objects and their symbols.
//!
//! `dlsym` would do much of this, but it takes the loader's lock, may allocate, and replaces the error
//! that the program is about to ask `dlerror` for.

use core::ffi::{CStr, c_char};
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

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
const DT_VERDEF: usize = 0x6fff_fffc;
const DT_VERNEED: usize = 0x6fff_fffe;
const PT_LOAD: u32 = 1;
const EXECUTABLE: u32 = 1;
const WRITABLE: u32 = 2;
/// In a symbol's version: it is not the default one.
const HIDDEN: u16 = 0x8000;
/// The kinds of relocation that write a symbol's address: in data, in the GOT and for the PLT.
const ADDRESSES: [u32; 3] =
    if cfg!(target_arch = "x86_64") { [1, 6, 7] } else { [257, 1025, 1026] };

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
pub struct Segment {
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

fn from_us() -> impl Iterator<Item = &'static Object> {
    objects().skip_while(|object| object.dynamic != &raw const _DYNAMIC)
}

/// The program, and the libraries that are preloaded before this one.
pub fn up_to_us() -> impl Iterator<Item = &'static Object> {
    objects().take_while(|object| object.dynamic != &raw const _DYNAMIC)
}

pub fn us() -> Option<&'static Object> {
    from_us().next()
}

static IS_LATE: AtomicBool = AtomicBool::new(false);

/// Call first, if a running program has loaded this library. The C library then comes before it.
pub fn note_late_load() {
    IS_LATE.store(true, Relaxed);
}

/// The objects whose symbols this library's hide, or would have hidden.
pub fn after_us() -> impl Iterator<Item = &'static Object> {
    up_to_us().take_while(|_| IS_LATE.load(Relaxed)).chain(from_us().skip(1))
}

/// The records of a table of versions. Each has the distance to the next, or zero, in this word.
fn chain(first: Option<*const u32>, word: usize) -> impl Iterator<Item = *const u32> {
    // SAFETY: the loader has followed the same links.
    core::iter::successors(first, move |record| unsafe {
        Some(*record.add(word) as usize).filter(|step| *step != 0).map(|step| record.byte_add(step))
    })
}

/// A name from the loader's tables.
fn text(name: *const c_char) -> &'static [u8] {
    // SAFETY: each ends in a zero, and lasts as long as its object.
    unsafe { CStr::from_ptr(name) }.to_bytes()
}

impl Object {
    /// The program's own is empty.
    pub fn path(&self) -> &[u8] {
        text(self.name)
    }

    pub fn file(&self) -> &[u8] {
        super::file::name(self.path())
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

    /// The symbol at an index that the object's own tables give, with its name and its version.
    fn symbol(&self) -> impl Fn(usize) -> Option<(&'static Symbol, *const c_char, u16)> + use<> {
        let tables = self.table::<Symbol>(DT_SYMTAB).zip(self.table::<c_char>(DT_STRTAB));
        let versions = self.table::<u16>(DT_VERSYM);
        // SAFETY: the index is that of a symbol.
        move |at| unsafe {
            let (symbols, names) = tables?;
            let symbol = &*symbols.add(at);
            Some((symbol, names.add(symbol.name as usize), versions.map_or(0, |all| *all.add(at))))
        }
    }

    /// Its definitions of a name, with their versions.
    fn definitions(&self, name: &[u8]) -> impl Iterator<Item = (&'static Symbol, u16)> {
        let found = self.candidates(name).into_iter().flatten().filter_map(self.symbol());
        found
            .filter(move |(symbol, found, _)| symbol.section != 0 && text(*found) == name)
            .map(|(symbol, _, version)| (symbol, version))
    }

    /// The address of a symbol that it defines, in its default version.
    pub fn defines(&self, name: &[u8]) -> Option<usize> {
        let (symbol, _) = self.definitions(name).find(|(_, version)| version & HIDDEN == 0)?;
        Some(self.base.wrapping_add(symbol.value))
    }

    /// Whether it has other code for a name than that at this address.
    pub fn has_other_versions(&self, name: &[u8], address: usize) -> bool {
        self.definitions(name).any(|(symbol, _)| self.base.wrapping_add(symbol.value) != address)
    }

    /// The address of the version of a function that `user` was linked to.
    pub fn defines_for(&self, name: &[u8], user: &Object) -> Option<usize> {
        let (_, wanted) = user.versioned_imports().find(|(found, _)| *found == name)?;
        let (their_names, names) =
            (user.table::<c_char>(DT_STRTAB)?, self.table::<c_char>(DT_STRTAB)?);
        // SAFETY: this follows the layouts of Verneed, Vernaux, Verdef and Verdaux.
        let version = unsafe {
            let files = chain(user.table(DT_VERNEED), 3);
            let mut needs =
                files.flat_map(|file| chain(Some(file.byte_add(*file.add(2) as usize)), 3));
            let need = needs.find(|need| *need.cast::<u16>().add(3) == wanted & !HIDDEN)?;
            let wanted = text(their_names.add(*need.add(2) as usize));
            let name_of = |found: *const u32| {
                text(names.add(*found.byte_add(*found.add(3) as usize) as usize))
            };
            *chain(self.table(DT_VERDEF), 4)
                .find(|found| name_of(*found) == wanted)?
                .cast::<u16>()
                .add(2)
        };
        let (symbol, _) = self.definitions(name).find(|(_, found)| found & !HIDDEN == version)?;
        Some(self.base.wrapping_add(symbol.value))
    }

    /// Where to write what, for the loader to find a function at the address `to` instead of `from`.
    pub fn redefinitions(
        &self,
        name: &[u8],
        from: usize,
        to: usize,
    ) -> impl Iterator<Item = (*const usize, usize)> {
        let there = self
            .definitions(name)
            .filter(move |(symbol, _)| self.base.wrapping_add(symbol.value) == from);
        there.map(move |(symbol, _)| (&raw const symbol.value, to.wrapping_sub(self.base)))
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
        all.filter(|[_, info, _]| ADDRESSES.contains(&(*info as u32)))
            .map(|[offset, info, _]| (self.base.wrapping_add(*offset) as _, info >> 32))
            .filter(|(_, symbol)| *symbol > 0)
    }

    /// Those of them that are for the symbol of this name.
    pub fn bindings_of(&self, name: &[u8]) -> impl Iterator<Item = *const usize> {
        let symbol = self.symbol();
        let is_named = move |at| symbol(at).is_some_and(|(_, found, _)| text(found) == name);
        self.bindings().filter(move |(_, at)| is_named(*at)).map(|(place, _)| place)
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
        self.versioned_imports().map(|(name, _)| name)
    }

    fn versioned_imports(&self) -> impl Iterator<Item = (&[u8], u16)> {
        let hash = self.table::<u32>(DT_GNU_HASH).or_else(|| self.table(DT_HASH));
        // SAFETY: in either table, the second word is a count of symbols that exist. In GNU's it is
        // that of the undefined ones, which come first, but it is 1 if the object defines none.
        let count = match hash.map_or(0, |hash| unsafe { *hash.add(1) } as usize) {
            1 => self.bindings().map(|(_, symbol)| symbol + 1).max().unwrap_or(0),
            count => count,
        };
        let undefined =
            (1..count).filter_map(self.symbol()).filter(|(symbol, ..)| symbol.section == 0);
        undefined.map(|(_, name, version)| (text(name), version))
    }

    /// Whether it is the object that the loader describes with this base and this name.
    pub fn is(&self, base: usize, name: usize) -> bool {
        (self.base, self.name as usize) == (base, name)
    }

    /// The bytes of those of its `segments` that hold its constants. Older linkers put them with the code.
    pub fn constants(&self, segments: &[Segment]) -> impl Iterator<Item = &[u8]> {
        let fixed = segments.iter().filter(|s| s.kind == PT_LOAD && s.flags & WRITABLE == 0);
        let are_apart = fixed.clone().any(|segment| segment.flags & EXECUTABLE == 0);
        // SAFETY: the segment is mapped for as long as the object is.
        fixed.filter(move |segment| !are_apart || segment.flags & EXECUTABLE == 0).map(
            |segment| unsafe {
                core::slice::from_raw_parts(
                    self.base.wrapping_add(segment.address) as *const u8,
                    segment.file_size,
                )
            },
        )
    }

    /// Its loaded segments that have this flag. It takes no lock. There are none for a program that is
    /// not relocatable, or if the headers are not in the first page.
    fn segments(&self, flag: u32) -> impl Iterator<Item = &Segment> {
        // SAFETY: a shared object's first page is mapped at its base, and nothing past it is read.
        let headers = (self.base != 0).then(|| unsafe {
            let offset = *((self.base + 32) as *const usize);
            let count = usize::from(*((self.base + 56) as *const u16));
            let fits = offset.saturating_add(count * size_of::<Segment>()) <= 4096;
            fits.then(|| core::slice::from_raw_parts((self.base + offset) as *const Segment, count))
        });
        let loaded = headers.flatten().unwrap_or_default().iter().filter(|s| s.kind == PT_LOAD);
        loaded.filter(move |segment| segment.flags & flag != 0)
    }

    /// Its code from this address to the end of the segment.
    pub fn code_from(&self, address: usize) -> Option<&[u8]> {
        self.segments(EXECUTABLE).find_map(|segment| {
            let past = address.checked_sub(self.base + segment.address)?;
            let length = segment.file_size.checked_sub(past)?;
            // SAFETY: the segment is mapped for as long as the object is.
            Some(unsafe { core::slice::from_raw_parts(address as *const u8, length) })
        })
    }

    /// Its variables, as words of 32 bits.
    pub fn short_data(&self) -> impl Iterator<Item = &AtomicU32> {
        // SAFETY: each long word is two short ones.
        self.data().flat_map(|words| unsafe { words.align_to::<AtomicU32>() }.1)
    }

    /// The words of each of its writable segments.
    pub fn data(&self) -> impl Iterator<Item = &[AtomicU64]> {
        self.segments(WRITABLE).map(|segment| {
            let start = (self.base + segment.address).next_multiple_of(8);
            let words = (self.base + segment.address + segment.size).saturating_sub(start) / 8;
            // SAFETY: the segment is mapped for as long as the object is.
            unsafe { core::slice::from_raw_parts(start as *const AtomicU64, words) }
        })
    }
}
