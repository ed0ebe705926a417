//! Reads a job's own count of work done: the number on the last line of a file that it either
//! rewrites or appends to.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use super::rights::{self, Rights};

const TAIL: u64 = 128;
/// A file that is being rewritten is empty for a moment.
const ATTEMPTS: u32 = 3;

pub struct Progress {
    pub path: PathBuf,
    /// The ordinary user who named it, whose file it must be.
    user: Option<Rights>,
    last: Option<f64>,
    /// Whether it has ever held a number.
    pub seen: bool,
}

impl Progress {
    pub fn new(path: PathBuf, user: Option<Rights>) -> Self {
        Self { path, user, last: None, seen: false }
    }

    fn read(&self) -> Option<f64> {
        let (place, same) = rights::locate(&self.path, self.user.as_ref())?;
        let size = place.metadata().ok().filter(|file| file.is_file())?.len();
        // Without O_NONBLOCK, a lease on the file would hold the open up.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(same).ok()?;
        let mut tail = [0; TAIL as usize];
        let read = file.read_at(&mut tail, size.saturating_sub(TAIL)).ok()?;
        let text = String::from_utf8_lossy(&tail[..read]);
        let line = text.trim_start_matches('\u{feff}').trim_end().lines().next_back()?;
        line.trim().parse().ok().filter(|count: &f64| (0.0..1e30).contains(count))
    }

    /// The growth since the last call. `None` if either count is missing, or the count fell.
    pub fn take(&mut self) -> Option<f64> {
        let mut now = self.read();
        for _ in 1..ATTEMPTS {
            if now.is_none() && self.last.is_some() {
                std::thread::sleep(Duration::from_micros(200));
                now = self.read();
            }
        }
        self.seen |= now.is_some();
        let before = std::mem::replace(&mut self.last, now);
        Some(now? - before?).filter(|growth| *growth >= 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_read_as_jobs_write_them_and_gaps_are_not_zeros() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut progress = Progress::new(file.path().into(), None);
        let appended = "7\n".repeat(500) + "40.5\r\n\r\n";
        let steps = [
            ("\u{feff}10\n", None),
            (" 25", Some(15.0)),
            (&appended, Some(15.5)),
            ("", None),
            ("50", None),
            ("3", None),
            ("NaN", None),
        ];
        for (text, growth) in steps {
            std::fs::write(file.path(), text).unwrap();
            assert_eq!(progress.take(), growth, "{text:?}");
        }
    }
}
