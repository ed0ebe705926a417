//! Notices values that are piped in, as GNU parallel would take them. `run` reads none.

use std::io::stdin;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat, tell};
use rustix::io::ioctl_fionread;

use crate::commands::terminal::is_in_pipeline;

/// Whether standard input has something for us. A pipe is given this long to show that.
pub fn has_values(patience: Duration) -> bool {
    let (stdin, Ok(file)) = (stdin(), fstat(stdin())) else { return false };
    match FileType::from_raw_mode(file.st_mode) {
        // Whoever has read a part of it, as a `while read` loop does, means the rest for itself.
        FileType::RegularFile => file.st_size > 0 && tell(&stdin) == Ok(0),
        FileType::Fifo => {
            let patience = Timespec::try_from(patience).ok();
            match poll(&mut [PollFd::new(&stdin, PollFlags::IN)], patience.as_ref()) {
                Ok(0) => is_in_pipeline(),
                _ => ioctl_fionread(&stdin).is_ok_and(|waiting| waiting > 0),
            }
        }
        _ => false,
    }
}
