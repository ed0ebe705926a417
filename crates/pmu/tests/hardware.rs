//! Real hardware events, wherever there is a PMU: on bare metal, and in the Arm guest.
#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::time::{Duration, Instant};

use pmu::{Core, Counters, Description, Focus, Sampler, Target};
use types::GroupId;

/// The cores, and the calling thread's id.
fn machine() -> Option<(Vec<Core>, u32)> {
    let cores = Core::all(&Description::read("/proc".as_ref(), "/sys".as_ref()));
    let thread = std::fs::read_link("/proc/thread-self").unwrap();
    let thread = thread.file_name()?.to_str()?.parse().unwrap();
    let focus = Focus { depth: 1, branch: None };
    if cores.is_empty() || Counters::open(Vec::new(), focus, &[thread], false).is_err() {
        skips::skip_for_hardware("there is no PMU here, or perf is denied");
        return None;
    }
    Some((cores, thread))
}

fn work() {
    let began = Instant::now();
    while began.elapsed() < Duration::from_millis(200) {
        (0..100_000).for_each(|step| _ = std::hint::black_box(step));
    }
}

#[test]
fn instructions_and_cycles_are_counted() {
    let Some((cores, thread)) = machine() else { return };
    let mut counters =
        Counters::open(cores, Focus { depth: 1, branch: None }, &[thread], false).unwrap();
    work();
    let counts = counters.take();
    println!("{counts:?} {:?}", counters.notes().collect::<Vec<_>>());
    assert!(
        counts.cores.iter().any(|core| core.ipc.is_some_and(|ipc| (0.05..16.0).contains(&ipc)))
    );
    assert!(counts.cores.iter().any(|core| core.topdown[0].fraction > Some(0.0)));
}

#[test]
fn samples_carry_retired_slots() {
    let Some((cores, thread)) = machine() else { return };
    let cpus = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap().parse().unwrap();
    let mut sampler =
        Sampler::open(Path::new("/proc"), &cpus, Duration::from_millis(1), &cores).unwrap();
    assert!(sampler.has_counters());
    let pids = vec![std::process::id()];
    sampler.start(&[Target { id: GroupId(1), pids, threads: vec![thread], cgroup: None }]).unwrap();
    work();
    let taken = sampler.finish().remove(&GroupId(1)).unwrap();
    println!("retiring {:?}, {:?}", taken.retiring, sampler.health());
    assert!(taken.profile.samples() > 20.0 && taken.retired.unwrap().samples() > 1e6);
    assert!(taken.retiring > Some(0.01));
}
