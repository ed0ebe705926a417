//! What we change in running pools, behind one lock.

use core::sync::atomic::Ordering::Relaxed;

use fit::settings::MOST_THREADS;
use fit::width_log::{Reason, Runtime, Width};

use super::loaded::{self, Loaded, MOST, Waits};
use super::mkl::Mkl;
use super::openblas::OpenBlas;
use super::waits::Lever;
use super::{placement, torch, unseen, workers};
use crate::os::lock::Lock;

/// Each array has a runtime at its place in the table.
pub struct Controls {
    pub openblas: [Option<OpenBlas>; MOST],
    pub mkl: Option<Mkl>,
    pub levers: [Lever; MOST],
    /// While this is above zero the watcher touches no runtime, since one may be shutting down.
    pub holds: u32,
}

pub static CONTROLS: Lock<Controls> = Lock::new(Controls {
    openblas: [None; MOST],
    mkl: None,
    levers: [Lever::NotSought; MOST],
    holds: 0,
});

/// Whether it has threads. OpenBLAS ends them at a fork, and its setter would start them again. MKL's
/// are its OpenMP's.
fn is_running(loaded: &Loaded) -> bool {
    loaded.workers.load(Relaxed) > 0
}

/// Gives each call of a BLAS this width. Returns the most threads that any pool could use, unless the
/// runtimes are held.
pub fn follow(for_a_call: Width) -> Option<u32> {
    let may_change = unless_held(|controls| {
        controls.running_mkl().is_some_and(|(_, mkl)| mkl.is_following())
            || controls
                .running_openblas()
                .any(|(loaded, blas)| blas.would_change(loaded, for_a_call.threads))
    })?;
    if may_change {
        unseen::check_imports();
    }
    unless_held(|controls| {
        let reach = controls.reach();
        for (loaded, blas) in controls.running_openblas() {
            if may_change || !blas.would_change(loaded, for_a_call.threads) {
                blas.follow(loaded, for_a_call);
            }
        }
        if let Some((loaded, mkl)) = controls.running_mkl().filter(|_| may_change) {
            mkl.follow(loaded, for_a_call);
        }
        reach
    })
}

/// Returns whether OpenMP's threads and MPI's ranks can now share a CPU, since none of them would keep it.
pub fn set_waits(waits: Waits) -> bool {
    let set = |controls: &mut Controls| {
        // A pool that a fork has ended may start again, and must not be left calm.
        loaded::all().fold(true, |can_share, (place, loaded)| {
            let has_waiters = loaded.has_waiters();
            let waits = if has_waiters { waits } else { Waits::Usual };
            let is_calm = controls.levers[place % MOST].set(loaded, waits);
            can_share && (is_calm || !has_waiters || loaded.is(Runtime::OpenBlas))
        })
    };
    unless_held(set).unwrap_or(false)
}

/// Puts everything back as the runtimes had it.
pub fn release() {
    placement::release();
    let cpus = Some(workers::cpus().count()).filter(|cpus| *cpus > 0).unwrap_or(MOST_THREADS);
    torch::follow(Width { threads: cpus, reason: Reason::Idle });
    let is_narrow = |(loaded, blas): (_, &mut OpenBlas)| blas.would_change(loaded, cpus);
    if unless_held(|controls| controls.running_openblas().any(is_narrow)) == Some(true) {
        unseen::check_imports();
    }
    unless_held(|controls| {
        controls.running_openblas().for_each(|(loaded, blas)| blas.release(loaded, cpus));
        controls.running_mkl().inspect(|(loaded, mkl)| mkl.release(loaded));
    });
    set_waits(Waits::Usual);
}

fn unless_held<T>(work: impl FnOnce(&mut Controls) -> T) -> Option<T> {
    CONTROLS.with(|controls| (controls.holds == 0).then(|| work(controls)))
}

impl Controls {
    /// Forgets what was at this place before.
    pub fn forget(&mut self, place: usize) {
        (self.openblas[place % MOST], self.levers[place % MOST]) = (None, Lever::NotSought);
    }

    pub fn each_openblas(&mut self) -> impl Iterator<Item = (&'static Loaded, &mut OpenBlas)> {
        let all = self.openblas.iter_mut().enumerate();
        all.filter_map(|(place, blas)| Some((loaded::get(place)?, blas.as_mut()?)))
    }

    pub fn running_openblas(&mut self) -> impl Iterator<Item = (&'static Loaded, &mut OpenBlas)> {
        self.each_openblas().filter(|(loaded, _)| is_running(loaded))
    }

    pub fn loaded_mkl(&mut self) -> Option<(&'static Loaded, &mut Mkl)> {
        Some((loaded::all().find(|(_, loaded)| loaded.is(Runtime::Mkl))?.1, self.mkl.as_mut()?))
    }

    fn running_mkl(&mut self) -> Option<(&'static Loaded, &mut Mkl)> {
        self.loaded_mkl().filter(|(loaded, _)| is_running(loaded))
    }

    /// The most threads that any pool could use.
    fn reach(&mut self) -> u32 {
        let teams = loaded::all().filter(|(_, loaded)| loaded.is_openmp());
        let widest_team = teams.map(|(_, team)| team.workers.load(Relaxed) + 1).max();
        let mkl = self.running_mkl().map(|(loaded, mkl)| mkl.reach(loaded));
        let openblas = self.running_openblas().map(|(loaded, blas)| blas.reach(loaded));
        openblas.chain(mkl).chain(widest_team).chain(torch::reach()).max().unwrap_or(1)
    }
}
