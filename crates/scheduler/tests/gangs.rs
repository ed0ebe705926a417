//! How time is divided among gangs, on a machine that is made up. These test logic, and measure nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use scheduler::{Event, Gang, GroupSpec, Scheduler, Settings};
use types::{Cpus, GroupId, Machine, Reading, Sample};

const JOB: GroupId = GroupId(1);

fn scheduler() -> Scheduler {
    let machine =
        Machine { cpus: (0..2).collect(), capacity: Cpus(2.0), profiles: false, counters: false };
    Scheduler::new(Settings::default(), machine)
}

fn discover(scheduler: &mut Scheduler, id: u64, user: u32, job: Option<GroupId>) {
    let mut gang = Gang::default();
    (gang.spec.user, gang.job, gang.cpus) = (user, job, Cpus(2.0));
    scheduler.step(Duration::ZERO, Event::Discover(GroupId(id), gang.into()));
}

/// Each group's part of the CPUs over a minute. All of them want both CPUs.
fn shares(scheduler: &mut Scheduler, busy: &[u64]) -> BTreeMap<u64, f64> {
    let (mut now, mut got) = (Duration::ZERO, BTreeMap::new());
    while now.as_secs() < 60 {
        let (plan, mut sample) = (scheduler.plan().clone(), Sample::default());
        assert!(!plan.paused.contains(&JOB));
        (sample.window, sample.length) = (plan.window, plan.until.saturating_sub(now));
        let running: Vec<_> =
            busy.iter().filter(|id| !plan.paused.contains(&GroupId(**id))).collect();
        for id in &running {
            let cpu = sample.length * 2 / running.len() as u32;
            let reading =
                Reading { cpu, wait: Some(sample.length * 2 - cpu), ..Reading::default() };
            *got.entry(**id).or_default() += reading.cpu.as_secs_f64() / 120.0;
            sample.groups.insert(GroupId(**id), reading);
        }
        now += sample.length;
        scheduler.step(now, Event::Sample(sample));
    }
    got
}

#[track_caller]
fn assert_near(got: &BTreeMap<u64, f64>, wanted: [f64; 4]) {
    assert!(
        got.len() == 4 && got.values().zip(wanted).all(|(got, wanted)| (got - wanted).abs() < 0.04),
        "{got:?}"
    );
}

#[test]
fn a_job_has_one_weight_however_many_gangs_it_has_and_none_of_them_starves() {
    let mut scheduler = scheduler();
    scheduler.step(Duration::ZERO, Event::Arrive(JOB, GroupSpec::named("split")));
    scheduler.step(Duration::ZERO, Event::Arrive(GroupId(2), GroupSpec::named("whole")));
    (3..6).for_each(|id| discover(&mut scheduler, id, 0, Some(JOB)));
    assert_near(&shares(&mut scheduler, &[2, 3, 4, 5]), [0.5, 0.167, 0.167, 0.167]);
    // It counts as paused while all of its gangs are, which `--timeout` relies on.
    assert!((25.0..35.0).contains(&scheduler.status().groups[0].paused_s));
}

#[test]
fn users_share_equally_however_many_gangs_they_start() {
    let mut scheduler = scheduler();
    discover(&mut scheduler, 2, 1000, None);
    (3..6).for_each(|id| discover(&mut scheduler, id, 1001, None));
    assert_near(&shares(&mut scheduler, &[2, 3, 4, 5]), [0.5, 0.167, 0.167, 0.167]);
}

#[test]
fn a_hold_on_a_job_frees_its_gangs() {
    let mut scheduler = scheduler();
    scheduler.step(Duration::ZERO, Event::Arrive(JOB, GroupSpec::named("split")));
    (2..4).for_each(|id| discover(&mut scheduler, id, 0, Some(JOB)));
    shares(&mut scheduler, &[2, 3]);
    assert_eq!(scheduler.plan().paused.len(), 1);
    assert!(scheduler.step(scheduler.plan().until, Event::Hold(JOB, true)).paused.is_empty());
}
