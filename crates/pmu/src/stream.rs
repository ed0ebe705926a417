//! One perf group whose leader samples while the rest count, and its ring. Samples are read where
//! they lie; only one that straddles the ring's end is copied.

use std::io;
use std::time::{Duration, Instant};

use perf_event_open::config::{Cpu, Opts, Proc, SampleOn, Target, WakeUpOn};
use perf_event_open::sample::Sampler as Ring;
use perf_event_open::sample::record::Record;
use serde::{Deserialize, Serialize};
use types::CpuSet;

use crate::description::Code;
use crate::group::{self, CPU_CLOCK, Events, Totals};
use crate::rings;
use crate::topdown::formula::Formula;
use crate::topdown::{Core, Layout};

// From <linux/perf_event.h>. A sample is 64-bit words: the header, the instruction pointer, pid and
// tid, the time, the CPU, and then a read of the group: its size, two times, and the counts.
const RECORD_SAMPLE: u32 = 9;
const MODE_MASK: u16 = 7;
const COUNTS_AT: usize = 8;
/// How long reference cycles are timed for.
const CALIBRATION: Duration = Duration::from_millis(5);

/// What a sampler has had, and what it has missed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// Samples read.
    pub samples: u64,
    /// Records that the kernel dropped, because a ring was full.
    pub lost: u64,
    /// Times that the kernel held sampling back, because it took too much CPU time.
    pub throttled: u64,
    /// Seconds for which events should have been counting.
    pub enabled_s: f64,
    /// Those in which they had the counters. It is less under multiplexing, and on a hybrid CPU.
    pub running_s: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    User,
    Guest,
    Kernel,
}

#[derive(Debug)]
#[cfg_attr(not(test), allow(dead_code, reason = "the profile meter needs neither cpu nor tid"))]
pub(crate) struct Tick<'a> {
    pub cpu: u32,
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub address: u64,
    pub mode: Mode,
    /// What each member has counted since the stream's last sample.
    pub counts: &'a [u64],
    /// Samples were lost or held back just before, so the counts span more than one period.
    pub after_gap: bool,
}

pub(crate) enum Item<'a> {
    Tick(Tick<'a>),
    Other(Record),
}

/// What is sampled on one kind of core.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    /// The first samples.
    pub layout: Layout,
    /// Counts of the first event in a nanosecond.
    pub pace: f64,
    pub cpus: Option<CpuSet>,
    /// Slots retired, and slots in all. `None` without counters.
    pub slots: Option<[Formula; 2]>,
}

impl Recipe {
    pub fn clock() -> Self {
        Self { layout: vec![("cpu_clock".into(), CPU_CLOCK)], pace: 1.0, cpus: None, slots: None }
    }

    /// Reference cycles tick at the TSC's rate whatever the core's speed. Where the core has none,
    /// or `pace` cannot time them, the clock leads.
    pub fn of(core: &Core, pace: impl FnOnce(Code) -> Option<f64>) -> Option<Self> {
        let slots = [core.formula("retired")?, core.formula("offered")?];
        let mut recipe = Self { cpus: core.pmu.cpus.clone(), ..Self::clock() };
        if let Some((code, pace)) =
            core.code("reference_cycles").and_then(|code| Some((code, pace(code)?)))
        {
            (recipe.layout, recipe.pace) = (vec![("reference_cycles".into(), code)], pace);
        }
        for name in &slots[0].names() | &slots[1].names() {
            recipe.layout.push((name.into(), core.code(name)?));
        }
        Some(Self { slots: Some(slots), ..recipe })
    }

    /// Slots retired and slots in all, by these counts.
    pub fn slots(&self, counts: &[u64]) -> Option<[f64; 2]> {
        let count = |name: &str| {
            Some(*counts.get(self.layout.iter().position(|(other, _)| other == name)?)? as f64)
        };
        let [retired, offered] = self.slots.as_ref()?;
        Some([retired.value(&count)?.max(0.0), offered.value(&count)?])
    }

    fn period(&self, period: Duration) -> u64 {
        (period.as_nanos() as f64 * self.pace) as u64
    }
}

/// Counts of an event in a nanosecond of this thread's own running. `None` if it does not count,
/// as on a hybrid CPU while we are on the other kind of core.
pub(crate) fn time_event(code: Code) -> Option<f64> {
    let mut options = Opts { enable: true, ..Opts::default() };
    options.exclude.kernel = true;
    let counter = group::open(&[code], (Proc::CURRENT, Cpu::ALL).into(), options).ok()?;
    let began = Instant::now();
    while began.elapsed() < CALIBRATION {
        (0..1000).for_each(|step| _ = std::hint::black_box(step));
    }
    let totals = group::read(&counter).ok()?;
    let pace = totals.counts[0] as f64 / totals.running.as_nanos() as f64;
    pace.is_normal().then_some(pace)
}

