//! Puts the library in a file, where every program of a command can load it.
//!
//! Its directory is named after its contents, so a new release never replaces a running job's copy.

use std::borrow::Cow;
use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use api::base::{is_ours, named_by, runtime};
use fit::settings::{ALIAS, LIBRARY, PLATFORM};
use rustix::fs::Access;
use rustix::process::{Resource, geteuid, getrlimit};

const CONTENTS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

/// The permissions that let the group or everyone write.
const OTHERS_WRITE: u32 = 0o022;

/// What goes in each directory that `${PLATFORM}` can stand for. musl does not replace that text,
/// finds no file and says nothing. A script that expands it as a variable leaves an empty name.
fn files() -> Vec<(&'static str, Cow<'static, [u8]>)> {
    let (ours, older): (&[_], &[_]) = match cfg!(target_arch = "x86_64") {
        true => (&["x86_64", "haswell", "xeon_phi"], &["i686", "i586"]),
        false => (&["aarch64"], &[]),
    };
    let stubs = older.iter().map(|name| (*name, I386)).chain([("", OURS)]);
    let stubs = stubs.map(|(name, machine)| (name, shared_object(machine).into()));
    stubs.chain(ours.iter().map(|name| (*name, CONTENTS.into()))).collect()
}

/// Places that outlast a login come first, since a job may. Root's is one that every user can read,
/// since root's programs often change their user.
fn places() -> Vec<PathBuf> {
    let uid = geteuid();
    let home = named_by("HOME").map(|home| home.join(".cache"));
    let caches = [named_by("XDG_CACHE_HOME"), uid.is_root().then(|| "/var/cache".into()), home];
    let caches = caches
        .into_iter()
        .flatten()
        .filter(|dir| is_ours(dir))
        .map(|cache| cache.join("consolidator"));
    let shared =
        ["/tmp", "/dev/shm"].map(|dir| format!("{dir}/consolidator-fit-{}", uid.as_raw()).into());
    let mut places: Vec<PathBuf> = caches.chain([runtime::dir()]).chain(shared).collect();
    // In a container, every directory that can be written may be open to all.
    places.sort_by_cached_key(|place| others_can_replace(place));
    places
}

/// Whether the group or anyone else can rename a directory on the way to this one.
fn others_can_replace(place: &Path) -> bool {
    const STICKY: u32 = 0o1000;
    let above = place.ancestors().skip(1).filter_map(|dir| dir.metadata().ok());
    above.map(|dir| dir.mode()).any(|mode| mode & OTHERS_WRITE != 0 && mode & STICKY == 0)
}

/// Makes a directory that only we can write, or makes one of ours so. Whoever can write the library can
/// run code as its user.
fn make_private(dir: &Path) -> anyhow::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
    runtime::check_owner(dir)?;
    let mode = dir.metadata()?.mode();
    if mode & OTHERS_WRITE != 0 {
        fs::set_permissions(dir, Permissions::from_mode(mode & !OTHERS_WRITE))?;
    }
    Ok(())
}

fn is_installed(path: &Path, contents: &[u8]) -> bool {
    let is_private =
        |file: fs::Metadata| file.uid() == geteuid().as_raw() && file.mode() & OTHERS_WRITE == 0;
    path.symlink_metadata().is_ok_and(is_private)
        && fs::read(path).is_ok_and(|found| found == contents)
}

fn write(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    let dir = path.parent().context("it has no directory")?;
    let limit = getrlimit(Resource::Fsize).current;
    ensure!(
        limit.is_none_or(|limit| limit >= contents.len() as u64),
        "the size of files is limited"
    );
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(contents)?;
    file.as_file().set_permissions(Permissions::from_mode(0o755))?;
    file.persist(path)?;
    Ok(())
}

