//! The program's environment. Only the program's own threads may read it, since they may change it.

use core::ffi::{CStr, c_char};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use fit::settings::{self, Mode};

use super::file::Path;

unsafe extern "C" {
    static mut environ: *const *mut c_char;
}

static ARGUMENTS: AtomicPtr<*mut c_char> = AtomicPtr::new(core::ptr::null_mut());

/// Call with what glibc gives to each library as it starts.
pub fn note_arguments(arguments: *mut *mut c_char) {
    ARGUMENTS.store(arguments, Relaxed);
}

/// An array of `NAME=value`, or of a program's arguments, which ends in a null pointer.
#[derive(Clone, Copy)]
pub struct Environment(*const *mut c_char);

impl Environment {
    pub const NONE: Self = Self(core::ptr::null());

    /// The program's arguments. There are none until this library has been initialised.
    pub fn arguments() -> Self {
        Self(ARGUMENTS.load(Relaxed))
    }

    pub fn ours() -> Self {
        // SAFETY: the C library keeps it valid, or null.
        Self(unsafe { environ })
    }

    /// # Safety
    ///
    /// The address must be null, or that of such an array.
    pub unsafe fn at(address: usize) -> Self {
        Self(address as _)
    }

    fn pointers(self) -> impl Iterator<Item = *mut c_char> {
        // SAFETY: nothing is read past the array's null pointer.
        let all =
            (0..).take_while(move |_| !self.0.is_null()).map(move |at| unsafe { *self.0.add(at) });
        all.take_while(|entry| !entry.is_null())
    }

    pub fn entries(self) -> impl Iterator<Item = &'static [u8]> {
        // SAFETY: each ends in a zero.
        self.pointers().map(|entry| unsafe { CStr::from_ptr(entry) }.to_bytes())
    }

    /// Where the variable's value begins.
    pub fn find(self, name: &str) -> Option<*mut c_char> {
        // SAFETY: nothing is read past the first byte of an entry that differs from the name, which
        // its closing zero does.
        unsafe {
            let is_named = |entry: &*mut c_char| {
                name.bytes()
                    .chain([b'='])
                    .enumerate()
                    .all(|(at, byte)| *entry.add(at).cast::<u8>() == byte)
            };
            let entry = self.pointers().find(is_named)?;
            Some(entry.add(name.len() + 1))
        }
    }

    pub fn value(self, name: &str) -> Option<&'static [u8]> {
        // SAFETY: a value ends in a zero, and the C library never frees one.
        Some(unsafe { CStr::from_ptr(self.find(name)?) }.to_bytes())
    }
}

/// A variable's value, unless it is empty.
pub fn variable(name: &str) -> Option<&'static [u8]> {
    Environment::ours().value(name).filter(|value| !value.is_empty())
}

pub fn path(name: &str) -> Path {
    Path::of(&[variable(name).unwrap_or_default()])
}

/// `None` if the library is to do nothing.
pub fn mode() -> Option<Mode> {
    Mode::parse(variable(settings::MODE)?)
}

pub fn sizes_pools() -> bool {
    mode().is_some_and(|mode| mode != Mode::Calm)
}

/// Whether OpenMP has been told to bind its threads.
pub fn binds() -> bool {
    settings::BINDINGS.into_iter().any(|(name, off)| {
        variable(name)
            .is_some_and(|how| !off.iter().any(|off| how.eq_ignore_ascii_case(off.as_bytes())))
    })
}
