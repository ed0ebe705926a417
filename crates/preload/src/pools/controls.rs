//! What we change in running pools, behind one lock.

use core::sync::atomic::Ordering::Relaxed;

use fit::story::{Runtime, Width};

use super::blas::Blas;
use super::gomp::Spins;
use super::loaded::{self, Loaded, MOST};
use super::unseen;
use crate::os::lock::Lock;

/// Each array has a runtime at its place in the table.
pub struct Controls {
    pub blas: [Option<Blas>; MOST],
    spins: [Spins; MOST],
    /// While this is above zero the watcher touches no runtime, since one may be shutting down.
    pub holds: u32,
}

pub static CONTROLS: Lock<Controls> =
    Lock::new(Controls { blas: [None; MOST], spins: [Spins::NotSought; MOST], holds: 0 });

/// Whether it has threads. OpenBLAS ends them at a fork, and its setter would start them again. MKL's
/// are its OpenMP's.
fn is_running(loaded: &Loaded) -> bool {
    loaded.workers.load(Relaxed) > 0
}

/// A team has `room` CPUs, and each call of a BLAS has `for_a_call`. Returns the
/// most threads that any pool could use, unless the runtimes are held.
pub fn follow(room: u32, for_a_call: Width) -> Option<u32> {
    let changing = unless_held(|controls| {
        let changes = |(loaded, blas): (_, &mut Blas)| {
            blas.would_change(loaded, for_a_call.threads).then_some(*blas)
        };
        // MKL comes last, since it is the one that needs preparing.
        controls.running_blas().filter_map(changes).max_by_key(Blas::needs_preparing)
    })?;
    if let Some(blas) = changing {
        unseen::check_imports();
        blas.prepare();
    }
    unless_held(|controls| {
        let reach = controls.reach();
        for (loaded, blas) in controls.running_blas() {
            if changing.is_some() || !blas.would_change(loaded, for_a_call.threads) {
                blas.follow(loaded, for_a_call);
            }
        }
        controls.mind_teams(Some(room));
        reach
    })
}

/// Puts everything back as the runtimes had it.
pub fn release() {
    let is_narrow = |(loaded, blas): (_, &mut Blas)| blas.would_change(loaded, u32::MAX);
    if unless_held(|controls| controls.running_blas().any(is_narrow)) == Some(true) {
        unseen::check_imports();
    }
    unless_held(|controls| {
        controls.running_blas().for_each(|(loaded, blas)| blas.release(loaded));
        controls.mind_teams(None);
    });
}

fn unless_held<T>(work: impl FnOnce(&mut Controls) -> T) -> Option<T> {
    CONTROLS.with(|controls| (controls.holds == 0).then(|| work(controls)))
}

impl Controls {
    /// Forgets what was at this place before.
    pub fn put(&mut self, place: usize, blas: Option<Blas>) {
        (self.blas[place % MOST], self.spins[place % MOST]) = (blas, Spins::NotSought);
    }

    fn running_blas(&mut self) -> impl Iterator<Item = (&'static Loaded, &mut Blas)> {
        let running = |place| loaded::all().find(|(at, loaded)| *at == place && is_running(loaded));
        let all = self.blas.iter_mut().enumerate();
        all.filter_map(move |(place, blas)| Some((running(place)?.1, blas.as_mut()?)))
    }

    /// The most threads that any pool could use.
    fn reach(&mut self) -> u32 {
        let teams = loaded::all().filter(|(_, loaded)| loaded.is_openmp());
        let widest_team = teams.map(|(_, team)| team.workers.load(Relaxed) + 1).max();
        self.running_blas()
            .map(|(loaded, blas)| blas.reach(loaded))
            .chain(widest_team)
            .max()
            .unwrap_or(1)
    }

    fn mind_teams(&mut self, room: Option<u32>) {
        for (place, gomp) in loaded::all().filter(|(_, loaded)| loaded.is(Runtime::Gomp)) {
            self.spins[place % MOST].set(gomp, room);
        }
    }
}
