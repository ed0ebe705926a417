//! The end of the relay that a launcher and its keepers hold.

use std::fs::File;
use std::io::{self, IoSlice, PipeReader, PipeWriter, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use api::base::ourselves;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    sendmsg, socketpair,
};

use super::wire::{Faults, MOST_DESCRIPTORS, Request, Route};

/// After a signal to end, so long is given to a reader that has stalled. The relay goes on without us.
pub const LAST_WAIT: Duration = Duration::from_secs(1);

pub struct Relay(pub OwnedFd);

impl Relay {
    /// Starts one that writes to our stdout and stderr. Also returns its PID.
    pub fn spawn() -> io::Result<(Self, i32)> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ours), ourselves("relay").stdin(theirs).process_group(0).spawn()?.id() as i32))
    }

    fn ask(&self, request: &Request, files: &[BorrowedFd<'_>]) -> io::Result<PipeReader> {
        let ((answer, theirs), text) = (io::pipe()?, serde_json::to_vec(request)?);
        let files = [&[theirs.as_fd()], files].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut extras = SendAncillaryBuffer::new(&mut space);
        extras.push(SendAncillaryMessage::ScmRights(&files));
        retry_on_intr(|| {
            sendmsg(&self.0, &[IoSlice::new(&text)], &mut extras, SendFlags::NOSIGNAL)
        })?;
        Ok(answer)
    }

    /// Returns a pipe to write to for each route, for a job of this process. There is a log for each, or
    /// for none.
    pub fn open(&self, routes: Vec<Route>, logs: &[File]) -> io::Result<Vec<PipeWriter>> {
        let (readers, writers): (Vec<_>, Vec<_>) =
            routes.iter().map(|_| io::pipe()).collect::<io::Result<_>>()?;
        let files = readers
            .iter()
            .enumerate()
            .flat_map(|(at, from)| [Some(from.as_fd()), logs.get(at).map(File::as_fd)]);
        let request =
            Request::Open { owner: std::process::id() as i32, routes, logs: !logs.is_empty() };
        let answer = io::read_to_string(self.ask(&request, &files.flatten().collect::<Vec<_>>())?)?;
        match answer.parse().unwrap_or(libc::EPIPE) {
            0 => Ok(writers),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    pub fn advance(&self, front: usize) {
        let _ = self.ask(&Request::Advance { owner: std::process::id() as i32, front }, &[]);
    }

    /// Call when the job that this process started has ended.
    pub fn drain(&self, owner: i32) -> Drain {
        Drain { answer: self.ask(&Request::Drain { owner }, &[]).ok(), text: Vec::new() }
    }
}

/// The wait for a job's last output to be carried.
pub struct Drain {
    /// `None` once it has closed.
    answer: Option<PipeReader>,
    text: Vec<u8>,
}

impl Drain {
    /// Waits until it is done, or `other` has input, or the time has come. Returns whether it is done.
    pub fn wait(&mut self, other: Option<BorrowedFd<'_>>, until: Option<Instant>) -> bool {
        while let Some(answer) = &mut self.answer {
            let watched = [answer.as_fd()].into_iter().chain(other);
            let mut fds: Vec<PollFd> =
                watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let left = until.and_then(|at| {
                Timespec::try_from(at.saturating_duration_since(Instant::now())).ok()
            });
            if retry_on_intr(|| poll(&mut fds, left.as_ref())).is_ok()
                && fds[0].revents().is_empty()
            {
                return false;
            }
            let mut chunk = [0; 256];
            match answer.read(&mut chunk) {
                Ok(count @ 1..) => self.text.extend(&chunk[..count]),
                _ => self.answer = None,
            }
        }
        true
    }

    /// `None` unless both sinks have answered.
    pub fn faults(&self) -> Option<Faults> {
        let mut each =
            serde_json::Deserializer::from_slice(&self.text).into_iter::<Faults>().flatten();
        Some(each.next()?.or(each.next()?))
    }
}
