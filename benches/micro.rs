//! Micro-benchmarks of the search, the meter and a gate switch: `cargo bench -p micro`.
#![allow(missing_docs, clippy::unwrap_used)]

use std::hint::black_box;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use host::{Gate, Host, Lock, NewMembers, Root, Target};
use scheduler::report::Phase;
use scheduler::simulator::{Simulation, World};
use scheduler::{Event, Settings};
use types::{GroupId, Place, Plan, Profile};

/// A decision is all of the scheduler's work from the start of one trial round to the start of the
/// next: learning from its windows, every step of search, and the choice.
fn search(criterion: &mut Criterion) {
    let mut decisions = criterion.benchmark_group("decision");
    decisions.sample_size(10);
    for groups in [10, 64, 256] {
        let fresh = || {
            let world = match groups {
                10 => World::random(groups, 8, 1),
                _ => World::planted(groups, groups as u32, 1).0,
            };
            let mut simulation = Simulation::new(world, Settings::default(), 1);
            while simulation.scheduler.status().trial_rounds < 4 {
                simulation.window();
            }
            simulation
        };
        let mut simulation = fresh();
        let mut round = || {
            if simulation.scheduler.phase() == Phase::Enforcing {
                simulation = fresh();
            }
            let (mut spent, rounds) = (Duration::ZERO, simulation.scheduler.status().trial_rounds);
            while simulation.scheduler.status().trial_rounds == rounds
                && simulation.scheduler.phase() != Phase::Enforcing
            {
                let began = Instant::now();
                while simulation.scheduler.plan().thinking {
                    simulation.send(Event::Think);
                }
                spent += began.elapsed();
                let sample = simulation.play();
                let began = Instant::now();
                simulation.send(Event::Sample(sample));
                spent += began.elapsed();
            }
            spent
        };
        decisions.bench_function(format!("{groups} groups"), |bencher| {
            bencher.iter_custom(|count| (0..count).map(|_| round()).sum());
        });
    }
}

fn meter(criterion: &mut Criterion) {
    let profile = |work: u32, waiting: u32| {
        let mut profile = Profile::default();
        (0..500).for_each(|place| profile.add(Place::new(b"program", place << 8), work));
        (0..8).for_each(|place| profile.add(Place::new(b"runtime", place << 8), waiting));
        profile
    };
    let (solo, crowded) = (profile(10, 20), profile(1, 150));
    criterion.bench_function("meter/500 places", |bencher| {
        bencher.iter(|| black_box(&crowded).work_per_cpu(&solo))
    });
}

/// Pauses one group and resumes another, undo log included.
fn gate(criterion: &mut Criterion) {
    let proc_root = Path::new("/proc");
    for (name, gate) in [("signal", Gate::Signal), ("freezer", Gate::Freezer)] {
        if let (Gate::Freezer, Err(error)) = (gate, host::controls(proc_root).0) {
            eprintln!("skipped the freezer: {error}");
            continue;
        }
        let dir = tempfile::tempdir().unwrap();
        let lock = Lock::acquire(proc_root, dir.path()).unwrap();
        let mut host = Host::new(proc_root, Path::new("/sys"), &lock, gate).unwrap();
        let start = |id: u64| {
            let job = Command::new("sleep").arg("600").spawn().unwrap();
            let targets = [Target::Process(Root::new(job.id() as i32))];
            let members =
                NewMembers::admit(&mut host.groups, gate, GroupId(id), "job", &targets, None);
            members.unwrap().enclose().join(&mut host).unwrap();
            job
        };
        let jobs: [Child; 2] = [0, 1].map(start);
        let mut turn = 0;
        criterion.bench_function(&format!("switch/{name}"), |bencher| {
            bencher.iter(|| {
                let mut plan = Plan::default();
                turn ^= 1;
                plan.paused.insert(GroupId(turn));
                assert!(host.apply(&plan).is_empty());
            });
        });
        for mut job in jobs {
            job.kill().unwrap();
            job.wait().unwrap();
        }
        host::restore(proc_root, &lock).unwrap();
    }
}

criterion_group!(benches, search, meter, gate);
criterion_main!(benches);
