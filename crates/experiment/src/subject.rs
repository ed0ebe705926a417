//! One workload while it runs. On the host and in a guest it is the same shell script: it says
//! that it is ready, waits to be told to go, and marks the end of each run in its output. So all
//! times are the host's.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use api::base::mitigation::Mitigation;
use api::base::proc_root;
use bytesize::ByteSize;
use procfs::WithCurrentSystemInfo;
use regex_lite::Regex;
use rustix::process::{Resource, Rlimit};

use crate::file::{Throughput, Workload};
use crate::qemu;
use crate::results::WorkloadResult;
use crate::warden::{self, Warden};

const MARK: &str = "consolidator-mark";
const LONGEST_LINE: usize = 64 * 1024;
const LARGEST_LOG: usize = 16 << 20;
/// What a kernel prints when it has lost its CPUs for too long.
const STALLS: [&str; 5] = [
    "soft lockup",
    "hard LOCKUP",
    "detected stall",
    "detected expedited stall",
    "blocked for more",
];
const MOST_STALLS: usize = 20;

/// How to start one.
pub struct Launch<'a> {
    pub workload: &'a Workload,
    pub vars: BTreeMap<String, OsString>,
    pub again: bool,
    /// QEMU's command line, the guest's set-up, and the time that it has to boot.
    pub guest: Option<(Vec<OsString>, String, Duration)>,
    pub mitigate: &'a [Mitigation],
    pub dir: PathBuf,
    pub log: PathBuf,
    pub memory: ByteSize,
    pub disk: ByteSize,
}

pub struct Subject {
    pub job: WorkloadResult,
    pub ready: bool,
    warden: Warden,
    output: PipeReader,
    line: Vec<u8>,
    last_line: String,
    log: (File, PathBuf, usize),
    /// The script, until a guest's shell is there to have it typed in.
    untyped: Option<String>,
    ready_by: Option<Instant>,
    pattern: Option<Regex>,
    /// stress-ng has a line for each stressor. Otherwise the last match counts.
    sums: bool,
    rate: Option<f64>,
    /// Each run's rate times its length, in sum.
    work: f64,
    /// When it was told to go, and its CPU time then.
    began: Option<(Instant, f64)>,
    dir: PathBuf,
    memory: ByteSize,
    disk: ByteSize,
}

fn script(launch: &Launch) -> anyhow::Result<String> {
    let mut script = format!("MARK={MARK}\n");
    if let Some((_, setup, _)) = &launch.guest {
        script += setup;
        script +=
            "grep -r . /sys/devices/system/cpu/vulnerabilities | sed \"s|^[^:]*/|$MARK has |\"\n";
    }
    for (name, value) in &launch.vars {
        // The script is text, so the shell itself makes any other bytes.
        let spelt = || format!("\"$(printf '{}')\"", escaped(value.as_bytes()));
        let quoted = value.to_str().map(shlex::try_quote).transpose()?;
        script += &format!("export {name}={}\n", quoted.map_or_else(spelt, String::from));
    }
    let command = shlex::try_quote(&launch.workload.command)?;
    let once = if launch.again { ":" } else { "break" };
    Ok(script
        + &format!(
            "echo $MARK ready; read _ || exit
            while :; do /bin/sh -c -- {command} </dev/null; echo \"$MARK end $?\"; {once}; done
            read _"
        ))
}

