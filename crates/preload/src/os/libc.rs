//! The few functions of the C library that we need, found in whichever version the program has.

use core::ffi::c_void;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::elf::{self, Object, Segment};

pub const ENOSYS: i32 = 38;

/// The definition of a function that the program would use if we had none.
pub struct Next {
    name: &'static str,
    address: AtomicUsize,
    /// Its [`Object`], if that has other code for programs that were linked to an older version.
    versioned: AtomicUsize,
}

impl Next {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0), versioned: AtomicUsize::new(0) }
    }

    pub fn address(&self) -> Option<usize> {
        const MISSING: usize = 1;
        if self.address.load(Relaxed) == 0 {
            let name = self.name.as_bytes();
            let found = elf::after_us().find_map(|object| {
                let address = object.defines(name)?;
                if object.has_other_versions(name, address) {
                    self.versioned.store(core::ptr::from_ref(object) as usize, Relaxed);
                }
                Some(address)
            });
            // Before glibc 2.34, a later `dlopen` can bring the library that has it.
            let is_final = self.name == FIND_OBJECT;
            self.address.store(found.unwrap_or(if is_final { MISSING } else { 0 }), Release);
        }
        Some(self.address.load(Acquire)).filter(|address| *address > MISSING)
    }

    /// The same, in the version that the code at this address was linked to.
    pub fn address_for(&self, caller: usize) -> Option<usize> {
        let default = self.address()?;
        // SAFETY: it is null, or the C library, which is never unloaded.
        let versioned = unsafe { (self.versioned.load(Relaxed) as *const Object).as_ref() };
        let linked = versioned
            .and_then(|object| object.defines_for(self.name.as_bytes(), object_at(caller)?));
        linked.or(Some(default))
    }
}

/// Calls the [`Next`] function of a name, with arguments of the given types. It gives `None` if there
/// is none. It is as unsafe as the function.
macro_rules! call_next {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        static NEXT: $crate::os::libc::Next = $crate::os::libc::Next::new(stringify!($name));
        NEXT.address().map(|address| {
            core::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> $result>(address)($($argument),*)
        })
    }};
}
pub(crate) use call_next;

const FIND_OBJECT: &str = "_dl_find_object";

/// The object whose code has this address.
pub fn object_at(address: usize) -> Option<&'static Object> {
    let mut found = [0_usize; 16];
    // SAFETY: `found` is larger than what the function fills in, and its fourth word is the object.
    unsafe {
        if let Some(status) =
            call_next!(_dl_find_object(address => usize, &mut found => *mut [usize; 16]) -> i32)
        {
            return (found[3] as *const Object).as_ref().filter(|_| status == 0);
        }
    }
    // That function takes no lock, but came only with glibc 2.35.
    let mut object = None;
    with_objects_locked(&mut |_| {
        object = elf::objects().find(|object| object.code().contains(&address))
    });
    object
}

/// Hands over the start of each object's `dl_phdr_info`, until that returns true. Meanwhile no object
/// can be loaded or unloaded.
fn find_info(mut work: &mut dyn FnMut([usize; 5]) -> bool) {
    type Callback = unsafe extern "C" fn(*const [usize; 5], usize, *mut c_void) -> i32;
    unsafe extern "C" fn each(info: *const [usize; 5], _size: usize, work: *mut c_void) -> i32 {
        // SAFETY: `work` is what was passed below.
        unsafe { (*work.cast::<&mut dyn FnMut([usize; 5]) -> bool>())(*info).into() }
    }
    let work = (&raw mut work).cast();
    // SAFETY: `work` outlives the call.
    unsafe { call_next!(dl_iterate_phdr(each => Callback, work => *mut c_void) -> i32) };
}

/// Does some work while no object can be loaded or unloaded. It is told how many ever were loaded.
pub fn with_objects_locked(work: &mut dyn FnMut(usize)) {
    find_info(&mut |[.., ever_loaded]| {
        work(ever_loaded);
        true
    });
}

pub fn segments_of(object: &Object) -> &[Segment] {
    let mut found = &[][..];
    find_info(&mut |[base, name, headers, count, _]| {
        if object.is(base, name) {
            // SAFETY: it has so many headers, which last as long as it does.
            found = unsafe {
                core::slice::from_raw_parts(headers as *const Segment, (count as u16).into())
            };
        }
        !found.is_empty()
    });
    found
}

pub type Handler = Option<extern "C" fn()>;

/// As `pthread_atfork`. Handlers that are registered later are called earlier before a fork.
pub fn around_forks(before: Handler, in_parent: Handler, in_child: Handler) {
    // SAFETY: this library is never unloaded, so it needs no handle.
    unsafe {
        call_next!(__register_atfork(before => Handler, in_parent => Handler, in_child => Handler, 0 => usize) -> i32)
    };
}