fn install_in(place: &Path) -> anyhow::Result<PathBuf> {
    let special = |byte: &u8| byte.is_ascii_whitespace() || b":;$".contains(byte);
    ensure!(!place.as_os_str().as_bytes().iter().any(special), "LD_PRELOAD cannot hold its name");
    make_private(place)?;
    let dir = place.join(concat!("fit-", env!("PRELOAD_HASH")));
    make_private(&dir)?;
    for (platform, contents) in files() {
        let (path, alias) = (dir.join(platform).join(LIBRARY), dir.join(platform).join(ALIAS));
        make_private(&dir.join(platform))?;
        if !is_installed(&path, &contents) {
            write(&path, &contents)?;
        }
        // Another process may be making it too. A file system that has no links gets a copy.
        if !alias.exists()
            && std::os::unix::fs::symlink(LIBRARY, &alias).is_err()
            && !alias.exists()
        {
            write(&alias, &contents)?;
        }
        rustix::fs::access(&path, Access::EXEC_OK).context("programs cannot be run from it")?;
    }
    Ok(dir)
}

/// Returns the library's directory, as the loader is to be given it.
pub fn install() -> anyhow::Result<PathBuf> {
    ensure!(!CONTENTS.is_empty(), "fitting works only on x86-64 and aarch64");
    let mut causes = Vec::new();
    for place in places() {
        match install_in(&place) {
            Ok(dir) => return Ok(dir.join(PLATFORM)),
            Err(cause) => causes.push(format!("{}: {cause:#}", place.display())),
        }
    }
    bail!("there is no place for the library ({}); set XDG_CACHE_HOME to one", causes.join("; "))
}

/// The kind of CPU that an object is for.
#[derive(Clone, Copy)]
pub struct Machine {
    number: u16,
    bytes_in_word: usize,
}

pub const I386: Machine = Machine { number: 3, bytes_in_word: 4 };
pub const OURS: Machine =
    Machine { number: if cfg!(target_arch = "x86_64") { 62 } else { 183 }, bytes_in_word: 8 };

/// An empty shared object, for programs that cannot load the library. The loader would complain of
/// a missing file, or of one for another kind of CPU.
/// A header, three program headers, a dynamic section, and zeros that serve as its empty tables.
pub fn shared_object(machine: Machine) -> Vec<u8> {
    const SIZE: u64 = 512;
    const DYNAMIC: u64 = 256;
    const ZEROS: u64 = 384;
    const READ_WRITE: u64 = 6;
    let word = machine.bytes_in_word;
    let (header, program_header) = if word == 8 { (64, 56) } else { (52, 32) };
    let mut file = b"\x7fELF".to_vec();
    file.extend([word as u8 / 4, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    let put = |file: &mut Vec<u8>, fields: &[(u64, usize)]| {
        fields.iter().for_each(|(value, bytes)| file.extend(&value.to_le_bytes()[..*bytes]));
    };
    // Its type, machine, version and entry, where its headers are, its flags, and the headers' sizes.
    put(
        &mut file,
        &[(3, 2), (machine.number.into(), 2), (1, 4), (0, word), (header, word), (0, word)],
    );
    put(&mut file, &[(0, 4), (header, 2), (program_header, 2), (3, 2), (0, 6)]);
    // PT_LOAD, PT_DYNAMIC, and PT_GNU_STACK, without which the stack would be made executable.
    for (kind, at, size, alignment) in
        [(1, 0, SIZE, 65536), (2, DYNAMIC, ZEROS - DYNAMIC, 8), (0x6474_e551, 0, 0, 16)]
    {
        // The flags come second in a 64-bit file, and next to last in a 32-bit one.
        put(&mut file, &[(kind, 4), (READ_WRITE, word - 4)]);
        put(&mut file, &[at, at, at, size, size].map(|field| (field, word)));
        put(&mut file, &[(READ_WRITE, 8 - word), (alignment, word)]);
    }
    file.resize(DYNAMIC as usize, 0);
    // DT_STRTAB, DT_SYMTAB and DT_STRSZ.
    put(&mut file, &[5, ZEROS, 6, ZEROS, 10, 1].map(|field| (field, word)));
    file.resize(SIZE as usize, 0);
    file
}
