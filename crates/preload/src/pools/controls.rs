//! What we change in running pools, behind one lock.

use core::sync::atomic::Ordering::Relaxed;

use fit::story::{Runtime, Width};

use super::blas::{self, Blas, is_part_of_mkl};
use super::gomp::Spins;
use super::loaded::{self, Loaded, MOST};
use crate::os::elf::{self, Object};
use crate::os::libc;
use crate::os::lock::Lock;

/// Each array has a runtime at its place in the table.
pub struct Controls {
    pub blas: [Option<Blas>; MOST],
    spins: [Spins; MOST],
    /// While this is above zero the watcher touches no runtime, since one may be shutting down.
    pub holds: u32,
    /// How many objects had ever been loaded when their imports were last read.
    checked: usize,
}

pub static CONTROLS: Lock<Controls> = Lock::new(Controls {
    blas: [None; MOST],
    spins: [Spins::NotSought; MOST],
    holds: 0,
    checked: 0,
});

/// Whether it has threads. OpenBLAS ends them at a fork, and its setter would start them again. MKL's
/// are its OpenMP's.
fn is_running(loaded: &Loaded) -> bool {
    loaded.workers.load(Relaxed) > 0
}

/// See [`Blas::prepare`].
pub fn prepare() {
    let all =
        CONTROLS.with(|controls| if controls.holds == 0 { controls.blas } else { [None; MOST] });
    loaded::all().filter_map(|(place, _)| all[place % MOST]).for_each(|blas| blas.prepare());
}

impl Controls {
    /// Forgets what was at this place before.
    pub fn put(&mut self, place: usize, blas: Option<Blas>) {
        (self.blas[place % MOST], self.spins[place % MOST], self.checked) =
            (blas, Spins::NotSought, 0);
    }

    fn running_blas(&mut self) -> impl Iterator<Item = (&'static Loaded, &mut Blas)> {
        let running = |place| loaded::all().find(|(at, loaded)| *at == place && is_running(loaded));
        let all = self.blas.iter_mut().enumerate();
        all.filter_map(move |(place, blas)| Some((running(place)?.1, blas.as_mut()?)))
    }

    /// The most threads that any pool could use.
    pub fn reach(&mut self) -> u32 {
        let teams = loaded::all().filter(|(_, loaded)| loaded.is_openmp());
        let widest_team = teams.map(|(_, team)| team.workers.load(Relaxed) + 1).max();
        self.running_blas()
            .map(|(loaded, blas)| blas.reach(loaded))
            .chain(widest_team)
            .max()
            .unwrap_or(1)
    }

    /// A program that is linked to a setter can call it unseen, even to ask for the width that it has.
    fn leave_to_linked_setters(&mut self) {
        libc::with_objects_locked(&mut |ever_loaded| {
            if core::mem::replace(&mut self.checked, ever_loaded) == ever_loaded {
                return;
            }
            let is_program = |object: &&Object| {
                Runtime::suggested_by(object.path()).is_none() && !is_part_of_mkl(object)
            };
            for (loaded, blas) in self.running_blas() {
                let sets = |object: &Object| object.imports(|name| blas::is_setter(loaded, name));
                if elf::objects().filter(is_program).any(sets) {
                    blas.leave(loaded);
                }
            }
        });
    }

    /// The process has `room` CPUs, and each of its calls to a BLAS has `for_a_call` of them.
    pub fn follow(&mut self, room: u32, for_a_call: Width) {
        if self.running_blas().any(|(loaded, blas)| blas.would_change(loaded, for_a_call.threads)) {
            self.leave_to_linked_setters();
        }
        for (loaded, blas) in self.running_blas() {
            blas.reach(loaded);
            blas.follow(loaded, for_a_call);
        }
        self.mind_teams(room);
    }

    fn mind_teams(&mut self, room: u32) {
        for (place, gomp) in loaded::all().filter(|(_, loaded)| loaded.is(Runtime::Gomp)) {
            self.spins[place % MOST].set(gomp, gomp.workers.load(Relaxed) >= room);
        }
    }

    /// Puts everything back as the runtimes had it.
    pub fn release(&mut self) {
        self.running_blas().for_each(|(loaded, blas)| blas.release(loaded));
        self.mind_teams(u32::MAX);
    }
}
