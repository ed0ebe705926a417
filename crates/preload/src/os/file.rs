//! Paths and files, with no heap. A file is open only briefly, so a program that closes or counts its
//! descriptors meets none of ours.

use core::fmt::{self, Write};

use super::sys::{self, from, into};

const LONGEST_PATH: usize = 512;

/// A path, which is empty if it would be too long. Opening it then fails.
#[derive(Clone, Copy)]
pub struct Path([u8; LONGEST_PATH]);

impl Path {
    pub const EMPTY: Self = Self([0; LONGEST_PATH]);

    pub fn of(parts: &[&[u8]]) -> Self {
        let mut path = Self::EMPTY;
        if parts.iter().map(|part| part.len()).sum::<usize>() < LONGEST_PATH {
            path.0
                .iter_mut()
                .zip(parts.iter().copied().flatten())
                .for_each(|(to, from)| *to = *from);
        }
        path
    }

    pub fn of_process(pid: u32, file: &str) -> Self {
        let mut path = Self::EMPTY;
        let _ = write!(path, "/proc/{pid}/{file}");
        path
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default()
    }

    /// Whether the real user could load it as a library. A `noexec` mount forbids that too. The loader
    /// makes the same system call in every program, so a sandbox that lets one start allows it.
    pub fn is_loadable(&self) -> bool {
        const READ_AND_EXECUTE: usize = 5;
        // SAFETY: the path ends in a zero.
        unsafe {
            match cfg!(target_arch = "x86_64") {
                true => sys::call_even_in_sandbox(sys::ACCESS, [from(self), READ_AND_EXECUTE]),
                false => sys::call_even_in_sandbox(
                    sys::ACCESS,
                    [sys::AT_FDCWD, from(self), READ_AND_EXECUTE],
                ),
            }
        }
        .is_some()
    }
}

impl Write for Path {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        *self = Self::of(&[self.bytes(), text.as_bytes()]);
        Ok(())
    }
}

/// The last part of a path.
pub fn name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}

pub struct File(usize);

impl File {
    pub const READ: usize = 0;
    pub const UPDATE: usize = 0o2;
    pub const APPEND: usize = 0o2001;

    pub fn open(path: &Path, access: usize) -> Option<Self> {
        const NOCTTY_NONBLOCK_CLOEXEC: usize = 0o400 | 0o4000 | 0o2000000;
        if path.0[0] == 0 || (access != Self::READ && !sys::files_are_unlimited()) {
            return None;
        }
        let flags = access | NOCTTY_NONBLOCK_CLOEXEC;
        // SAFETY: the path ends in a zero.
        unsafe { sys::call(sys::OPENAT, [sys::AT_FDCWD, from(path), flags]) }.map(Self)
    }

    /// Returns the part of the buffer that was filled.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // SAFETY: the buffer is as long as the kernel is told.
        let length = unsafe { sys::call(sys::READ, [self.0, into(buffer), buffer.len()]) }?;
        buffer.get(..length)
    }

    /// What is past the end of the file reads as zeros.
    pub fn read_at(&self, offset: u64, words: &mut [u64]) {
        // SAFETY: the buffer is as long as the kernel is told, and any bytes make a valid word.
        let length = unsafe {
            sys::call(sys::PREAD, [self.0, into(words), size_of_val(words), offset as usize])
        };
        words.iter_mut().skip(length.unwrap_or(0) / 8).for_each(|word| *word = 0);
    }

    pub fn write_at(&self, offset: u64, words: &[u64]) -> Option<()> {
        // SAFETY: the buffer is as long as the kernel is told.
        let length = unsafe {
            sys::call(sys::PWRITE, [self.0, from(words), size_of_val(words), offset as usize])
        };
        (length == Some(size_of_val(words))).then_some(())
    }

    pub fn write(&self, words: &[u64]) {
        // SAFETY: the buffer is as long as the kernel is told.
        unsafe { sys::call(sys::WRITE, [self.0, from(words), size_of_val(words)]) };
    }

    /// Hands over each line for as long as `wanted` says so. It stops at one that is over 1 KiB.
    pub fn lines(&self, mut wanted: impl FnMut(&[u8]) -> bool) -> Option<()> {
        let (mut buffer, mut kept) = ([0; 1024], 0);
        loop {
            let new = self.read(buffer.get_mut(kept..)?)?.len();
            let text = buffer.get(..kept + new)?;
            let (end, filled) = (text.iter().rposition(|byte| *byte == b'\n')?, text.len());
            if !text.get(..end)?.split(|byte| *byte == b'\n').all(&mut wanted) {
                return Some(());
            }
            buffer.copy_within(end + 1..filled, 0);
            kept = filled - end - 1;
        }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { sys::call(sys::CLOSE, [self.0]) };
    }
}

/// The start of a file, as much as fits the buffer.
pub fn read<'a>(path: &[&[u8]], buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    File::open(&Path::of(path), File::READ)?.read(buffer)
}

/// Gives this thread an empty table of descriptors of its own. In the program's table, a file of ours
/// could take a number that the program is about to use.
pub fn leave_shared_descriptors() -> Option<()> {
    const CLOSE_RANGE_UNSHARE: usize = 2;
    const CLONE_FILES: usize = 0x400;
    // SAFETY: only copies are closed, in a table that no other thread has.
    unsafe {
        if sys::call(sys::CLOSE_RANGE, [0, u32::MAX as usize, CLOSE_RANGE_UNSHARE]).is_some() {
            return Some(());
        }
        // That call came with Linux 5.9.
        sys::call(sys::UNSHARE, [CLONE_FILES])?;
        let mut size = None;
        File::open(&Path::of(&[b"/proc/thread-self/status"]), File::READ)?.lines(|line| {
            size = line.strip_prefix(b"FDSize:").and_then(fit::kernel::number);
            size.is_none()
        });
        (0..size? as usize).for_each(|descriptor| _ = sys::call(sys::CLOSE, [descriptor]));
    }
    Some(())
}
