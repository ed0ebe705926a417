//! One run of a job's command, and its result. The keeper writes that, or the launcher if the keeper is killed.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

use api::formats::results::{Entry, Finish, Usage};

use super::wire::{End, News};
use crate::relay::wire::Faults;

pub struct Attempt {
    pub entry: Option<Entry>,
    began: (Instant, SystemTime),
    usage: Usage,
}

impl Attempt {
    pub fn begin(entry: Option<Entry>) -> Self {
        Self { entry, began: (Instant::now(), SystemTime::now()), usage: Usage::default() }
    }

    /// Adds what a process that has been reaped used, with its own children.
    pub fn charge(&mut self, used: &libc::rusage) {
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        self.usage.user_s += seconds(used.ru_utime);
        self.usage.system_s += seconds(used.ru_stime);
        self.usage.peak_bytes = self.usage.peak_bytes.max(used.ru_maxrss as u64 * 1024);
    }

    /// Writes its result, and returns the news of its end. `drain` waits for its last output, and gives
    /// `None` if that was not carried. A job whose output has a gap gets no result, so that it is run
    /// again. With a whole log, a reader that has gone leaves no gap.
    pub fn conclude(&self, mut end: End, drain: impl FnOnce() -> Option<Faults>) -> Vec<News> {
        let wall: Duration = self.began.0.elapsed();
        let (faults, cause) = (drain(), io::Error::from_raw_os_error);
        end.has_lost_reader = faults.is_some_and(Faults::has_lost_reader);
        let fault = match faults {
            None => Some("has ended, but not all of its output has been written".into()),
            Some(Faults { sink: Some(errno), .. }) if !end.has_lost_reader => {
                Some(format!("has lost output, which could not be written: {}", cause(errno)))
            }
            Some(Faults { log, .. }) => self.entry.as_ref().and_then(|entry| {
                let status = ExitStatus::from_raw(end.status);
                let finish =
                    Finish { status, cut: end.cut, started: self.began.1, wall, usage: self.usage };
                let error = log.map(cause).or_else(|| entry.end(&finish).err())?;
                Some(format!("could not be saved in {}: {error}", entry.dir.display()))
            }),
        };
        self.entry.iter().for_each(Entry::note_ended);
        end.unsaved = fault.is_some();
        fault.into_iter().map(News::Remark).chain([News::Ended(end)]).collect()
    }
}
