//! Where a batch's output goes. A terminal is left to the jobs, and anything else is written by the relay.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, Stat, fstat};
use rustix::stdio::{dup2_stderr, stderr, stdout};

use crate::jobs::args::RunArgs;
use crate::relay::handle::{LAST_WAIT, Relay};
use crate::relay::wire::{LONGEST_TAG, Route, Sink};

/// The relay is given this long to end. It stays if a job has left something that may still write.
const PATIENCE: Duration = Duration::from_millis(50);

/// Why no more output can be written.
#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    ReaderGone,
    RelayGone,
    /// With the errno, for output that had waited for its turn.
    Unwritten(i32),
}

/// Our stdout or stderr.
struct Stream {
    sink: Sink,
    is_terminal: bool,
    /// A pipe or a socket, whose reader can go.
    has_reader: bool,
    is_relayed: bool,
}

pub struct Output {
    streams: [Stream; 2],
    relay: Option<(Arc<Relay>, Option<host::Process>)>,
    /// Our real stderr, while our own messages go through the relay too, so as to cut no job's line.
    stderr: Option<OwnedFd>,
    /// One job's output is shown at a time, so nothing can cut its lines.
    is_serial: bool,
    /// If output is kept in order, the place of the first job that has not ended.
    front: Option<usize>,
}

fn identity(file: Stat) -> (u64, u64) {
    (file.st_dev, file.st_ino)
}

impl Output {
    pub fn open(args: &RunArgs, at_once: usize) -> io::Result<Self> {
        let null = rustix::fs::stat("/dev/null").ok().map(identity);
        let stream = |fd: BorrowedFd<'_>| {
            let file = fstat(fd)?;
            let (kind, is_terminal) = (FileType::from_raw_mode(file.st_mode), fd.is_terminal());
            let is_shown = Some(identity(file)) != null;
            io::Result::Ok(Stream {
                sink: if identity(file) == identity(fstat(stdout())?) {
                    Sink::Stdout
                } else {
                    Sink::Stderr
                },
                is_terminal,
                has_reader: kind.is_fifo() || kind.is_socket(),
                is_relayed: args.results.is_some()
                    || is_shown && (args.tag || args.keep_order || !is_terminal),
            })
        };
        let streams = [stream(stdout())?, stream(stderr())?];
        let relay =
            streams.iter().any(|stream| stream.is_relayed).then(Relay::spawn).transpose()?;
        let relay = relay.map(|(relay, pid)| (Arc::new(relay), host::Process::open(pid).ok()));
        let mut output = Self {
            streams,
            relay,
            stderr: None,
            is_serial: (at_once == 1 || args.keep_order) && args.with.is_empty(),
            front: args.keep_order.then_some(0),
        };
        let [_, messages] = output.routes(None, None);
        if let Some((relay, route)) =
            output.relay().zip(messages.filter(|_| !output.streams[1].is_terminal))
        {
            let pipes = relay.open(vec![route], &[])?;
            output.stderr = Some(stderr().try_clone_to_owned()?);
            pipes.into_iter().try_for_each(dup2_stderr)?;
        }
        Ok(output)
    }

    pub fn relay(&self) -> Option<&Arc<Relay>> {
        self.relay.as_ref().map(|(relay, _)| relay)
    }

    /// For a job's stdout and stderr. With none, it writes to ours by itself.
    pub fn routes(&self, tag: Option<&str>, place: Option<usize>) -> [Option<Route>; 2] {
        self.streams.each_ref().map(|stream| {
            stream.is_relayed.then(|| Route {
                sink: stream.sink,
                place: self.front.and(place),
                tag: tag.map(|tag| tag[..tag.floor_char_boundary(LONGEST_TAG)].into()),
                whole_lines: tag.is_some() || !(self.is_serial || stream.is_terminal),
            })
        })
    }

    /// Lets the output be shown of the jobs up to the first that has not ended, which `front` gives.
    pub fn advance(&mut self, front: impl FnOnce() -> usize) {
        if let Some((old, (relay, _))) = self.front.as_mut().zip(self.relay.as_ref())
            && let new = front()
            && new > std::mem::replace(old, new)
        {
            relay.advance(new);
        }
    }

    pub fn trouble(&mut self) -> Option<Trouble> {
        let is_closed = |fd: BorrowedFd<'_>| {
            poll(&mut [PollFd::new(&fd, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
        };
        if is_closed(self.relay()?.0.as_fd()) {
            self.take_stderr_back();
            return Some(Trouble::RelayGone);
        }
        let ours = [stdout(), self.stderr.as_ref().map_or(stderr(), OwnedFd::as_fd)];
        let mut read = self.streams.iter().zip(ours).filter(|(stream, _)| stream.has_reader);
        read.any(|(_, fd)| is_closed(fd)).then_some(Trouble::ReaderGone)
    }

    fn take_stderr_back(&mut self) -> bool {
        self.stderr.take().is_some_and(|real| dup2_stderr(real).is_ok())
    }

    /// Waits for our own messages to be written, and all that was kept in order, though not for long if we were
    /// `interrupted`. Returns what kept the latter from being written.
    pub fn close(&mut self, interrupted: bool) -> Option<Trouble> {
        self.advance(|| usize::MAX);
        let was_relayed = self.take_stderr_back();
        let (relay, process) = self.relay.take()?;
        let faults = (was_relayed || self.front.is_some()).then(|| {
            let mut drain = relay.drain(std::process::id() as i32);
            drain.wait(None, interrupted.then(|| Instant::now() + LAST_WAIT));
            drain.faults()
        });
        drop(relay);
        process.inspect(|process| _ = process.ends_within(PATIENCE));
        match self.front.and(faults)? {
            Some(faults) if faults.has_lost_reader() => Some(Trouble::ReaderGone),
            Some(faults) => faults.sink.map(Trouble::Unwritten),
            None => (!interrupted).then_some(Trouble::RelayGone),
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.close(true);
    }
}
