//! Sampling of real processes.
#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use pmu::{Sampler, Scope, Target};
use types::{CpuSet, GroupId, Profile};

const COUNT: &str = "while :; do :; done";

struct Job(Child);

impl Drop for Job {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Profiles each script, once each has 300 samples. `None` if the scope is not permitted.
fn profiles(scope: Scope, scripts: &[&str]) -> Option<Vec<Profile>> {
    let cpus: CpuSet =
        std::fs::read_to_string("/sys/devices/system/cpu/online").ok()?.parse().ok()?;
    let sampler = Sampler::with_scope(Path::new("/proc"), &cpus, Duration::from_micros(500), scope);
    let mut sampler = sampler.inspect_err(|error| skips::skip(error)).ok()?;
    let start = |script: &&str| Job(Command::new("sh").args(["-c", script]).spawn().unwrap());
    let jobs: Vec<Job> = scripts.iter().map(start).collect();
    let target = |(id, job): (u64, &Job)| Target {
        id: GroupId(id),
        pids: vec![job.0.id()],
        threads: vec![job.0.id()],
        cgroup: None,
    };
    let targets: Vec<Target> = (0..).zip(&jobs).map(target).collect();
    let (began, mut window) = (Instant::now(), Duration::from_millis(300));
    loop {
        sampler.start(&targets).unwrap();
        std::thread::sleep(window);
        let taken: Vec<Profile> =
            sampler.finish().into_values().map(|taken| taken.profile).collect();
        assert_eq!(taken.len(), jobs.len());
        if taken.iter().all(|profile| profile.samples() >= 300.0) {
            return Some(taken);
        }
        assert!(began.elapsed() < Duration::from_secs(30), "too few samples: {taken:?}");
        window *= 2;
    }
}

#[test]
fn the_same_code_has_the_same_places_in_every_process() {
    for scope in [Scope::Cpus, Scope::Threads] {
        let other = "exec sha256sum /dev/zero";
        let Some(taken) = profiles(scope, &[COUNT, COUNT, other]) else { continue };
        assert!(taken[1].work_per_cpu(&taken[0]) > 0.7, "{scope:?}");
        assert!(taken[2].work_per_cpu(&taken[0]) < 0.3, "{scope:?}");
    }
}

#[test]
fn short_lived_children_are_sampled() {
    // The parent only waits, so it could not gather this many samples of its own at these places.
    let short = "while :; do sh -c 'i=0; while [ $i -lt 5000 ]; do i=$((i+1)); done'; done";
    let long = "i=0; while [ $i -lt 5000000000 ]; do i=$((i+1)); done";
    let Some(taken) = profiles(Scope::Cpus, &[long, short]) else { return };
    assert!(taken[1].work_per_cpu(&taken[0]) > 0.6);
}
