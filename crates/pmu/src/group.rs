//! Opens events as one perf group, and reads them as one.

use std::io;
use std::time::Duration;

use perf_event_open::config::{Opts, Target, sibling};
use perf_event_open::count::Counter;
use perf_event_open::count::group::CounterGroup;
use perf_event_open::event::dp::DynamicPmu;

use crate::description::Code;

/// From <linux/perf_event.h>.
const SOFTWARE: u32 = 1;
pub(crate) const CPU_CLOCK: Code = software(0);
pub(crate) const TASK_CLOCK: Code = software(1);
pub(crate) const PAGE_FAULTS: Code = software(2);
pub(crate) const CONTEXT_SWITCHES: Code = software(3);
pub(crate) const DUMMY: Code = software(9);

const READ_ATTEMPTS: u32 = 50;

const fn software(event: u64) -> Code {
    Code { pmu: SOFTWARE, config: [event, 0, 0] }
}

/// An open group. It can be handed to another thread, since opening and closing one is slow.
pub(crate) struct Events(CounterGroup);

#[allow(unsafe_code)]
// SAFETY: a `Counter` is `Send`. The group is not, only because it keeps its siblings in `Rc`s and
// can hand out clones. `open` drops each clone at once and `Events` hands out none, so every `Rc`
// is the only one of its kind, and moves with the group.
unsafe impl Send for Events {}

impl Events {
    pub fn leader(&self) -> &Counter {
        self.0.leader()
    }
}

/// A group's counts so far.
#[derive(Clone, Debug, Default)]
pub(crate) struct Totals {
    pub counts: Vec<u64>,
    /// For how long it should have been counting, and for how long it had the counters.
    pub enabled: Duration,
    pub running: Duration,
}

/// `options` are the leader's. The others count whenever it does.
pub(crate) fn open(codes: &[Code], target: Target, mut options: Opts) -> io::Result<Events> {
    let event = |&Code { pmu, config: [config, config1, config2] }: &Code| DynamicPmu {
        ty: pmu,
        config,
        config1,
        config2,
        config3: 0,
    };
    let (leader, members) = codes.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let format = &mut options.stat_format;
    (format.siblings, format.time_enabled, format.time_running) = (true, true, true);
    let mut follower =
        sibling::Opts { enable: true, inherit: options.inherit, ..Default::default() };
    follower.exclude.kernel = options.exclude.kernel;
    let mut group = CounterGroup::from(Counter::new(event(leader), target, options)?);
    members.iter().try_for_each(|member| group.add(event(member), &follower).map(drop))?;
    Ok(Events(group))
}

pub(crate) fn read(group: &Events) -> io::Result<Totals> {
    // An inherited group cannot be read while a child's copy of it is being made or taken down.
    let mut stat = group.leader().stat();
    for _ in 0..READ_ATTEMPTS {
        if stat.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ECHILD)) {
            std::thread::sleep(Duration::from_micros(100));
            stat = group.leader().stat();
        }
    }
    let stat = stat?;
    let time = |nanos: Option<u64>| Duration::from_nanos(nanos.unwrap_or(0));
    Ok(Totals {
        counts: [stat.count]
            .into_iter()
            .chain(stat.siblings.iter().map(|member| member.count))
            .collect(),
        enabled: time(stat.time_enabled),
        running: time(stat.time_running),
    })
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.counts.resize(other.counts.len().max(self.counts.len()), 0);
        self.counts.iter_mut().zip(&other.counts).for_each(|(sum, count)| *sum += count);
        (self.enabled, self.running) = (self.enabled + other.enabled, self.running + other.running);
    }

    pub fn since(&self, earlier: &Self) -> Self {
        let before = earlier.counts.iter().chain(std::iter::repeat(&0));
        Self {
            counts: self
                .counts
                .iter()
                .zip(before)
                .map(|(now, then)| now.saturating_sub(*then))
                .collect(),
            enabled: self.enabled.saturating_sub(earlier.enabled),
            running: self.running.saturating_sub(earlier.running),
        }
    }
}

pub(crate) fn is_gone(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESRCH)
}
