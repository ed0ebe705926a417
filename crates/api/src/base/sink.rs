//! The files that users name for our output.
//!
//! `-` is standard output. A file that we were started with open, such as `/dev/stdout` or a shell's
//! `>(gzip)`, is written through that descriptor, after whatever it holds. Any other is replaced.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{OFlags, fcntl_getfl, fstat};
use rustix::io::{FdFlags, fcntl_getfd};

use super::input::bad;
use super::paths::proc_root;

/// The usual permissions of a new file, before the umask.
pub const PUBLIC: u32 = 0o666;

pub struct Sink {
    file: File,
    replaces: bool,
}

/// A copy of an inherited descriptor that writes to this file.
fn inherited(path: &Path) -> Option<File> {
    let wanted = fs::metadata(path).ok()?;
    let listed = fs::read_dir(proc_root().join("self/fd")).ok()?.flatten();
    let numbers: Vec<i32> = listed.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    numbers.into_iter().find_map(|number| {
        // SAFETY: only a descriptor that we inherited is used, and nothing here closes those.
        let fd = unsafe { BorrowedFd::borrow_raw(number) };
        let is_theirs = !fcntl_getfd(fd).ok()?.contains(FdFlags::CLOEXEC);
        let writes = fcntl_getfl(fd).ok()?.intersects(OFlags::WRONLY | OFlags::RDWR);
        let is_same = fstat(fd).is_ok_and(|s| (s.st_dev, s.st_ino) == (wanted.dev(), wanted.ino()));
        (is_theirs && writes && is_same).then(|| fd.try_clone_to_owned().ok())?.map(File::from)
    })
}

impl Sink {
    /// Leaves what the file holds for now. A new one gets the permissions `mode`.
    pub fn open(path: &Path, what: &str, mode: u32) -> anyhow::Result<Self> {
        let opened = match path.as_os_str() == "-" {
            true => io::stdout().as_fd().try_clone_to_owned().map(|fd| (fd.into(), false)),
            false => inherited(path).map(|file| Ok((file, false))).unwrap_or_else(|| {
                Ok((File::options().append(true).create(true).mode(mode).open(path)?, true))
            }),
        };
        let (file, replaces) = opened
            .map_err(|error| bad(format!("cannot write the {what} {}: {error}", path.display())))?;
        Ok(Self { file, replaces })
    }

    /// Empties the file, if it is to be replaced.
    pub fn begin(self) -> io::Result<File> {
        if self.replaces && self.file.metadata()?.is_file() {
            self.file.set_len(0)?;
        }
        Ok(self.file)
    }

    pub fn write(self, text: &str) -> io::Result<()> {
        self.begin()?.write_all(format!("{text}\n").as_bytes())
    }
}
