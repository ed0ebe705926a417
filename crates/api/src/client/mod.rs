//! Talks to a daemon, and starts one on demand.

pub mod render;
pub mod rivals;
pub mod watcher;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::Context;
use serde::de::DeserializeOwned;

use crate::base::{BadInput, bad, ourselves, proc_root, runtime, warn};
use crate::config::Config;
use crate::formats::trace;
use crate::protocol::{Envelope, Reply, Report, Request};

const PATIENCE: Duration = Duration::from_secs(10);
/// A daemon may be ending, or another client may be starting one, just as we look.
const ATTEMPTS: u32 = 20;
/// How long a daemon that is stopped is given to answer.
const GLANCE: Duration = Duration::from_millis(100);
/// Where a daemon that is started on demand finds the file for its trace.
pub const TRACE_DESCRIPTOR: i32 = 3;

#[derive(Debug, thiserror::Error)]
#[error("no daemon is started from inside another daemon's job, as it would be paused with that")]
struct InsideAJob;

/// One connection. A daemon that was started on demand does not end while it has any.
pub struct Client {
    stream: BufReader<UnixStream>,
    pub dir: PathBuf,
    /// The daemon, if we started it.
    pub daemon: Option<Child>,
}

impl Client {
    pub fn connect(dir: &Path) -> anyhow::Result<Self> {
        let stream = UnixStream::connect(dir.join(runtime::SOCKET))?;
        // Anyone could have made a directory in /tmp before us.
        let ((pid, uid), us) = (host::peer_of(&stream)?, rustix::process::geteuid().as_raw());
        anyhow::ensure!(uid == 0 || us == 0 || uid == us, "the socket is another user's");
        // It would take our PIDs for those of other processes.
        anyhow::ensure!(pid.is_some(), "the daemon is outside this PID namespace");
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let mut client = Self { stream: BufReader::new(stream), dir: dir.into(), daemon: None };
        // Once it has answered, it has counted us, and will not end under us.
        client.ask::<Vec<String>>(Request::Reserve { count: 0 })?;
        Ok(client)
    }

    /// Joins every daemon that answers: this user's, the service, then the private ones, newest
    /// first. There is at least one.
    pub fn all() -> anyhow::Result<Vec<Self>> {
        let dir = runtime::dir();
        let (mut answering, mut errors) = (Vec::new(), Vec::new());
        let others = runtime::system_dir().into_iter().chain(runtime::private_dirs());
        for dir in [dir.clone()].into_iter().chain(others) {
            match Self::connect(&dir) {
                Ok(client) => answering.push(client),
                Err(error) => errors.push(error),
            }
        }
        if !answering.is_empty() {
            return Ok(answering);
        }
        // A daemon that turns us away has said why.
        if let Some(at) = errors.iter().position(|error| error.is::<BadInput>()) {
            return Err(errors.remove(at));
        }
        let remedy = "`run`, `exec` and `register` start one";
        anyhow::bail!("no daemon answers in {} ({}); {remedy}", dir.display(), errors[0])
    }

    /// Joins the first of [`Self::all`].
    pub fn existing() -> anyhow::Result<Self> {
        Ok(Self::all()?.remove(0))
    }

    /// Call when the daemon has gone: its guardian may have been killed with it.
    pub fn clear_up(self) {
        Self::clear_up_in(&self.dir);
    }

    /// Resumes what a dead daemon left paused in `dir`. It leaves a live one alone.
    pub fn clear_up_in(dir: &Path) {
        // Another user's directory is for that user, or for systemd, to clear.
        if runtime::check_owner(dir).is_ok()
            && let Err(error) = runtime::clean_if_dead(dir)
        {
            warn(format!("{error}; try `consolidator restore`"));
        }
    }

    /// Asks a daemon that was started on demand in `dir` to end, and waits for that.
    pub fn relieve(dir: &Path) {
        let Ok(mut client) = Self::connect(dir) else { return };
        let daemon = peer(client.stream.get_ref()).and_then(|pid| host::Process::open(pid).ok());
        if !client.ask::<()>(Request::HandOver).is_err_and(|error| error.is::<BadInput>()) {
            daemon.map(|daemon| daemon.ends_within(PATIENCE));
        }
    }

    /// Joins this user's daemon or else the service, or starts one that ends with its last group.
    pub fn shared() -> anyhow::Result<Self> {
        let dir = runtime::dir();
        let mut attempt = 1;
        loop {
            let service =
                |error| runtime::system_dir().ok_or(error).and_then(|d| Self::connect(&d));
            let start = |error: anyhow::Error| match host::our_holder(proc_root()) {
                _ if error.is::<BadInput>() => Err(error),
                Some(holder) => Self::start_through(holder).and_then(|()| Self::connect(&dir)),
                None => Self::start(&dir, &Config::default()),
            };
            match Self::connect(&dir).or_else(service).or_else(start) {
                Err(error) if error.is::<InsideAJob>() => return Err(error),
                Err(_) if attempt < ATTEMPTS && dir.is_dir() => attempt += 1,
                outcome => return outcome,
            }
            std::thread::sleep(Duration::from_millis(10) * attempt);
        }
    }

