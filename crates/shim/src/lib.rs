//! The client of the kernel shim. Each [`Shim`] is a session: when it is dropped, or its process
//! dies, the kernel resumes whatever it had stopped. A session can also sample, and its [`Rings`] then give
//! each [`Record`].

mod abi;
mod rings;

use std::fs::File;
use std::io;
use std::time::Duration;

use rustix::ioctl::{Opcode, Updater, ioctl};

pub use rings::{Record, Rings, What};

/// Where the module is reached.
pub const DEVICE: &str = "/dev/consolidator";
/// A session's groups are numbered below this.
pub const GROUPS: u32 = abi::GROUPS;
/// Intel's event for every retired store, on both kinds of core from Haswell on.
pub const ALL_STORES: u64 = 0x82d0;

/// What the module says of itself and of this session.
#[derive(Clone, Copy, Debug)]
pub struct Info {
    /// Of its interface.
    pub version: u32,
    /// The rate of records' stamps. It is 0 if the kernel could not time the TSC.
    pub tsc_khz: u32,
    /// Processes that it follows, in all sessions.
    pub members: u32,
    /// Forks that it could not follow, for want of memory.
    pub missed: u32,
    /// Times that this session's lease ran out.
    pub lapses: u32,
    /// Times that it has sanitised a CPU, in all sessions.
    pub sanitised: u32,
}

/// A group's totals since the session began.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Its time on CPUs.
    pub run: Duration,
    /// Times that one of its threads left a CPU.
    pub switches: u64,
    /// Those in which the thread could have gone on.
    pub preemptions: u64,
}

/// The events that a trace records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Stores, by PEBS, which drops some.
    Pebs,
    /// Page faults, of reads and of writes.
    Faults,
    /// Writes to the 64-bit word at this address.
    Watch(u64),
}

/// A session with the module.
#[derive(Debug)]
pub struct Shim(File);