pub(crate) struct Stream {
    ring: Ring,
    group: Events,
    /// The counts in the last sample, and what they had grown by.
    last: Vec<u64>,
    growth: Vec<u64>,
    gap: bool,
    bytes: u64,
    marked: Totals,
}

/// How a stream is opened.
#[derive(Clone, Copy)]
pub(crate) struct Reach {
    /// The ring's size, which is rounded up to a power of two of pages.
    pub bytes: u64,
    pub kernel: bool,
    pub forks: bool,
}

impl Stream {
    /// It is switched off at first.
    pub fn open(
        recipe: &Recipe,
        target: Target,
        period: Duration,
        reach: Reach,
    ) -> io::Result<Self> {
        let mut options =
            Opts { sample_on: SampleOn::Count(recipe.period(period)), ..Opts::default() };
        (options.sample_format.code_addr, options.sample_format.stat) = (true, true);
        let id = &mut options.record_id_format;
        (id.task, id.time, id.cpu, options.record_id_all) = (true, true, true, true);
        // Only the clock can leave idle time out: Arm's PMU refuses to, and the others have none.
        (options.exclude.idle, options.exclude.kernel) =
            (recipe.layout[0].1 == CPU_CLOCK, !reach.kernel);
        (options.extra_record.task, options.extra_record.mmap.code) = (reach.forks, true);
        // Rings are read when the window ends, so nothing is gained by waking us.
        options.wake_up.on = WakeUpOn::Bytes(u32::MAX);
        let codes: Vec<Code> = recipe.layout.iter().map(|(_, code)| *code).collect();
        let group = group::open(&codes, target, options)?;
        let order = rings::order(reach.bytes);
        let ring = group.leader().sampler(order).map_err(rings::no_room)?;
        let zeros = vec![0; codes.len()];
        Ok(Self {
            ring,
            group,
            last: zeros.clone(),
            growth: zeros,
            gap: false,
            bytes: procfs::page_size() << order,
            marked: Totals::default(),
        })
    }

    pub fn switch(&self, on: bool) -> io::Result<()> {
        if on { self.group.leader().enable() } else { self.group.leader().disable() }
    }

    /// Whether this many samples may have filled the ring. The kernel reports a loss only later.
    pub fn is_crowded(&self, samples: u64) -> bool {
        samples * 8 * (COUNTS_AT + self.last.len()) as u64 > self.bytes * 9 / 10
    }

    /// Empties the ring, and returns what the group has counted since the last call.
    pub fn drain(&mut self, health: &mut Health, mut take: impl FnMut(Item)) -> Totals {
        let Some(mut records) = self.ring.iter().map(|records| records.into_cow()) else {
            return Totals::default();
        };
        while let Some(record) = records.lending_next() {
            let (words, _) = record.as_raw().as_bytes().as_chunks::<8>();
            let halves = |at: usize| {
                let [a, b, c, d, e, f, g, h] = words[at];
                (u32::from_ne_bytes([a, b, c, d]), u32::from_ne_bytes([e, f, g, h]))
            };
            if halves(0).0 != RECORD_SAMPLE {
                match record.parse().1 {
                    Record::LostRecords(lost) => {
                        (health.lost, self.gap) = (health.lost + lost.lost_records, true)
                    }
                    Record::Throttle(_) => {
                        (health.throttled, self.gap) = (health.throttled + 1, true)
                    }
                    other => take(Item::Other(other)),
                }
                continue;
            }
            let counts = words[COUNTS_AT..].iter().map(|word| u64::from_ne_bytes(*word));
            for ((growth, last), now) in self.growth.iter_mut().zip(&mut self.last).zip(counts) {
                *growth = now.saturating_sub(std::mem::replace(last, now));
            }
            let mode = match u16::from_ne_bytes([words[0][4], words[0][5]]) & MODE_MASK {
                2 => Mode::User,
                4 | 5 => Mode::Guest,
                _ => Mode::Kernel,
            };
            let ([address, time], (pid, tid)) =
                ([1, 3].map(|at| u64::from_ne_bytes(words[at])), halves(2));
            health.samples += 1;
            take(Item::Tick(Tick {
                cpu: halves(4).0,
                pid,
                tid,
                time,
                address,
                mode,
                counts: &self.growth,
                after_gap: std::mem::take(&mut self.gap),
            }));
        }
        let Ok(now) = group::read(&self.group) else { return Totals::default() };
        let interval = now.since(&self.marked);
        health.enabled_s += interval.enabled.as_secs_f64();
        health.running_s += interval.running.as_secs_f64();
        self.marked = now;
        interval
    }
}

#[cfg(test)]
pub(crate) mod tests {
    //! On software events, with page faults standing in for retired slots.

    use std::io::{Read, Write};
    use std::process::{Child, Command, Stdio};

    use super::*;
    use crate::group::{PAGE_FAULTS, TASK_CLOCK};

