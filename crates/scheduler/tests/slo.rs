//! The SLO controller, on a simulated service. These test logic, and measure nothing.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use scheduler::{Class, Event, GroupSpec, Scheduler, ServiceReading, Settings};
use types::{Core, Cpus, GroupId, Machine, Sample, Share, Topology, Ways};

const SERVICE: GroupId = GroupId(1);
const BATCH: GroupId = GroupId(2);
const POLL: Duration = Duration::from_millis(250);
const TARGET: Duration = Duration::from_millis(3);

struct Server {
    scheduler: Scheduler,
    now: Duration,
}

impl Server {
    /// Sixteen cores and twelve ways.
    fn new() -> Self {
        Self::of(16)
    }

    /// Only a large one has ways.
    fn of(cores: u32) -> Self {
        let machine = Machine {
            cpus: (0..cores).collect(),
            capacity: Cpus(cores.into()),
            profiles: false,
            counters: false,
        };
        let mut scheduler = Scheduler::new(Settings::default(), machine);
        let (mut topology, mut ways, mut spec) =
            (Topology::default(), Ways::default(), GroupSpec::named("service"));
        (ways.count, ways.least, ways.masks) = (12, 1, 4);
        topology.cores = (0..cores).map(|cpu| Core::new([cpu].into_iter().collect(), 0)).collect();
        topology.ways = (cores >= 16).then_some(ways);
        (spec.class, spec.slo, spec.peak_load) = (Class::Latency, Some(TARGET), Some(1.0));
        for event in [
            Event::Topology(topology),
            Event::Arrive(SERVICE, spec),
            Event::Arrive(BATCH, GroupSpec::named("batch")),
        ] {
            scheduler.step(Duration::ZERO, event);
        }
        Self { scheduler, now: Duration::ZERO }
    }

    fn share(&self, id: GroupId) -> Share {
        self.scheduler.plan().shares.get(&id).cloned().unwrap_or_default()
    }

    fn level(&self) -> u32 {
        self.scheduler.status().groups[0].protected.slo.as_ref().unwrap().level
    }

    fn cores(&self) -> f64 {
        self.share(SERVICE).own_cpus.unwrap_or_default().len() as f64
    }

    /// A reading of this part of the target, or none.
    fn poll(&mut self, part: Option<f64>, load: f64) {
        self.now += POLL;
        let mut signal = ServiceReading::default();
        (signal.latency, signal.load) = (part.map(|part| TARGET.mul_f64(part)), Some(load));
        self.scheduler.step(self.now, Event::Latency(SERVICE, part.map(|_| signal)));
    }

    /// A reading with so many milliseconds of run-queue wait, and of time that went to no group.
    fn strained(&mut self, part: f64, waited: u64, lost: u64) {
        self.now += POLL;
        let (mut signal, mut strain) = (ServiceReading::default(), types::Strain::default());
        (strain.span, strain.ran) = (POLL, POLL / 4);
        (strain.waited, strain.lost) = (Duration::from_millis(waited), Duration::from_millis(lost));
        (signal.latency, signal.strain) = (Some(TARGET.mul_f64(part)), Some(strain));
        self.scheduler.step(self.now, Event::Latency(SERVICE, Some(signal)));
        let (mut sample, mut reading) = (Sample::default(), types::Reading::default());
        (sample.window, sample.length, reading.cpu) = (self.scheduler.plan().window, POLL, POLL);
        if !self.is_paused() {
            sample.groups.insert(BATCH, reading);
        }
        self.scheduler.step(self.now, Event::Sample(sample));
    }

    fn is_paused(&self) -> bool {
        self.scheduler.plan().paused.contains(&BATCH)
    }

    /// Two cores, after a long calm.
    fn calm() -> Self {
        let mut server = Self::of(2);
        (0..200).for_each(|_| server.strained(0.3, 2, 0));
        assert_eq!((server.level(), server.share(BATCH).cap), (0, None));
        server
    }

    fn rest(&mut self, polls: u32) {
        (0..polls).for_each(|_| self.poll(Some(0.3), 0.1));
    }
}

#[test]
fn a_miss_is_answered_at_once_and_the_return_is_slow() {
    let mut server = Server::new();
    server.rest(200);
    assert_eq!(
        (server.level(), server.share(BATCH).cpus, server.share(BATCH).yields),
        (0, None, true)
    );
    server.poll(Some(1.2), 0.1);
    assert!(server.cores() >= 3.0 && server.share(SERVICE).ways.is_some());
    server.poll(Some(1.2), 0.1);
    assert_eq!((server.cores(), server.share(BATCH).cap), (15.0, None));
    (0..24).for_each(|_| server.poll(Some(1.2), 0.1));
    assert_eq!(server.share(BATCH).cap, Some(Cpus(0.1)));
    assert_eq!(
        (server.share(SERVICE).ways, server.scheduler.plan().common_ways),
        (Some(0xffc), Some(3))
    );
    let top = server.level();
    server.rest(20);
    assert!((top - 8..top).contains(&server.level()), "{}", server.level());
    server.rest(200);
    assert_eq!(server.level(), 0);
}

