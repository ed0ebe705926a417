//! What a launcher and its keeper say to each other: one JSON value a line.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use api::formats::results::{Cut, Entry};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use types::CpuSet;

use crate::relay::wire::Route;

/// A job that we end gets SIGTERM, and SIGKILL after this long.
pub const TIME_TO_SAVE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct Task {
    pub command: Vec<OsString>,
    pub place: Place,
}

#[derive(Serialize, Deserialize)]
pub enum Place {
    /// The job joins this process group. It ends with its command, and the launcher signals it.
    Foreground(i32),
    /// The job has a process group of its own. It ends with its last process, and the keeper signals it.
    Batch(Box<Batch>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    /// How long processes that outlive the command may be idle before they are left to themselves.
    pub linger: Duration,
    /// How the relay carries its stdout and its stderr, if it does.
    pub routes: [Option<Route>; 2],
    pub entry: Option<Entry>,
    /// The CPUs that it starts on, unless those are the keeper's, and what it has in its environment besides.
    pub cpus: Option<CpuSet>,
    pub variables: Vec<(String, OsString)>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Start(Box<Task>),
    /// With why the job is to end, if it is.
    Signal(i32, Option<Cut>),
    /// The user has suspended the job, or resumed it.
    Suspend(bool),
    /// Nothing will pause what the job has left behind, so the keeper need not stay for it.
    Leave,
    /// The job is a helper. It is ended once the launcher has gone, and these processes too.
    Outlast(Vec<i32>),
}

#[derive(Serialize, Deserialize)]
pub enum News {
    /// With the number of the keeper's descriptor that an anchor reads from.
    Started {
        pid: i32,
        lifeline: i32,
    },
    /// With the errno.
    Failed(i32),
    /// The job's first process has been stopped by this signal.
    Stopped(i32),
    /// The command has ended with this wait status, and the job has not.
    Outlived(i32),
    /// For the user. It continues a sentence that begins with the job's name.
    Remark(String),
    Ended(End),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct End {
    /// The command's wait status.
    pub status: i32,
    /// Why it was told to end, if it was still running then.
    pub cut: Option<Cut>,
    /// Some of its processes live on.
    pub left: bool,
    /// Its output or its result could not be written.
    pub unsaved: bool,
    /// Some of its output came after the reader had gone.
    pub has_lost_reader: bool,
    /// Its keeper was killed, and some of it may still be at work.
    pub is_stray: bool,
}

pub struct Wire {
    stream: UnixStream,
    unread: Vec<u8>,
}

impl Wire {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, unread: Vec::new() }
    }

    /// If the other end has gone, `receive` says so.
    pub fn send(&mut self, message: &impl Serialize) {
        if let Ok(line) = serde_json::to_string(message) {
            let _ = self.stream.write_all((line + "\n").as_bytes());
        }
    }

    /// The next message, if one has come. Call it until it gives none before waiting for more.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(serde_json::from_slice(self.unread.drain(..=end).as_slice())?));
            }
            let mut chunk = [0; 4096];
            match recv(&self.stream, &mut chunk, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((count, _)) => self.unread.extend(&chunk[..count]),
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