    /// Waits for a line, touches 50,000 pages a hundred at a time, and says so.
    const TOUCHER: &str = r#"$| = 1; print "r"; while (<STDIN>) {
        for (1..500) { vec(my $pages, 409599, 8) = 1; undef $pages; $n++ for 1..20000 } print "d" }"#;

    pub fn recipe() -> Recipe {
        let layout = [("clock", CPU_CLOCK), ("faults", PAGE_FAULTS), ("time", TASK_CLOCK)];
        let slots = Some(["faults", "time"].map(|name| Formula::Name(name.into())));
        Recipe {
            layout: layout.map(|(name, code)| (name.into(), code)).into(),
            slots,
            ..Recipe::clock()
        }
    }

    pub struct Toucher(pub Child);

    impl Toucher {
        pub fn start() -> Self {
            let mut perl = Command::new("perl");
            // So that each block comes from the kernel, and goes back to it.
            perl.env("MALLOC_MMAP_THRESHOLD_", "65536").args(["-e", TOUCHER]);
            let mut toucher =
                Self(perl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
            toucher.wait();
            toucher
        }

        pub fn go(&mut self) {
            self.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        }

        pub fn wait(&mut self) {
            self.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        }

        /// As the kernel has them, without perf.
        pub fn faults(&self) -> u64 {
            procfs::process::Process::new(self.0.id() as i32).unwrap().stat().unwrap().minflt
        }
    }

    impl Drop for Toucher {
        fn drop(&mut self) {
            self.0.kill().unwrap();
            self.0.wait().unwrap();
        }
    }

    const PERIOD: Duration = Duration::from_micros(500);

    /// With a ring of one page, which holds 46 samples and no whole number of them.
    fn open(job: &Toucher) -> Option<Stream> {
        let reach = Reach { bytes: 1, kernel: true, forks: false };
        let stream = Stream::open(&recipe(), (Proc(job.0.id()), Cpu::ALL).into(), PERIOD, reach);
        stream.inspect_err(|error| skips::skip(error)).ok()
    }

    #[test]
    fn samples_carry_their_counts_round_the_ring_and_past_an_overflow() {
        let mut job = Toucher::start();
        let Some(mut stream) = open(&job) else { return };
        let (pid, before, mut health) = (job.0.id(), job.faults(), Health::default());
        let (mut sampled, mut read, mut latest) = (0, 0, 0);
        let mut drain = |stream: &mut Stream, health: &mut Health| {
            let totals = stream.drain(health, |item| {
                let Item::Tick(tick) = item else { return };
                assert!(
                    (tick.pid, tick.tid) == (pid, pid) && tick.time > latest && tick.cpu < 4096,
                    "{tick:?}"
                );
                assert_eq!(tick.mode == Mode::Kernel, tick.address >> 63 == 1, "{tick:?}");
                (sampled, latest) = (sampled + tick.counts[1], tick.time);
                assert!(tick.after_gap || tick.counts[1] < 10_000, "{tick:?}");
            });
            read += totals.counts[1];
        };
        stream.switch(true).unwrap();
        // Nobody reads during the first round.
        job.go();
        job.wait();
        job.go();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| job.wait());
            while !waiter.is_finished() {
                drain(&mut stream, &mut health);
            }
        });
        drain(&mut stream, &mut health);
        let truth = (job.faults() - before) as f64;
        assert!(
            truth > 90_000.0 && health.lost > 0 && health.samples > 3 * 46,
            "{truth} {health:?}"
        );
        // The last sample comes up to one period before the end.
        assert!(
            (read as f64 / truth - 1.0).abs() < 0.002
                && (sampled as f64 / truth - 1.0).abs() < 0.02,
            "{sampled} {read} {truth}"
        );
    }

    #[test]
    fn the_rate_can_be_changed_and_sampling_switched_off_while_it_runs() {
        let mut job = Toucher::start();
        let reach = Reach { bytes: 512 << 10, kernel: true, forks: false };
        let stream = Stream::open(&recipe(), (Proc(job.0.id()), Cpu::ALL).into(), PERIOD, reach);
        let Ok(mut stream) = stream.inspect_err(|error| skips::skip(error)) else {
            return;
        };
        stream.switch(true).unwrap();
        for (period, on) in [(PERIOD, true), (8 * PERIOD, true), (PERIOD, false)] {
            let mut health = Health::default();
            stream
                .ring
                .sample_on(recipe().period(period))
                .and_then(|()| stream.switch(on))
                .unwrap();
            job.go();
            job.wait();
            stream.drain(&mut health, |_| {});
            let due = health.running_s / period.as_secs_f64();
            assert_eq!(health.samples > 0, on);
            assert!((0.5 * due..=1.1 * due).contains(&(health.samples as f64)), "{health:?}");
        }
    }

    #[test]
    fn the_clock_is_timed_at_one_count_a_nanosecond() {
        let Some(pace) = time_event(CPU_CLOCK) else { return skips::skip("perf is denied") };
        assert!((0.9..1.1).contains(&pace), "{pace}");
    }
}
