//! A thread of the relay. It serves one sink, so that a slow reader of one does not hold up the other.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};

use super::lines::{CHUNK, Lines, Writer};
use super::order::{Backlog, Outlet};
use super::wire::{Faults, Route, Sink};

/// A disk that is full for a moment does not end a job. But once so much of what it wrote has gone
/// nowhere, its pipe is closed, or one that writes until it is told of an error would never end.
const MOST_LOST: usize = 16 << 20;

pub enum CarrierTask {
    Open { owner: i32, route: Route, from: File, log: Option<File> },
    Drain { owner: i32, answer: Arc<File> },
    Advance { owner: i32, front: usize },
}

struct Stream {
    /// `None` once its job has ended. A process that the job left behind may still write.
    owner: Option<i32>,
    from: File,
    log: Option<File>,
    lines: Lines,
    faults: Faults,
    lost: usize,
}

fn errno(result: io::Result<()>) -> Option<i32> {
    result.err().map(|error| error.raw_os_error().unwrap_or(libc::EIO))
}

impl Stream {
    /// Carries some of what is in the pipe, and returns how much. It is 0 when the pipe has closed, or
    /// when the output has nowhere to go. The job then gets the SIGPIPE that it would have had without us.
    fn carry(&mut self, chunk: &mut [u8]) -> usize {
        let count = self.from.read(chunk).unwrap_or(0);
        let bytes = &chunk[..count];
        let log = self.log.as_mut().filter(|_| self.faults.log.is_none());
        let log = log.and_then(|log| errno(log.write_all(bytes)));
        let sink = (!self.faults.has_lost_reader()).then(|| errno(self.lines.add(bytes))).flatten();
        self.faults = self.faults.or(Faults { log, sink });
        self.lost += if sink.is_some() { count } else { 0 };
        let is_logged = self.log.is_some() && self.faults.log.is_none();
        let is_shown = !self.faults.has_lost_reader() && self.lost < MOST_LOST;
        if is_logged || is_shown { count } else { 0 }
    }

    fn finish(&mut self) -> Faults {
        self.faults.or(Faults { log: None, sink: errno(self.lines.finish()) })
    }

    /// Carries all that the job has written.
    fn drain(&mut self, chunk: &mut [u8]) -> Faults {
        let mut left = ioctl_fionread(&self.from).unwrap_or(0) as usize;
        while left > 0 {
            left = match self.carry(chunk) {
                0 => 0,
                count => left.saturating_sub(count),
            };
        }
        // The lock tells a later `run` that the job is still at work.
        self.log.iter().for_each(|log| _ = log.unlock());
        self.owner = None;
        self.finish()
    }
}

struct State {
    to: Writer,
    streams: Vec<Stream>,
    /// Those of the streams that closed before their jobs had ended.
    faults: HashMap<i32, Faults>,
    backlog: Rc<RefCell<Backlog>>,
    chunk: Vec<u8>,
}

impl State {
    fn obey(&mut self, task: CarrierTask) {
        match task {
            CarrierTask::Open { owner, route, from, log } => {
                let to =
                    Outlet { to: self.to, place: route.place.map(|at| (at, self.backlog.clone())) };
                let (lines, faults) = (Lines::new(route, to), Faults::default());
                self.streams.push(Stream { owner: Some(owner), from, log, lines, faults, lost: 0 });
            }
            CarrierTask::Advance { owner, front } => {
                let sink = errno(self.backlog.borrow_mut().advance(front, &mut self.to));
                let all = self.faults.entry(owner).or_default();
                *all = all.or(Faults { log: None, sink });
            }
            CarrierTask::Drain { owner, answer } => {
                let earlier = self.faults.remove(&owner).unwrap_or_default();
                let theirs = self.streams.iter_mut().filter(|stream| stream.owner == Some(owner));
                let faults =
                    theirs.map(|stream| stream.drain(&mut self.chunk)).fold(earlier, Faults::or);
                // Whoever asked may have been killed since.
                let _ = serde_json::to_vec(&faults).map(|text| (&*answer).write_all(&text));
            }
        }
    }

    fn carry(&mut self, at: usize) {
        if self.streams[at].carry(&mut self.chunk) == 0 {
            let mut stream = self.streams.remove(at);
            let faults = stream.finish();
            if let Some(owner) = stream.owner {
                let all = self.faults.entry(owner).or_default();
                *all = all.or(faults);
            }
        }
    }

    /// `bell` has a byte for each task, and closes when there will be no more.
    fn serve(&mut self, bell: PipeReader, tasks: &Receiver<CarrierTask>) -> io::Result<()> {
        let mut bell = Some(bell);
        while bell.is_some() || !self.streams.is_empty() {
            let pipes = self.streams.iter().map(|stream| PollFd::new(&stream.from, PollFlags::IN));
            let mut fds: Vec<PollFd> =
                pipes.chain(bell.iter().map(|bell| PollFd::new(bell, PollFlags::IN))).collect();
            retry_on_intr(|| poll(&mut fds, None))?;
            let mut ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
            let has_rung = bell.is_some() && ready.pop() == Some(true);
            // From the back, since streams are taken out on the way.
            (0..ready.len()).rev().filter(|at| ready[*at]).for_each(|at| self.carry(at));
            if has_rung {
                bell.take_if(|bell| bell.read(&mut self.chunk).is_ok_and(|count| count == 0));
                tasks.try_iter().for_each(|task| self.obey(task));
            }
        }
        // The launcher may have been killed.
        self.backlog.borrow_mut().advance(usize::MAX, &mut self.to)
    }
}

pub struct Carrier {
    tasks: Sender<CarrierTask>,
    bell: PipeWriter,
}

impl Carrier {
    /// The thread ends once this has been dropped, and its last stream has closed.
    pub fn spawn(sink: Sink) -> io::Result<(Self, JoinHandle<io::Result<()>>)> {
        let ((rung, bell), (tasks, inbox)) = (io::pipe()?, channel());
        let null = File::options().write(true).open("/dev/null")?;
        let thread = std::thread::Builder::new().spawn(move || {
            let (to, release): (_, fn(File) -> _) = match sink {
                Sink::Stdout => (rustix::stdio::stdout(), rustix::stdio::dup2_stdout),
                Sink::Stderr => (rustix::stdio::stderr(), rustix::stdio::dup2_stderr),
            };
            let (streams, faults, backlog) = Default::default();
            State { to: Writer::new(to), streams, faults, backlog, chunk: vec![0; CHUNK] }
                .serve(rung, &inbox)?;
            // Its reader waits for every copy to close.
            Ok(release(null)?)
        })?;
        Ok((Self { tasks, bell }, thread))
    }

    pub fn send(&mut self, task: CarrierTask) {
        // A task that is dropped closes its descriptors, which is how the asker hears of it.
        let _ = (self.tasks.send(task), self.bell.write_all(b"!"));
    }
}
