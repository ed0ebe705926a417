//! Samples of where chosen threads write, through the shim or through perf. They are an estimate:
//! PEBS drops stores, so a page without a sample may still have been written.

use std::collections::BTreeMap;
use std::io;

use perf_event_open::config::{Cpu, Opts, Proc, SampleOn, SampleSkid, WakeUpOn};
use perf_event_open::sample::Sampler as Ring;
use perf_event_open::sample::record::Record;
use shim::{Rings, Shim, Source, What};

use crate::description::Code;
use crate::group::{self, Events, PAGE_FAULTS};
use crate::rings;

/// `PERF_TYPE_RAW`.
const STORES: Code = Code { pmu: 4, config: [shim::ALL_STORES, 0, 0] };
/// A prime, so that it does not keep step with a loop.
const STORE_PERIOD: u64 = 20_011;
const SHIM_RECORDS: u32 = 1 << 16;
const RING_BYTES: u64 = 256 << 10;

/// What is sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreEvent {
    /// Stores, by Intel's PEBS.
    Stores,
    /// Page faults, which need no counters, and show only the first touch of a page.
    Faults,
}

enum Route {
    /// With the threads that are traced.
    Shim(Shim, Rings, Vec<u32>),
    Perf(BTreeMap<u32, (Ring, Events)>),
}

/// A sampler of data addresses.
pub struct Stores {
    route: Route,
    event: StoreEvent,
    received: u64,
    /// Samples that were due from threads that are followed no more.
    retired: u64,
}

impl Stores {
    /// Through the shim, which needs root.
    pub fn by_shim(event: StoreEvent) -> io::Result<Self> {
        let shim = Shim::open()?;
        let rings = shim.rings(SHIM_RECORDS)?;
        Ok(Self { route: Route::Shim(shim, rings, Vec::new()), event, received: 0, retired: 0 })
    }

    /// Through `perf_event_open`.
    pub fn by_perf(event: StoreEvent) -> Self {
        Self { route: Route::Perf(BTreeMap::new()), event, received: 0, retired: 0 }
    }

    /// The events that one sample stands for.
    pub fn period(&self) -> u64 {
        if self.event == StoreEvent::Stores { STORE_PERIOD } else { 1 }
    }

    fn followed(&self) -> Vec<u32> {
        match &self.route {
            Route::Shim(_, _, threads) => threads.clone(),
            Route::Perf(streams) => streams.keys().copied().collect(),
        }
    }

    fn due(&self, tid: u32) -> u64 {
        let events = match &self.route {
            Route::Shim(shim, ..) => shim.events(tid as i32).ok(),
            // On a hybrid CPU the event does not run on the small cores, whose stores are taken to be as frequent.
            Route::Perf(streams) => group::read(&streams[&tid].1).ok().map(|all| {
                (all.counts[0] as f64 * all.enabled.div_duration_f64(all.running).max(1.0)) as u64
            }),
        };
        events.unwrap_or(0) / self.period()
    }

    /// Samples these threads from now on, and no others. Drain first.
    pub fn follow(&mut self, threads: &[u32]) -> io::Result<()> {
        let followed = self.followed();
        for &tid in followed.iter().filter(|tid| !threads.contains(tid)) {
            self.retired += self.due(tid);
            match &mut self.route {
                Route::Shim(shim, _, traced) => {
                    traced.retain(|other| *other != tid);
                    shim.end_trace(tid as i32)?;
                }
                Route::Perf(streams) => drop(streams.remove(&tid)),
            }
        }
        for &tid in threads.iter().filter(|tid| !followed.contains(tid)) {
            match self.open(tid) {
                Err(error) if group::is_gone(&error) => {}
                Err(error) if self.event == StoreEvent::Stores && lacks_pebs(&error) => {
                    let cause = "there is no PEBS here: it takes an Intel CPU and its counters";
                    return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
                }
                opened => opened?,
            }
        }
        Ok(())
    }

    fn open(&mut self, tid: u32) -> io::Result<()> {
        let (period, precise) = (self.period(), self.event == StoreEvent::Stores);
        match &mut self.route {
            // The number means some other event there.
            _ if precise && !cfg!(target_arch = "x86_64") => {
                Err(io::Error::from_raw_os_error(libc::ENOENT))
            }
            Route::Shim(shim, _, traced) => {
                shim.trace(
                    tid as i32,
                    if precise { Source::Pebs } else { Source::Faults },
                    period,
                )?;
                traced.push(tid);
                shim.set_tracing(tid as i32, true)
            }
            Route::Perf(streams) => {
                let mut options = Opts { sample_on: SampleOn::Count(period), ..Opts::default() };
                (options.sample_format.data_addr, options.exclude.kernel) = (true, true);
                options.wake_up.on = WakeUpOn::Bytes(u32::MAX);
                if precise {
                    options.sample_skid = SampleSkid::ReqZero;
                }
                let code = if precise { STORES } else { PAGE_FAULTS };
                let group = group::open(&[code], (Proc(tid), Cpu::ALL).into(), options)?;
                let ring =
                    group.leader().sampler(rings::order(RING_BYTES)).map_err(rings::no_room)?;
                group.leader().enable()?;
                streams.insert(tid, (ring, group));
                Ok(())
            }
        }
    }

    /// Hands over the address of each waiting sample.
    pub fn drain(&mut self, mut take: impl FnMut(u64)) {
        let mut take = |address| {
            self.received += 1;
            take(address);
        };
        match &mut self.route {
            Route::Shim(_, rings, _) => rings.drain(|record| {
                if let What::Store { base, .. } = record.what {
                    take(base);
                }
            }),
            Route::Perf(streams) => {
                for (_, record) in streams.values().flat_map(|(ring, _)| ring.iter()).flatten() {
                    if let Record::Sample(sample) = record {
                        sample.data_addr.into_iter().filter(|at| *at != 0).for_each(&mut take);
                    }
                }
            }
        }
    }

    /// Samples that were due by the threads' counts and have not come, whatever the cause: a full
    /// ring, throttling or PEBS itself. Drain first.
    pub fn lost(&self) -> u64 {
        let due: u64 = self.followed().into_iter().map(|tid| self.due(tid)).sum();
        (self.retired + due).saturating_sub(self.received)
    }
}

fn lacks_pebs(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EOPNOTSUPP | libc::EINVAL))
}
