//! Reads the file of a program that is about to be started.

use super::environment::variable;
use super::file::{File, Path};
use super::libc::call_next;

const ELF: u32 = u32::from_le_bytes(*b"\x7fELF");
const CLASS_64: u8 = 2;
const PT_LOAD: u32 = 1;
const PT_INTERP: u32 = 3;
const PF_W: u64 = 2 << 32;

pub struct Executable {
    file: File,
    header: [u64; 8],
}

impl Executable {
    /// `None` if it cannot be read, or is a script. With `searches`, a bare name is looked for in `PATH`.
    pub fn open(name: &[u8], searches: bool) -> Option<Self> {
        let file = match searches && !name.contains(&b'/') {
            true => {
                let dirs = variable("PATH").unwrap_or(b"/bin:/usr/bin").split(|byte| *byte == b':');
                let mut paths = dirs.map(|dir| Path::of(&[dir, &b"/"[..dir.len().min(1)], name]));
                File::open(&paths.find(Path::is_loadable)?, File::READ)
            }
            false => File::open(&Path::of(&[name]), File::READ),
        }?;
        let mut header = [0; 8];
        file.read_at(0, &mut header);
        (header[0] as u32 == ELF).then_some(Self { file, header })
    }

    pub fn is_64_bit(&self) -> bool {
        (self.header[0] >> 32) as u8 == CLASS_64
    }

    /// The words of each program header of a 64-bit file.
    fn segments(&self) -> impl Iterator<Item = [u64; 7]> {
        (0..self.header[7] & 0xffff).map(|at| {
            let mut segment = [0; 7];
            self.file.read_at(self.header[4].wrapping_add(at * 56), &mut segment);
            segment
        })
    }

    pub fn is_static(&self) -> bool {
        self.segments().all(|segment| segment[0] as u32 != PT_INTERP)
    }

    /// Whether this short text is among its constants.
    #[inline(never)]
    pub fn contains(&self, text: &[u8]) -> bool {
        let mut words = [0_u64; 1024];
        let size = size_of_val(&words);
        let constants = self.segments().filter(|it| it[0] as u32 == PT_LOAD && it[0] & PF_W == 0);
        let mut offsets = constants.flat_map(|[_, start, _, _, length, ..]| {
            // No loader maps more, and a damaged file may claim any length.
            (start..start.saturating_add(length.min(1 << 32))).step_by(size - text.len())
        });
        offsets.any(|offset| {
            self.file.read_at(offset, &mut words);
            // SAFETY: each address comes with its length.
            let found = unsafe {
                call_next!(memmem(words.as_ptr() => *const u64, size => usize,
                    text.as_ptr() => *const u8, text.len() => usize) -> usize)
            };
            found != Some(0)
        })
    }
}
