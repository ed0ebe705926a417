//! Puts the library in a file, where every program of a command can load it.
//!
//! Its directory is named after its contents, so a new release never replaces a running job's copy.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use fit::settings::{LIBRARY, PLATFORM};
use rustix::fs::Access;
use rustix::process::{Resource, geteuid, getrlimit};

use super::stub;
use crate::base::{paths, runtime};

const CONTENTS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

/// What goes in each directory that `${PLATFORM}` can stand for. musl does not replace that text,
/// finds no file and says nothing. A script that expands it as a variable leaves an empty name.
fn files() -> Vec<(&'static str, Vec<u8>)> {
    let (ours, older): (&[_], &[_]) = match cfg!(target_arch = "x86_64") {
        true => (&["x86_64", "haswell", "xeon_phi"], &["i686", "i586"]),
        false => (&["aarch64"], &[]),
    };
    let stubs = older.iter().map(|name| (*name, stub::I386)).chain([("", stub::OURS)]);
    let stubs = stubs.map(|(name, machine)| (name, stub::shared_object(machine)));
    stubs.chain(ours.iter().map(|name| (*name, CONTENTS.to_vec()))).collect()
}

/// Places that outlast a login come first, since a job may. Root's is one that every user can read,
/// since root's programs often change their user.
fn places() -> Vec<PathBuf> {
    let uid = geteuid();
    let home = paths::named_by("HOME").map(|home| home.join(".cache"));
    let caches =
        [paths::named_by("XDG_CACHE_HOME"), uid.is_root().then(|| "/var/cache".into()), home];
    let caches = caches
        .into_iter()
        .flatten()
        .filter(|dir| paths::is_ours(dir))
        .map(|cache| cache.join("consolidator"));
    let shared =
        ["/tmp", "/dev/shm"].map(|dir| format!("{dir}/consolidator-fit-{}", uid.as_raw()).into());
    caches.chain([runtime::dir()]).chain(shared).collect()
}

fn write(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    let dir = path.parent().context("it has no directory")?;
    let limit = getrlimit(Resource::Fsize).current;
    ensure!(
        limit.is_none_or(|limit| limit >= contents.len() as u64),
        "the size of files is limited"
    );
    DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(contents)?;
    file.as_file().set_permissions(Permissions::from_mode(0o755))?;
    file.persist(path)?;
    Ok(())
}

fn install_in(place: &Path) -> anyhow::Result<PathBuf> {
    let special = |byte: &u8| byte.is_ascii_whitespace() || b":$".contains(byte);
    ensure!(!place.as_os_str().as_bytes().iter().any(special), "LD_PRELOAD cannot hold its name");
    DirBuilder::new().recursive(true).mode(0o755).create(place)?;
    // Whoever can write the library can run code as its user.
    runtime::check_owner(place)?;
    let mut hash = DefaultHasher::new();
    CONTENTS.hash(&mut hash);
    let dir = place.join(format!("fit-{:016x}", hash.finish()));
    for (platform, contents) in files() {
        let path = dir.join(platform).join(LIBRARY);
        if fs::read(&path).ok().is_none_or(|found| found != contents) {
            write(&path, &contents)?;
        }
        rustix::fs::access(&path, Access::EXEC_OK).context("programs cannot be run from it")?;
    }
    Ok(dir)
}

/// Returns the entry for `LD_PRELOAD`.
pub fn install() -> anyhow::Result<OsString> {
    ensure!(!CONTENTS.is_empty(), "fitting works only on x86-64 and aarch64");
    let mut causes = Vec::new();
    for place in places() {
        match install_in(&place) {
            Ok(dir) => return Ok(dir.join(PLATFORM).join(LIBRARY).into()),
            Err(cause) => causes.push(format!("{}: {cause:#}", place.display())),
        }
    }
    bail!("there is no place for the library ({}); set XDG_CACHE_HOME to one", causes.join("; "))
}
