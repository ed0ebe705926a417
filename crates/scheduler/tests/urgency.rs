//! An urgent job beside its user's other work, and beside another user's.

use std::time::Duration;

use scheduler::Settings;
use scheduler::simulator::{Simulation, World};

/// The speeds of jobs of these widths and users on four CPUs. The last is urgent, and comes late.
fn speeds(jobs: &[(f64, u32)]) -> Vec<f64> {
    let shapes: Vec<(f64, f64)> = jobs.iter().map(|(width, _)| (*width, 1.0)).collect();
    let mut simulation = Simulation::empty(World::plain(4, &shapes), Settings::default(), 1, true);
    for (job, (_, user)) in jobs.iter().enumerate() {
        simulation.arrive(job, |spec| (spec.user, spec.urgent) = (*user, job + 1 == jobs.len()));
        simulation.run(Duration::from_secs(5));
    }
    let speeds = simulation.run(Duration::from_secs(20));
    assert!(simulation.scheduler.status().groups.iter().all(|group| group.longest_pause_s <= 2.0));
    speeds
}

#[test]
fn it_runs_as_if_alone_and_what_fits_runs_beside_it() {
    let all = speeds(&[(4.0, 0), (4.0, 0), (1.0, 0), (3.0, 0)]);
    assert!(
        all[3] > 0.97 && all[2] > 0.97 && all[..2].iter().all(|s| *s > 0.0 && *s < 0.02),
        "{all:?}"
    );
}

#[test]
fn it_takes_nothing_from_another_user() {
    let all = speeds(&[(4.0, 1), (4.0, 0), (4.0, 0)]);
    assert!(all[0] > 0.45 && all[2] > 0.45 && all[1] < 0.02, "{all:?}");
}

#[test]
fn an_idle_one_keeps_nobody_waiting() {
    assert!(speeds(&[(4.0, 0), (0.001, 0)])[0] > 0.97);
}
