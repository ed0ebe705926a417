//! Sends the calls of an object's functions to others, in this process only.

use super::elf::{self, Object};
use super::file::{File, Path};
use super::libc;

/// Each of `redirects` is a function's name and the address to call instead. It changes the object's
/// symbols for those who bind to them later, and the addresses that are bound already. Both are in
/// read-only pages, which the process's own memory file can write without making them writable.
pub fn functions<const N: usize>(object: &Object, redirects: &[(&str, usize); N]) -> Option<()> {
    let memory = File::open(&Path::of(&[b"/proc/self/mem"]), File::UPDATE)?;
    let write = |place: *const usize, value: usize| memory.write_at(place as u64, &[value as u64]);
    let mut moves = [(0, 0); N];
    for ((name, to), entry) in redirects.iter().zip(&mut moves) {
        *entry = (object.defines(name.as_bytes())?, *to);
        let (place, value) = object.redefinition(name.as_bytes(), *to)?;
        write(place, value)?;
    }
    let mut all_written = None;
    libc::with_objects_locked(&mut |_| {
        let is_redirected = |name: &[u8]| redirects.iter().any(|(ours, _)| ours.as_bytes() == name);
        let users = elf::objects().filter(|user| user.imports().any(is_redirected));
        all_written = users.flat_map(Object::bindings).try_for_each(|(place, _)| {
            // SAFETY: the loader has written there.
            let bound = unsafe { place.read_unaligned() };
            moves
                .iter()
                .find(|(from, _)| *from == bound)
                .map_or(Some(()), |(_, to)| write(place, *to))
        });
    });
    all_written
}