/// The mean level over ten minutes, and the part of the readings that missed.
fn spell(mut server: Server, misses: impl Fn(u32, u32) -> bool) -> (f64, f64) {
    server.rest(200);
    let (mut levels, mut missed) = (0, 0);
    for poll in 0..2400 {
        let miss = misses(poll, server.level());
        server.poll(Some(if miss { 3.0 } else { 0.3 }), 0.1);
        assert_eq!(server.share(BATCH).cap, None);
        (levels, missed) = (levels + server.level(), missed + u32::from(miss));
    }
    (f64::from(levels) / 2400.0, f64::from(missed) / 2400.0)
}

#[test]
fn cores_are_kept_if_they_cure_the_misses_and_returned_if_they_do_not() {
    let (_, missed) = spell(Server::of(2), |poll, level| level == 0 && poll % 40 < 4);
    assert!(missed < 0.003, "{missed}");
    let (level, _) = spell(Server::of(2), |poll, _| matches!(poll % 80, 0 | 1 | 4));
    assert!(level < 0.1, "{level}");
    // A core of its own makes matters worse.
    let (level, missed) =
        spell(Server::of(2), |poll, level| poll % if level == 0 { 29 } else { 3 } == 0);
    assert!(level < 0.05 && missed < 0.05, "{level} {missed}");
}

#[test]
fn noise_does_not_take_away_cores_that_are_needed() {
    let (level, missed) = spell(Server::of(2), |poll, level| level == 0 || poll % 50 == 25);
    assert!(level > 0.99 && missed < 0.025, "{level} {missed}");
}

#[test]
fn brief_trouble_caps_batch_work_briefly_however_long_the_cores_have_been_needed() {
    let mut server = Server::of(2);
    let steadily = |server: &mut Server, polls| {
        for _ in 0..polls {
            server.poll(Some(if server.level() == 0 { 3.0 } else { 0.3 }), 0.1);
        }
    };
    steadily(&mut server, 8000);
    (0..32).for_each(|_| server.poll(Some(3.0), 0.1));
    assert!(server.share(BATCH).cap.is_some());
    steadily(&mut server, 80);
    assert_eq!(server.share(BATCH).cap, None);
}

#[test]
fn a_stray_miss_does_not_undo_what_high_load_has_taken() {
    let mut server = Server::of(2);
    server.rest(200);
    server.poll(Some(3.0), 0.9);
    (0..10).for_each(|_| server.poll(Some(0.3), 0.9));
    assert_eq!(server.level(), 2);
    server.poll(Some(3.0), 0.9);
    assert_eq!(server.level(), 2);
}

#[test]
fn a_mild_least_cap_is_a_rung_of_its_own() {
    let (mut server, mut settings) = (Server::of(1), scheduler::Protection::default());
    settings.least_cap = 0.75;
    server.scheduler.step(server.now, Event::Protection(settings.into()));
    assert_eq!(server.share(BATCH).cap, Some(Cpus(0.75)));
    server.rest(200);
    assert_eq!(server.share(BATCH).cap, None);
}

#[test]
fn a_miss_with_no_batch_work_is_held_against_no_rung() {
    let mut server = Server::of(2);
    server.scheduler.step(server.now, Event::Leave(BATCH));
    let (level, _) = spell(server, |poll, level| level == 0 && poll % 40 == 0);
    assert!((0.1..0.3).contains(&level), "{level}");
}

#[test]
fn batch_work_is_not_capped_for_misses_that_came_before_it() {
    // What a newcomer meets after this many misses without batch work, at this load.
    let newcomer = |polls, load| {
        let mut server = Server::of(2);
        (0..8).for_each(|_| server.poll(Some(3.0), load));
        server.scheduler.step(server.now, Event::Leave(BATCH));
        (0..polls).for_each(|_| server.poll(Some(3.0), load));
        server.scheduler.step(server.now, Event::Arrive(BATCH, GroupSpec::named("batch")));
        server
    };
    let mut server = newcomer(40, 0.1);
    assert_eq!((server.cores(), server.share(BATCH).cap), (1.0, None));
    (0..24).for_each(|_| server.poll(Some(3.0), 0.1));
    assert_eq!(server.share(BATCH).cap, Some(Cpus(0.1)));
    // A short break in the batch work does not clear it, and high load is a reason of its own.
    for (polls, load) in [(4, 0.1), (40, 0.9)] {
        assert_eq!(newcomer(polls, load).share(BATCH).cap, Some(Cpus(0.1)));
    }
}