impl Shim {
    /// The error says what is missing, and what to do.
    pub fn open() -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(DEVICE).map_err(|error| {
            let cause = match error.kind() {
                io::ErrorKind::NotFound => "the module consolidator_shim is not loaded".into(),
                _ => format!("cannot open {DEVICE}: {error}; it is for root"),
            };
            io::Error::new(error.kind(), cause)
        })?;
        let shim = Self(file);
        match shim.info()?.version {
            abi::VERSION => Ok(shim),
            other => Err(io::Error::other(format!(
                "the loaded shim speaks version {other}, and this release {}; rebuild it",
                abi::VERSION
            ))),
        }
    }

    fn call<const OPCODE: Opcode, T>(&self, mut request: T) -> io::Result<T> {
        // SAFETY: callers pair each opcode with the structure that `abi` declares it with, and
        // the addresses in a request are of live arrays of the length that it states.
        unsafe { ioctl(&self.0, Updater::<OPCODE, T>::new(&mut request)) }?;
        Ok(request)
    }

    fn raw_info(&self) -> io::Result<abi::Info> {
        self.call::<{ abi::INFO }, _>(abi::Info::default())
    }

    /// The module's state now.
    pub fn info(&self) -> io::Result<Info> {
        let abi::Info { version, tsc_khz, members, missed, lapses, sanitised, .. } =
            self.raw_info()?;
        Ok(Info { version, tsc_khz, members, missed, lapses, sanitised })
    }

    /// Adds a process, and the children that it has from now on. Add parents first.
    pub fn join(&self, group: u32, pid: i32) -> io::Result<()> {
        self.call::<{ abi::JOIN }, _>(abi::Member { group, pid }).map(drop)
    }

    /// Lets one process go, running, or else the whole group.
    pub fn leave(&self, group: u32, pid: Option<i32>) -> io::Result<()> {
        self.call::<{ abi::LEAVE }, _>(abi::Member { group, pid: pid.unwrap_or(0) }).map(drop)
    }

    /// A group's live processes, oldest first.
    pub fn members(&self, group: u32) -> io::Result<Vec<i32>> {
        let mut pids = vec![0; 64];
        loop {
            let (count, address) = (pids.len() as u32, pids.as_mut_ptr() as u64);
            let request = abi::Members { group, count, pids: address };
            let found = self.call::<{ abi::MEMBERS }, _>(request)?.count;
            if found <= count || count == abi::MAX_PIDS {
                pids.truncate(found as usize);
                return Ok(pids);
            }
            pids.resize((found * 2).min(abi::MAX_PIDS) as usize, 0);
        }
    }

    /// What a group has done, up to this moment.
    pub fn usage(&self, group: u32) -> io::Result<Usage> {
        let request = abi::Usage { group: group.into(), ..Default::default() };
        let abi::Usage { run_ns, switches, preemptions, .. } =
            self.call::<{ abi::USAGE }, _>(request)?;
        Ok(Usage { run: Duration::from_nanos(run_ns), switches, preemptions })
    }

    /// Stops the groups that are newly `paused`, but for the `spared` processes, and then resumes
    /// the others. Unless it is called again within `lease`, every group is resumed.
    pub fn switch(&self, paused: &[u32], spared: &[i32], lease: Duration) -> io::Result<()> {
        let mut request = abi::Switch {
            lease_ms: lease.as_millis().clamp(1, i32::MAX as u128) as u32,
            nr_spared: spared.len().try_into().unwrap_or(u32::MAX),
            spared: spared.as_ptr() as u64,
            ..Default::default()
        };
        for group in paused {
            let word = request.paused.get_mut(*group as usize / 64);
            *word.ok_or(io::ErrorKind::InvalidInput)? |= 1 << (group % 64);
        }
        self.call::<{ abi::SWITCH }, _>(request).map(drop)
    }

    /// Clears the predictor and the caches of `cpu`, to which the calling thread must be pinned, and
    /// then overwrites so many `bytes` of cache.
    pub fn sanitise(&self, cpu: u32, bytes: u64) -> io::Result<()> {
        let bytes = bytes.min(abi::MAX_OVERWRITE.into()) as u32;
        self.call::<{ abi::SANITISE }, _>(abi::Sanitise { cpu, bytes }).map(drop)
    }

    /// Starts recording switches and stores. `records`, for each CPU, is a power of two from 128.
    pub fn rings(&self, records: u32) -> io::Result<Rings> {
        self.call::<{ abi::RINGS }, _>(abi::Rings { records })?;
        Rings::map(&self.0, self.raw_info()?.cpus, records)
    }

    /// Readies a record of every `period`th event of a thread. It needs the rings, and is off.
    pub fn trace(&self, tid: i32, source: Source, period: u64) -> io::Result<()> {
        let (source, config) = match source {
            Source::Pebs => (abi::SOURCE_PEBS, ALL_STORES),
            Source::Faults => (abi::SOURCE_FAULTS, 0),
            Source::Watch(address) => (abi::SOURCE_WATCH, address),
        };
        self.call::<{ abi::TRACE }, _>(abi::Trace { tid, source, config, period }).map(drop)
    }

    fn control(&self, tid: i32, action: u32) -> io::Result<u64> {
        Ok(self.call::<{ abi::CONTROL }, _>(abi::Control { tid, action, events: 0 })?.events)
    }

    /// Switches a thread's trace on or off.
    pub fn set_tracing(&self, tid: i32, on: bool) -> io::Result<()> {
        self.control(tid, if on { abi::TRACE_ON } else { abi::TRACE_OFF }).map(drop)
    }

    /// The events that a trace has counted, recorded or not.
    pub fn events(&self, tid: i32) -> io::Result<u64> {
        self.control(tid, abi::TRACE_COUNT)
    }

    /// Ends a trace, and returns its events.
    pub fn end_trace(&self, tid: i32) -> io::Result<u64> {
        self.control(tid, abi::TRACE_END)
    }
}
