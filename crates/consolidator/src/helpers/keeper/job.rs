//! One job as its keeper has it, from its start to its result.

use std::fs::File;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::{SigSet, Signal};

use super::tap::Tap;
use super::vigil::Vigil;
use super::wire::{Batch, Place, Task};
use crate::base::inherited;
use crate::formats::results::{Cut, Finish, Usage};

pub struct Job {
    pub pid: i32,
    /// The process group that it began in.
    pub group: i32,
    /// `None` in the foreground.
    pub batch: Option<Batch>,
    /// The command's wait status, once it has ended.
    pub status: Option<i32>,
    pub vigil: Option<Vigil>,
    /// The signal that it was last sent to end it, and why it was first sent one.
    pub ending: Option<(Signal, Cut)>,
    /// The processes that did not ignore that signal when it was sent.
    pub heard: Vec<i32>,
    pub taps: Vec<Tap>,
    usage: Usage,
    began: (Instant, SystemTime),
    /// Tells a later `run` that this job is still writing its result.
    _claim: Option<File>,
}

impl Job {
    pub fn start(task: Task) -> io::Result<Self> {
        let mut command = Command::new(&task.command[0]);
        command.args(&task.command[1..]);
        let (group, batch) = match task.place {
            Place::Foreground(group) => (group, None),
            Place::Batch(batch) => (0, Some(batch)),
        };
        let (mut taps, mut claim) = (Vec::new(), None);
        match &batch {
            None => inherited::pass_on(&mut command),
            Some(Batch { tag: None, entry: None, .. }) => {}
            Some(Batch { tag, entry, .. }) => {
                let (held, logs) = entry.as_ref().map(|entry| entry.begin()).transpose()?.unzip();
                let [out, err] = logs.map_or([None, None], |logs| logs.map(Some));
                let (out, stdout) = Tap::open(rustix::stdio::stdout(), out, tag.clone())?;
                let (err, stderr) = Tap::open(rustix::stdio::stderr(), err, tag.clone())?;
                command.stdout(stdout).stderr(stderr);
                (taps, claim) = (vec![out, err], held);
            }
        }
        // SAFETY: between fork and exec this only calls pthread_sigmask, which is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        let began = (Instant::now(), SystemTime::now());
        let pid = command.process_group(group).spawn()?.id() as i32;
        let group = if group == 0 { pid } else { group };
        let (status, vigil, ending, heard, usage) = Default::default();
        Ok(Self {
            pid,
            group,
            batch,
            status,
            vigil,
            ending,
            heard,
            taps,
            usage,
            began,
            _claim: claim,
        })
    }

    /// Adds what a process that has been reaped used, with its own children.
    pub fn charge(&mut self, used: &libc::rusage) {
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        self.usage.user_s += seconds(used.ru_utime);
        self.usage.system_s += seconds(used.ru_stime);
        self.usage.peak_bytes = self.usage.peak_bytes.max(used.ru_maxrss as u64 * 1024);
    }

    /// Completes its logs, and writes its result. An error is a sentence for the user.
    pub fn conclude(&mut self, status: i32) -> Result<(), String> {
        let wall: Duration = self.began.0.elapsed();
        let logs: Vec<io::Result<()>> = self.taps.iter_mut().map(Tap::drain).collect();
        let Some(entry) = self.batch.as_ref().and_then(|batch| batch.entry.as_ref()) else {
            return Ok(());
        };
        let finish = Finish {
            status: ExitStatus::from_raw(status),
            cut: self.ending.map(|(_, cut)| cut),
            started: self.began.1,
            wall,
            usage: self.usage,
        };
        // A job whose log has a gap gets no result, so that it is run again.
        let saved = logs.into_iter().collect::<io::Result<()>>().and_then(|()| entry.end(&finish));
        saved.map_err(|error| format!("could not be saved in {}: {error}", entry.dir.display()))
    }
}