#[test]
fn misses_from_before_batch_work_began_cost_it_nothing_once_there_is_slack() {
    // It begins at each moment of a slow loop.
    for polls in 24..32 {
        let mut server = Server::calm();
        server.scheduler.step(server.now, Event::Leave(BATCH));
        (0..polls).for_each(|_| server.poll(Some(1.3), 0.1));
        assert_eq!(server.level(), 1);
        server.scheduler.step(server.now, Event::Arrive(BATCH, GroupSpec::named("batch")));
        for poll in 0..40 {
            server.strained(0.3, 2, 0);
            assert_eq!(server.share(BATCH).cap, None, "{polls}, {poll}");
            assert!(poll < 3 || server.level() == 0, "{polls}, {poll}");
        }
    }
}

#[test]
fn a_stale_signal_high_load_and_high_bandwidth_each_protect_the_service() {
    let mut server = Server::new();
    assert_eq!(server.cores(), 15.0);
    server.rest(200);
    (0..13).for_each(|_| server.poll(None, 0.0));
    assert_eq!(server.cores(), 15.0);
    server.rest(200);
    (0..40).for_each(|_| server.poll(Some(0.3), 0.9));
    assert!((4..=5).contains(&server.level()));
    let held = server.level();
    (0..40).for_each(|_| server.poll(Some(0.3), 0.82));
    assert!((held..=held + 1).contains(&server.level()));
    server.rest(200);
    let sample = Sample { bandwidth: Some(30e9), ..Sample::default() };
    server.scheduler.step(server.now, Event::Sample(sample));
    server.rest(20);
    assert!(server.level() >= 9);
    server.scheduler.step(server.now, Event::Enable(false));
    assert!(server.scheduler.plan().shares.is_empty());
}

#[test]
fn a_simulated_day_follows_the_load_without_oscillating() {
    let (mut server, mut random) = (Server::new(), rand_pcg::Pcg64::seed_from_u64(1));
    let polls = 4 * 86_400;
    let (mut levels, mut misses, mut needed, mut held) = (Vec::new(), 0, 0.0, 0.0);
    for poll in 0..polls {
        let load = 0.42 - 0.33 * (f64::from(poll) / f64::from(polls) * std::f64::consts::TAU).cos();
        // A queue: the service has its own cores, and a little of those that it shares.
        let busy = 14.0 * load / (server.cores() + 0.1 * (16.0 - server.cores()));
        let part = 0.15 / (1.0 - busy).max(0.01) * random.random_range(0.9..1.1);
        server.poll(Some(part), load);
        misses += u32::from(part > 1.0);
        needed += (14.0 * load / (1.0 - 0.15 / 0.65) - 1.6) / 0.9;
        held += server.cores();
        levels.push(server.share(SERVICE).ways.unwrap_or(0).count_ones() + server.cores() as u32);
    }
    levels.dedup();
    let reversals =
        levels.windows(3).filter(|three| (three[0] < three[1]) != (three[1] < three[2])).count();
    println!("{reversals} reversals, {misses} misses, {:.2} of the cores needed", held / needed);
    // The only way to learn that a lower rung will do is to try it, about twice an hour.
    assert!(reversals < 24 * 6 && misses < polls / 2000 && held < 1.25 * needed);
}

#[test]
fn misses_that_a_stalled_host_explains_cost_batch_work_nothing_unless_they_last() {
    let mut server = Server::calm();
    for _ in 0..20 {
        (0..4).for_each(|_| server.strained(9.0, 60, 120));
        assert_eq!((server.level(), server.share(BATCH).cap, server.is_paused()), (0, None, false));
        (0..4).for_each(|_| server.strained(0.3, 2, 0));
    }
    (0..24).for_each(|_| server.strained(9.0, 60, 120));
    assert_eq!(server.cores(), 1.0);
}

#[test]
fn a_wait_for_batch_work_is_answered_with_less_than_a_core_first() {
    let mut server = Server::calm();
    server.strained(2.0, 40, 0);
    let cap = server.share(BATCH).cap.unwrap().0;
    assert!(server.cores() == 0.0 && (1.3..1.9).contains(&cap), "{cap}");
    (0..24).for_each(|_| server.strained(0.3, 2, 0));
    assert_eq!(server.share(BATCH).cap, None);
    (0..2).for_each(|_| server.strained(2.0, 40, 0));
    assert_eq!(server.cores(), 1.0);
}

#[test]
fn unexplained_misses_are_tested_with_batch_work_paused() {
    for is_cured in [true, false] {
        let mut server = Server::calm();
        server.strained(2.0, 2, 0);
        assert!(!server.is_paused());
        server.strained(2.0, 2, 0);
        assert!(server.is_paused());
        (0..2).for_each(|_| server.strained(if is_cured { 0.3 } else { 2.0 }, 2, 0));
        assert_eq!((server.is_paused(), server.share(BATCH).cap.is_some()), (false, is_cured));
    }
}
