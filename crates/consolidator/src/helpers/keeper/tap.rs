//! Carries one stream of a job's output to its log and to ours, with a label on each line if there is
//! one. The job writes to a pipe and not to the log, which `echo >/dev/stderr` would empty.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};

const CHUNK: usize = 64 * 1024;
/// A longer line is broken, so that a job cannot fill our memory.
const LONGEST_LINE: usize = 1 << 20;

pub struct Tap {
    /// Closing it tells the thread that the job has ended.
    job_lives: Option<PipeWriter>,
    /// Says whether the log is whole, once all that the job wrote has been carried.
    drained: Receiver<io::Result<()>>,
    thread: JoinHandle<()>,
}

struct Carrier {
    from: PipeReader,
    /// `None` once nobody reads it.
    to: Option<BorrowedFd<'static>>,
    log: Option<io::Result<File>>,
    tag: Option<String>,
    /// The part of a line that has come so far.
    line: Vec<u8>,
}

impl Carrier {
    fn show(&mut self, mut bytes: &[u8]) {
        while let Some(to) = self.to.filter(|_| !bytes.is_empty()) {
            match rustix::io::write(to, bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::AGAIN | Errno::INTR) => {
                    _ = poll(&mut [PollFd::new(&to, PollFlags::OUT)], None)
                }
                Err(_) => self.to = None,
            }
        }
    }

    /// Each write is of whole lines, and small enough for a pipe to keep it apart from other jobs'.
    fn show_lines(&mut self, tag: &str, bytes: &[u8]) {
        let mut ready = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece);
            if self.line.len() >= LONGEST_LINE && !piece.ends_with(b"\n") {
                self.line.push(b'\n');
            }
            if self.line.ends_with(b"\n") {
                let line = [tag.as_bytes(), b"\t", &std::mem::take(&mut self.line)].concat();
                if ready.len() + line.len() > libc::PIPE_BUF {
                    self.show(&std::mem::take(&mut ready));
                }
                ready.extend(line);
            }
        }
        self.show(&ready);
    }

    /// Carries what is in the pipe, and returns how much that was. It is 0 when the pipe has closed, or
    /// when the output has nowhere to go. The job then gets the SIGPIPE that it would have had without us.
    fn carry(&mut self, chunk: &mut [u8]) -> usize {
        let count = self.from.read(chunk).unwrap_or(0);
        self.log = self
            .log
            .take()
            .map(|log| log.and_then(|mut log| log.write_all(&chunk[..count]).map(|()| log)));
        match self.tag.clone() {
            Some(tag) => self.show_lines(&tag, &chunk[..count]),
            None => self.show(&chunk[..count]),
        }
        if self.to.is_none() && self.log.is_none() { 0 } else { count }
    }

    fn end_line(&mut self) {
        if let Some(tag) = self.tag.clone().filter(|_| !self.line.is_empty()) {
            self.show_lines(&tag, b"\n");
        }
    }

    /// Returns whether the pipe is still open. A process that the job left behind may hold it.
    fn serve(&mut self, job_ends: &PipeReader, chunk: &mut [u8]) -> bool {
        loop {
            let mut fds = [&self.from, job_ends].map(|fd| PollFd::new(fd, PollFlags::IN));
            if retry_on_intr(|| poll(&mut fds, None)).is_err() || !fds[1].revents().is_empty() {
                break;
            }
            if self.carry(chunk) == 0 {
                return false;
            }
        }
        let mut left = ioctl_fionread(&self.from).unwrap_or(0) as usize;
        while left > 0 {
            match self.carry(chunk) {
                0 => return false,
                count => left = left.saturating_sub(count),
            }
        }
        true
    }
}

impl Tap {
    /// Also returns the end that the job writes to.
    pub fn open(
        to: BorrowedFd<'static>,
        log: Option<File>,
        tag: Option<String>,
    ) -> io::Result<(Self, PipeWriter)> {
        let ((from, theirs), (job_ends, job_lives)) = (io::pipe()?, io::pipe()?);
        let mut carrier = Carrier { from, to: Some(to), log: log.map(Ok), tag, line: Vec::new() };
        let (report, drained) = channel();
        let thread = std::thread::Builder::new().spawn(move || {
            let mut chunk = vec![0; CHUNK];
            let is_open = carrier.serve(&job_ends, &mut chunk);
            carrier.end_line();
            let failed = carrier.log.take_if(|log| log.is_err());
            let _ = report.send(failed.transpose().map(drop));
            while is_open && carrier.carry(&mut chunk) > 0 {}
            carrier.end_line();
        })?;
        Ok((Self { job_lives: Some(job_lives), drained, thread }, theirs))
    }

    /// Call when the job has ended. It waits until all that the job wrote has been carried.
    pub fn drain(&mut self) -> io::Result<()> {
        self.job_lives = None;
        self.drained.recv().unwrap_or(Ok(()))
    }

    /// Whether a process that the job left behind may still write to it.
    pub fn is_open(&self) -> bool {
        !self.thread.is_finished()
    }
}
