//! Values that are read from standard input as they arrive, and only as there is use for them.

use std::io::stdin;
use std::os::fd::BorrowedFd;

use api::base::bad;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

use super::template::LONGEST_COMMAND;
use super::values::{Row, Splitter};

pub struct Feed {
    pub splitter: Splitter,
    unread: std::collections::VecDeque<u8>,
    has_ended: bool,
}

impl Feed {
    pub fn new(splitter: Splitter) -> Self {
        Self { splitter, unread: Default::default(), has_ended: false }
    }

    pub fn is_done(&self) -> bool {
        self.has_ended && self.unread.is_empty()
    }

    /// Readable when more may have come.
    pub fn input() -> BorrowedFd<'static> {
        rustix::stdio::stdin()
    }

    /// Unless it `waits`, it gives `None` if no whole value has come yet.
    pub fn next(&mut self, waits: bool) -> anyhow::Result<Option<Row>> {
        loop {
            let end =
                self.unread.iter().position(|byte| *byte == self.splitter.end).map(|at| at + 1);
            if let Some(length) = end.or(self.has_ended.then_some(self.unread.len())) {
                let record = Vec::from_iter(self.unread.drain(..length));
                return (length > 0)
                    .then(|| self.splitter.columns(&self.splitter.value(&record)?))
                    .transpose();
            } else if self.unread.len() > LONGEST_COMMAND {
                return Err(bad("a value on standard input is longer than the limit of 128 KiB"));
            }
            let patience = (!waits).then(Timespec::default);
            if retry_on_intr(|| {
                poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], patience.as_ref())
            })? == 0
            {
                return Ok(None);
            }
            let mut chunk = [0; 8192];
            match rustix::io::read(stdin(), &mut chunk) {
                Ok(0) => self.has_ended = true,
                Ok(count) => self.unread.extend(&chunk[..count]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(bad(format!("cannot read standard input: {error}"))),
            }
        }
    }
}