    /// A daemon that we started would be paused with the job that we are in, and so would keep other
    /// jobs waiting past their limits. So the private daemon that holds us is asked to start it.
    fn start_through(holder: i32) -> anyhow::Result<()> {
        let mut clients = runtime::private_dirs().into_iter().flat_map(|dir| Self::connect(&dir));
        let client = clients.find(|client| peer(client.stream.get_ref()) == Some(holder));
        client.ok_or(InsideAJob)?.ask(Request::StartShared)
    }

    /// For a private daemon: starts the shared one, unless it answers already.
    pub fn start_beside_private() -> anyhow::Result<()> {
        let own = runtime::dir();
        let dir = own.parent().filter(|_| runtime::is_private(&own));
        let dir = dir.ok_or_else(|| bad("this daemon is not a private one"))?;
        let client = Self::connect(dir).or_else(|_| Self::start(dir, &Config::default()))?;
        client.daemon.map(|mut daemon| std::thread::spawn(move || daemon.wait()));
        Ok(())
    }

    /// The daemon in `dir`, if it takes a connection and then does not answer.
    pub fn unresponsive(dir: &Path) -> Option<host::Process> {
        let stream = UnixStream::connect(dir.join(runtime::SOCKET)).ok()?;
        let daemon = host::Process::open(peer(&stream)?).ok()?;
        let state = procfs::process::Process::new(daemon.pid()).ok()?.stat().ok()?.state;
        stream.set_read_timeout(Some(if state == 'T' { GLANCE } else { PATIENCE / 3 })).ok()?;
        let mut client = Self { stream: BufReader::new(stream), dir: dir.into(), daemon: None };
        let answer = client.ask::<Vec<String>>(Request::Reserve { count: 0 });
        let kind = answer.err()?.downcast_ref::<io::Error>()?.kind();
        (kind == io::ErrorKind::WouldBlock).then_some(daemon)
    }

    /// Hangs up on a private daemon, which then completes its trace and clears its directory away.
    /// Fails if the trace is cut short.
    pub fn dismiss(self, patience: Duration) -> anyhow::Result<()> {
        drop(self.stream);
        let Some(mut daemon) = self.daemon else { return Ok(()) };
        let ended = host::Process::open(daemon.id() as i32).map(|p| p.ends_within(patience));
        let mut last_words = String::new();
        if let Some(mut stdout) = daemon.stdout.take().filter(|_| ended.unwrap_or(true)) {
            stdout.read_to_string(&mut last_words)?;
        }
        if last_words.is_empty() { Ok(()) } else { receive(&mut last_words.as_bytes()) }
    }

    /// Starts a daemon for this process alone.
    pub fn private(config: &Config) -> anyhow::Result<Self> {
        Self::start(&runtime::private_dir(), config)
    }

    fn start(dir: &Path, config: &Config) -> anyhow::Result<Self> {
        let trace = config.record.as_deref().map(trace::create).transpose()?;
        runtime::create(dir)?;
        let log = dir.join(runtime::LOG);
        let log = File::create(&log).with_context(|| format!("cannot write {}", log.display()))?;
        let mut command = ourselves("daemon");
        if let Some(trace) = trace {
            // SAFETY: between fork and exec this only calls dup2 and fcntl, which are async-signal-safe.
            unsafe {
                command.pre_exec(move || {
                    libc::dup2(trace.as_raw_fd(), TRACE_DESCRIPTOR);
                    libc::fcntl(TRACE_DESCRIPTOR, libc::F_SETFD, 0);
                    Ok(())
                })
            };
        }
        let mut daemon = command
            .arg("--on-demand")
            .env(runtime::VARIABLE, dir)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()
            .context("cannot start a daemon")?;
        let (Some(stdin), Some(stdout)) = (daemon.stdin.take(), daemon.stdout.as_mut()) else {
            anyhow::bail!("cannot talk to the daemon that was started");
        };
        serde_json::to_writer(stdin, config)?;
        if let Err(error) = receive::<()>(&mut BufReader::new(stdout)) {
            daemon.wait()?;
            return Err(error);
        }
        Ok(Self { daemon: Some(daemon), ..Self::connect(dir)? })
    }

    /// Whether its gate is one that stops jobs, or may be.
    pub fn stops(&mut self) -> bool {
        self.ask::<Report>(Request::Status)
            .ok()
            .and_then(|it| it.gate)
            .is_none_or(host::Gate::stops)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: Request) -> anyhow::Result<T> {
        let line = serde_json::to_string(&Envelope { version: request.version(), request })? + "\n";
        // A daemon that has hung up may have said why first, and the reading reports it if not.
        let _ = self.stream.get_mut().write_all(line.as_bytes());
        receive(&mut self.stream)
    }
}

/// The PID of the daemon that listens.
fn peer(stream: &UnixStream) -> Option<i32> {
    host::peer_of(stream).ok()?.0
}

fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> anyhow::Result<T> {
    let mut line = String::new();
    let read = from.read_line(&mut line);
    read.and_then(
        |bytes| if bytes == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) },
    )
    .context("the daemon did not answer")?;
    serde_json::from_str::<Reply<T>>(&line)
        .context("cannot read the daemon's answer")?
        .into_result()
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.get_ref().as_fd()
    }
}
