//! Turns on the wall clock, on simulated nodes. These test logic, and measure nothing.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::time::Duration;

use scheduler::{Clock, Event, GroupSpec, Scheduler, Settings};
use types::{Cpus, GroupId, Machine, Reading, Sample};

const SYNCHRONISED: Option<Duration> = Some(Duration::from_millis(1));

struct Node {
    scheduler: Scheduler,
    now: Duration,
    wants: Vec<f64>,
}

impl Node {
    /// Two CPUs. Each group has its user, the CPUs that it wants, and `I/N` that it asks for, `+I/N` that a cluster
    /// manager gives it, or nothing.
    fn new(groups: &[(u32, f64, &str)], skew: Option<Duration>) -> Self {
        let machine = Machine {
            cpus: (0..2).collect(),
            capacity: Cpus(2.0),
            profiles: false,
            counters: false,
        };
        let (mut scheduler, mut given) =
            (Scheduler::new(Settings::default(), machine), BTreeMap::new());
        for (id, (user, _, turn)) in (0..).map(GroupId).zip(groups) {
            let mut spec = GroupSpec::named(format!("g{}", id.0));
            match turn.strip_prefix('+') {
                Some(turn) => drop(given.insert(id, turn.parse().ok())),
                None => spec.turn = turn.parse().ok(),
            }
            spec.user = *user;
            scheduler.step(Duration::ZERO, Event::Arrive(id, spec));
        }
        scheduler.step(Duration::ZERO, Event::Turns(given));
        let mut node = Self {
            scheduler,
            now: Duration::ZERO,
            wants: groups.iter().map(|group| group.1).collect(),
        };
        node.set_clock(Duration::from_millis(1_000_123), skew);
        node.shares(6);
        node
    }

    fn set_clock(&mut self, wall: Duration, skew: Option<Duration>) {
        let mut clock = Clock::default();
        (clock.wall, clock.skew) = (wall, skew);
        self.scheduler.step(self.now, Event::Clock(clock));
    }

    /// Runs one window. Returns its length, and the groups that ran.
    fn window(&mut self) -> (Duration, Vec<usize>) {
        let plan = self.scheduler.plan();
        let running: Vec<usize> = (0..self.wants.len())
            .filter(|at| !plan.paused.contains(&GroupId(*at as u64)))
            .collect();
        let load = (running.iter().map(|at| self.wants[*at]).sum::<f64>() / 2.0).max(1.0);
        let mut sample = Sample::default();
        (sample.window, sample.length) = (plan.window, plan.until.saturating_sub(self.now));
        for at in &running {
            let (mut reading, wanted) =
                (Reading::default(), sample.length.mul_f64(self.wants[*at]));
            reading.cpu = wanted.div_f64(load);
            reading.wait = Some(wanted.saturating_sub(reading.cpu));
            sample.groups.insert(GroupId(*at as u64), reading);
        }
        let length = sample.length;
        self.now += length;
        self.scheduler.step(self.now, Event::Sample(sample));
        (length, running)
    }

    /// The part of the next so many seconds in which each group runs, in tenths.
    fn shares(&mut self, seconds: u64) -> Vec<u32> {
        let (began, mut times) = (self.now, vec![Duration::ZERO; self.wants.len()]);
        while self.now < began + Duration::from_secs(seconds) {
            let (length, running) = self.window();
            running.into_iter().for_each(|at| times[at] += length);
        }
        times
            .iter()
            .map(|time| (10.0 * time.div_duration_f64(self.now - began)).round() as u32)
            .collect()
    }
}

fn shares(groups: &[(u32, f64, &str)]) -> Vec<u32> {
    Node::new(groups, SYNCHRONISED).shares(60)
}

#[test]
fn turns_follow_the_wall_clock_through_a_step() {
    let mut node = Node::new(&[(0, 2.0, "1/2"), (0, 2.0, "2/2")], SYNCHRONISED);
    for start in [5_000_050, 17_290, 77_290].map(Duration::from_millis) {
        node.set_clock(start, SYNCHRONISED);
        let (mut wall, end) = (start, start + Duration::from_secs(3));
        while wall < end {
            let (length, running) = node.window();
            if wall > start {
                assert_eq!(running, [(wall.as_millis() / 200 % 2) as usize], "{wall:?}");
                assert!(wall.as_millis() % 200 + length.as_millis() <= 200);
            }
            wall += length;
        }
    }
}

#[test]
fn local_groups_have_the_free_turns_and_the_free_cpus() {
    assert_eq!(shares(&[(0, 2.0, "1/2"), (0, 2.0, "")]), [5, 5]);
    assert_eq!(shares(&[(0, 1.0, "1/2"), (0, 1.0, "")]), [5, 10]);
    // With no turn to have, it shares the CPUs as it would under plain Linux.
    assert_eq!(shares(&[(0, 2.0, "1/2"), (0, 2.0, "2/2"), (0, 2.0, "")]), [5, 5, 10]);
    let two = shares(&[(0, 2.0, "+1/5"), (0, 2.0, ""), (0, 2.0, "")]);
    assert_eq!(two, [2, 4, 4]);
}

#[test]
fn nobody_gains_time_from_another_user_by_asking_for_a_turn() {
    assert_eq!(shares(&[(1, 2.0, "1/2"), (2, 2.0, "")]), [5, 10]);
    assert_eq!(shares(&[(1, 2.0, "+1/2"), (2, 2.0, "")]), [5, 5]);
}

#[test]
fn a_clusters_job_is_paused_only_for_work_that_needs_its_cpus() {
    assert_eq!(shares(&[(0, 1.0, "+1/2"), (0, 1.0, "+2/2")]), [10, 10]);
    assert_eq!(shares(&[(0, 2.0, "+1/4"), (0, 2.0, "+3/4")]), [5, 5]);
}

#[test]
fn a_clock_in_doubt_and_the_operator_end_the_turns() {
    let (asked, given) = ([(0, 2.0, "1/2"), (0, 2.0, "2/2")], [(0, 2.0, "+1/2"), (0, 2.0, "+2/2")]);
    assert_eq!(Node::new(&asked, None).shares(10), [5, 5]);
    assert_eq!(Node::new(&given, None).shares(10), [10, 10]);
    assert_eq!(Node::new(&asked, Some(Duration::from_secs(60))).shares(10), [10, 10]);
    let mut node = Node::new(&asked, SYNCHRONISED);
    node.scheduler.step(node.now, Event::Enable(false));
    assert_eq!(node.shares(10), [10, 10]);
}

#[test]
fn the_pause_limit_holds_in_a_long_cycle() {
    let mut node = Node::new(&[(0, 2.0, "1/16")], SYNCHRONISED);
    assert_eq!(node.shares(64), [1]);
    assert!((1.0..2.0).contains(&node.scheduler.status().groups[0].longest_pause_s));
}
