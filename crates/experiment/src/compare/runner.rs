//! Runs one way once, and times it.

use std::hash::{DefaultHasher, Hasher};
use std::io::{PipeReader, Read};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::bail;
use api::base::signals::Signals;
use api::base::{proc_root, say, warn};
use indicatif::ProgressBar;
use launch::jobs::parallel::has_values;

use super::contest::Timing;
use super::ways::Way;
use crate::runner::{ENDING, Interrupted};
use crate::warden::{self, Warden};

/// A failure is shown with so much of the end of what the command printed.
const LAST_BYTES: usize = 1500;
const TICK: Duration = Duration::from_secs(1);

pub struct Runner {
    signals: Signals,
    bar: ProgressBar,
    is_batch: bool,
    /// The file that is our standard input. Each run reads it from its start.
    input: Option<PathBuf>,
    /// The last run was ended early.
    pub is_cut: bool,
}

/// What a run has printed on one stream.
struct Stream {
    pipe: Option<PipeReader>,
    in_order: DefaultHasher,
    /// How often each byte has come. The jobs of a batch print in any order.
    counts: [u64; 256],
    last: Vec<u8>,
}

impl Stream {
    fn new(pipe: PipeReader) -> Self {
        Self { pipe: Some(pipe), in_order: DefaultHasher::new(), counts: [0; _], last: Vec::new() }
    }

    fn read(&mut self) -> std::io::Result<()> {
        let mut buffer = [0; 1 << 16];
        let length = self.pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut buffer))?;
        self.pipe.take_if(|_| length == 0);
        let new = &buffer[..length];
        self.in_order.write(new);
        new.iter().for_each(|byte| self.counts[usize::from(*byte)] += 1);
        self.last.extend(&new[length.saturating_sub(LAST_BYTES)..]);
        self.last.drain(..self.last.len().saturating_sub(LAST_BYTES));
        Ok(())
    }

    fn digest(&self, in_any_order: bool) -> u64 {
        let mut counted = DefaultHasher::new();
        self.counts.iter().for_each(|count| counted.write_u64(*count));
        if in_any_order { counted.finish() } else { self.in_order.finish() }
    }
}

impl Runner {
    pub fn new(is_batch: bool, bar: ProgressBar) -> anyhow::Result<Self> {
        let (stdin, has_input) = (proc_root().join("self/fd/0"), has_values(Duration::ZERO));
        let input = Some(stdin).filter(|stdin| has_input && !is_batch && stdin.is_file());
        if has_input && input.is_none() && !is_batch {
            warn(
                "a pipe cannot be read twice, so the command gets no input; save it, and give it with <",
            );
        }
        Ok(Self { signals: Signals::catch(&ENDING)?, bar, is_batch, input, is_cut: false })
    }

    /// Prints a line of progress.
    pub fn tell(&self, line: String) {
        self.bar.suspend(|| say(line));
    }

    /// It is an error if the command fails, or we are [`Interrupted`].
    pub fn run(&mut self, way: &Way, limit: Option<Duration>) -> anyhow::Result<Timing> {
        self.bar.set_message(format!("running: {}", way.name));
        let ((out, to_out), (err, to_err)) = (std::io::pipe()?, std::io::pipe()?);
        let input = self.input.as_ref().map(std::fs::File::open).transpose()?;
        let mut command = warden::command(&way.argv, true);
        command.env_remove(fit::settings::MODE).envs(way.variables.iter().copied());
        command.stdin(input.map_or(Stdio::null(), Stdio::from)).stdout(to_out).stderr(to_err);
        let (began, warden) = (Instant::now(), Warden(command.spawn()?));
        drop(command);
        let follows_cut = std::mem::replace(&mut self.is_cut, true);
        let (mut streams, mut cut_at, mut signal) = ([out, err].map(Stream::new), None, None);
        // The warden holds the pipes open until all that it looks after has ended.
        let ended = host::Process::open(warden.pid())?;
        let mut seconds = None;
        loop {
            signal = signal.or(self.signals.take());
            let left = limit.map(|limit| limit.saturating_sub(began.elapsed()));
            if cut_at.is_none()
                && seconds.is_none()
                && (signal.is_some() || left == Some(Duration::ZERO))
            {
                cut_at = Some(began.elapsed().as_secs_f64());
                warden.dismiss();
            }
            let open = streams.iter().filter_map(|stream| Some(stream.pipe.as_ref()?.as_fd()));
            let watched = Vec::from_iter(open.chain([ended.as_fd()]));
            let wait = left.filter(|_| cut_at.is_none()).map_or(TICK, |left| left.min(TICK));
            let mut ready = self.signals.wait(&watched, Some(wait))?;
            if ready.pop() == Some(true) {
                seconds.get_or_insert(began.elapsed().as_secs_f64());
                if !ready.contains(&true) {
                    break;
                }
            }
            let open = streams.iter_mut().filter(|stream| stream.pipe.is_some());
            open.zip(ready)
                .filter(|(_, ready)| *ready)
                .try_for_each(|(stream, _)| stream.read())?;
            self.bar.tick();
        }
        if let Some(signal) = signal {
            bail!(Interrupted(signal));
        }
        if let Some(seconds) = cut_at {
            return Ok(Timing { seconds, output: None });
        }
        self.is_cut = false;
        match warden.exit_code()? {
            0 => {
                let output = Some(streams[0].digest(self.is_batch));
                Ok(Timing { seconds: seconds.unwrap_or_default(), output })
            }
            code => Err(failure(way, code, follows_cut, &streams)),
        }
    }
}

fn failure(way: &Way, code: u8, follows_cut: bool, streams: &[Stream; 2]) -> anyhow::Error {
    let mut lines = vec![format!("the command failed with status {code}, run as: {}", way.line)];
    let last = streams.iter().map(|stream| String::from_utf8_lossy(&stream.last).trim().to_owned());
    lines.extend(last.filter(|text| !text.is_empty()));
    if follows_cut {
        lines.push(
            "The run before it was ended early, and may have left something half done.".into(),
        );
    }
    if way.name != "plain" {
        lines.push(format!(
            "If it fails only in this way, leave that out with --skip {}.",
            way.name
        ));
    }
    anyhow::anyhow!(lines.join("\n"))
}
