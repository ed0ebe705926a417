//! The program's environment. Only the program's own threads may read it, since they may change it.

use core::ffi::{CStr, c_char};

use fit::settings::{self, Mode};

use super::file::Path;

unsafe extern "C" {
    static mut environ: *const *mut c_char;
}

/// An array of `NAME=value`, which ends in a null pointer.
#[derive(Clone, Copy)]
pub struct Environment(*const *mut c_char);

impl Environment {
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

    /// Where the variable's value begins.
    pub fn find(self, name: &str) -> Option<*mut c_char> {
        // SAFETY: nothing is read past the array's null pointer, or past the first byte of an entry
        // that differs from the name, which its closing zero does.
        unsafe {
            let entries = (0..).take_while(|_| !self.0.is_null()).map(|at| *self.0.add(at));
            let is_named = |entry: &*mut c_char| {
                name.bytes()
                    .chain([b'='])
                    .enumerate()
                    .all(|(at, byte)| *entry.add(at).cast::<u8>() == byte)
            };
            let entry = entries.take_while(|entry| !entry.is_null()).find(is_named)?;
            Some(entry.add(name.len() + 1))
        }
    }
}

/// A variable's value, unless it is empty.
pub fn variable(name: &str) -> Option<&'static [u8]> {
    // SAFETY: a value ends in a zero, and the C library never frees one.
    let value = unsafe { CStr::from_ptr(Environment::ours().find(name)?) }.to_bytes();
    (!value.is_empty()).then_some(value)
}

pub fn path(name: &str) -> Path {
    Path::of(&[variable(name).unwrap_or_default()])
}

/// `None` if the library is to do nothing.
pub fn mode() -> Option<Mode> {
    Mode::parse(variable(settings::MODE)?)
}
