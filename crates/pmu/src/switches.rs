//! The kernel's record of every context switch, on every CPU.

use std::io;
use std::time::Duration;

use perf_event_open::config::{Cpu, Opts, Proc, WakeUpOn};
use perf_event_open::sample::Sampler as Ring;
use perf_event_open::sample::record::Record;
use perf_event_open::sample::record::ctx::Switch;
use types::CpuSet;

use crate::group::{self, DUMMY, Events};
use crate::rings::{self, Allowance, FOR_SWITCHES};

const RING_BYTES: u64 = 256 << 10;

/// A reader of switch records.
pub struct Switches {
    rings: Vec<(u32, Ring, Events)>,
    /// Records dropped so far, because a ring was full.
    pub lost: u64,
}

impl Switches {
    /// It needs CAP_PERFMON.
    pub fn open(cpus: &CpuSet) -> io::Result<Self> {
        let order = rings::order(Allowance::ours().ring(FOR_SWITCHES, cpus.len(), RING_BYTES));
        let open = |cpu| {
            let mut options = Opts { enable: true, record_id_all: true, ..Opts::default() };
            (options.record_id_format.task, options.record_id_format.time) = (true, true);
            (options.extra_record.ctx_switch, options.wake_up.on) =
                (true, WakeUpOn::Bytes(u32::MAX));
            let group = group::open(&[DUMMY], (Proc::ALL, Cpu(cpu)).into(), options)?;
            Ok((cpu, group.leader().sampler(order).map_err(rings::no_room)?, group))
        };
        Ok(Self { rings: cpus.iter().map(open).collect::<io::Result<_>>()?, lost: 0 })
    }

    /// The switches since the last call, in order: when, on which CPU, and to which process. That
    /// is 0 for the idle task, and from where records were lost.
    pub fn take(&mut self) -> Vec<(Duration, u32, u32)> {
        let mut switches: Vec<(Duration, u32, u32)> = Vec::new();
        for (cpu, ring, _) in &self.rings {
            let mut last = None;
            for (_, record) in ring.iter().into_iter().flatten() {
                match record {
                    // A switch is recorded on the way out too, and names its successor there. Some
                    // kernels record nothing while the idle task is the current one.
                    Record::CtxSwitch(switch) => {
                        let Some((id, time)) =
                            switch.record_id.and_then(|id| Some((id.task?, id.time?)))
                        else {
                            continue;
                        };
                        let next = if let Switch::OutTo { task, .. } = switch.info {
                            task
                        } else {
                            Some(id)
                        };
                        last = Some(Duration::from_nanos(time));
                        switches.push((
                            Duration::from_nanos(time),
                            *cpu,
                            next.map_or(0, |task| task.pid),
                        ));
                    }
                    Record::LostRecords(lost) => {
                        self.lost += lost.lost_records;
                        switches.push((last.unwrap_or_default(), *cpu, 0));
                    }
                    _ => {}
                }
            }
        }
        switches.sort_by_key(|(at, ..)| *at);
        switches
    }
}