/// A format that makes `printf` print these bytes.
fn escaped(bytes: &[u8]) -> String {
    let escape = |byte: &u8| match byte.is_ascii_alphanumeric() {
        true => char::from(*byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    bytes.iter().map(escape).collect()
}

/// Lines that run `script` when typed. They are short and plain, so no line editor alters them.
fn typed(script: &str) -> String {
    let line = |chunk: &[u8]| format!("S=$S'{}'\n", escaped(chunk));
    let lines: String = script.as_bytes().chunks(128).map(line).collect();
    format!("stty -echo; S=\n{lines}/bin/sh -c \"$(printf \"$S\")\"\n")
}

/// The disk space of all that is under `path`.
pub fn disk_use(path: &Path) -> u64 {
    let Ok(file) = path.symlink_metadata() else { return 0 };
    let inside = file.is_dir().then(|| std::fs::read_dir(path).ok()).flatten();
    let inside = inside.into_iter().flatten().flatten().map(|entry| disk_use(&entry.path()));
    file.blocks() * 512 + inside.sum::<u64>()
}

impl Subject {
    pub fn start(launch: Launch) -> anyhow::Result<Self> {
        let (script, (output, writer)) = (script(&launch)?, std::io::pipe()?);
        let mut command = match &launch.guest {
            Some((qemu, ..)) => warden::command(qemu, false),
            None => warden::command(&["/bin/sh", "-c", &script], false),
        };
        command
            .current_dir(&launch.dir)
            .env("TMPDIR", &launch.dir)
            .env("PATH", qemu::search_path());
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let mitigate = launch.mitigate.to_vec();
        let largest = Some(launch.disk.as_u64());
        let confine = move || {
            rustix::process::setrlimit(
                Resource::Fsize,
                Rlimit { current: largest, maximum: largest },
            )?;
            Ok(mitigate.iter().try_for_each(|mitigation| mitigation.switch_on())?)
        };
        // SAFETY: between fork and exec this only makes system calls.
        unsafe { command.pre_exec(confine) };
        let log = (File::create(&launch.log)?, launch.log, 0);
        let pattern = launch.workload.throughput.pattern()?;
        let name = &launch.workload.name;
        let warden = command.spawn().map(Warden).with_context(|| match launch.mitigate {
            [] => format!("cannot start {name}"),
            _ => format!("cannot start {name} with mitigations; this kernel may not offer them"),
        })?;
        Ok(Self {
            job: WorkloadResult { workload: name.clone(), ..WorkloadResult::default() },
            ready: false,
            warden,
            output,
            line: Vec::new(),
            last_line: String::new(),
            log,
            untyped: launch.guest.as_ref().map(|_| script),
            ready_by: launch.guest.map(|(.., patience)| Instant::now() + patience),
            pattern,
            sums: launch.workload.throughput == Throughput::StressNg,
            rate: None,
            work: 0.0,
            began: None,
            dir: launch.dir,
            memory: launch.memory,
            disk: launch.disk,
        })
    }

    pub fn pid(&self) -> i32 {
        self.warden.pid()
    }

    fn send(&mut self, text: &str) {
        // If it has ended, its output ends too, and that is reported.
        let _ = self.warden.0.stdin.as_mut().map(|input| input.write_all(text.as_bytes()));
    }

    pub fn go(&mut self) {
        self.began = Some((Instant::now(), self.usage().0));
        self.send("\n");
    }

    pub fn has_begun(&self) -> bool {
        self.began.is_some()
    }

    fn processes(&self) -> impl Iterator<Item = procfs::process::Process> {
        let pids = host::descendants(proc_root(), &[self.pid()]).into_iter();
        pids.filter_map(|pid| procfs::process::Process::new(pid as i32).ok())
    }

    /// The bytes that it holds, with shared pages counted once. This is slow to read.
    fn own_bytes(&self) -> u64 {
        let share = |process: procfs::process::Process| {
            let rollup = process.smaps_rollup().ok().map(|rollup| rollup.memory_map_rollup);
            let share = rollup.and_then(|maps| maps.0.first()?.extension.map.get("Pss").copied());
            share.or_else(|| Some(process.stat().ok()?.rss_bytes().get()))
        };
        self.processes().filter_map(share).sum()
    }

    /// The CPU seconds of all its processes, past and present, and their resident bytes.
    fn usage(&self) -> (f64, u64) {
        let (mut ticks, mut bytes) = (0, 0);
        for stat in self.processes().filter_map(|process| process.stat().ok()) {
            ticks += stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64;
            bytes += stat.rss_bytes().get();
        }
        (ticks as f64 / procfs::ticks_per_second() as f64, bytes)
    }

    pub fn fault(&self, what: impl std::fmt::Display) -> anyhow::Error {
        let last = console::truncate_str(&self.last_line, 200, "...");
        let last = if last.is_empty() { String::new() } else { format!(" after {last:?}") };
        let log = self.log.1.file_name().unwrap_or_default().display();
        anyhow::anyhow!("{} {what}{last}; see logs/{log}", self.job.workload)
    }

    /// Holds it to its caps, and a guest to its time to boot.
    pub fn police(&self) -> anyhow::Result<()> {
        let (memory, disk) = (self.memory, self.disk);
        match self.ready_by {
            Some(due) if !self.ready && Instant::now() > due => {
                bail!(self.fault("did not boot in time"))
            }
            // A guest's memory is its own cap.
            Some(_) => {}
            None => ensure!(
                self.usage().1 <= memory.as_u64() || self.own_bytes() <= memory.as_u64(),
                self.fault(format!("used more than its {memory} of memory"))
            ),
        }
        let fits = disk_use(&self.dir) <= disk.as_u64();
        ensure!(fits, self.fault(format!("used more than its {disk} of disk")));
        Ok(())
    }

    /// Takes in its output. Call when there is some.
    pub fn listen(&mut self) -> anyhow::Result<()> {
        let mut buffer = [0; 16 * 1024];
        let count = self.output.read(&mut buffer)?;
        if count == 0 {
            let booting = self.ready_by.is_some() && !self.ready;
            bail!(self.fault(if booting { "failed to boot" } else { "ended unexpectedly" }));
        }
        if self.log.2 < LARGEST_LOG {
            self.log.0.write_all(&buffer[..count]).context("cannot write a log")?;
            self.log.2 += count;
        }
        for piece in buffer[..count].split_inclusive(|byte| b"\n\r".contains(byte)) {
            self.line.extend(piece);
            if piece.ends_with(b"\n") || piece.ends_with(b"\r") || self.line.len() > LONGEST_LINE {
                let line = std::mem::take(&mut self.line);
                self.hear(String::from_utf8_lossy(&line).trim())?;
            }
        }
        if self.untyped.is_some() {
            let prompt =
                console::strip_ansi_codes(&String::from_utf8_lossy(&self.line)).into_owned();
            if prompt.ends_with("login: ") {
                self.line.clear();
                self.send("root\n");
            } else if let Some(script) = self.untyped.take_if(|_| prompt.ends_with("# ")) {
                self.send(&typed(&script));
            }
        }
        Ok(())
    }

    fn hear(&mut self, line: &str) -> anyhow::Result<()> {
        // The command's last line may have had no end.
        let (text, marked) = line.split_once(MARK).unwrap_or((line, ""));
        if !text.is_empty() {
            self.last_line = console::strip_ansi_codes(text).into();
        }
        let stalled = self.ready_by.is_some() && STALLS.iter().any(|sign| text.contains(sign));
        if stalled && self.job.stalls.len() < MOST_STALLS {
            self.job.stalls.push(text.into());
        }
        let found = self.pattern.as_ref().and_then(|pattern| pattern.captures(text)?.get(1));
        if let Some(number) = found.map(|number| number.as_str()).filter(|_| self.has_begun()) {
            let rate = number.parse().ok().filter(|rate: &f64| (0.0..1e30).contains(rate));
            let rate = rate.ok_or_else(|| self.fault(format!("gave {number:?} for a rate")))?;
            self.rate = Some(rate + self.rate.filter(|_| self.sums).unwrap_or(0.0));
        }
        match marked.trim().split_once(' ') {
            None => self.ready |= marked == " ready",
            Some(("has", fact)) => {
                let fact = fact.split_once(':').map(|(name, state)| (name.into(), state.into()));
                self.job.mitigations.extend(fact);
            }
            Some(("end", code)) => match code.split(|c: char| !c.is_ascii_digit()).next() {
                Some("0") => self.end_run()?,
                Some("127") => bail!(self.fault("lacks a program")),
                _ => bail!(self.fault(format!("exited with status {code}"))),
            },
            Some(_) => {}
        }
        Ok(())
    }

    fn end_run(&mut self) -> anyhow::Result<()> {
        let Some((began, cpu_before)) = self.began else { return Ok(()) };
        let seconds = began.elapsed().as_secs_f64();
        self.work += match (&self.pattern, self.rate.take()) {
            (None, _) => 1.0,
            (_, Some(rate)) => rate * (seconds - self.job.seconds.unwrap_or(0.0)),
            (_, None) => bail!(self.fault("printed nothing that gives its throughput")),
        };
        self.job.runs += 1;
        (self.job.seconds, self.job.throughput) = (Some(seconds), Some(self.work / seconds));
        self.job.cpus = Some((self.usage().0 - cpu_before) / seconds);
        Ok(())
    }

    /// Has it ended, without waiting for that.
    pub fn dismiss(&self) {
        self.warden.dismiss();
    }
}

/// Readable when [`Subject::listen`] has something to take in.
impl AsFd for Subject {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.output.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typed_script_arrives_as_it_was_written() {
        let text = "-100%s \\n $(x) `y` 'é' \"!!\"\t7\n".repeat(20);
        let lines = typed(&format!("printf %s {}", shlex::try_quote(&text).unwrap()));
        let output = std::process::Command::new("/bin/sh").args(["-c", &lines]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), text);
    }
}
