//! Changes how each runtime's threads wait, while they run. No count of threads changes, and a way of
//! waiting that the user has chosen stays.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use fit::width_log::Runtime;

use super::loaded::{Loaded, Waits};
use super::{gomp, mpi, openblas};

/// Where one runtime keeps its way of waiting.
#[derive(Clone, Copy)]
pub enum Lever {
    NotSought,
    NotFound,
    Gomp([&'static AtomicU64; 2]),
    /// How long a thread spins before it sleeps: the variable, its usual value, and a short one.
    Time(&'static AtomicU32, u32, u32),
    /// Its setter, and whether it yields only because we have said so.
    OpenMpi(mpi::Setter, bool),
    Mpich,
}

impl Lever {
    fn seek(loaded: &Loaded) -> Option<Self> {
        match loaded.runtime() {
            Runtime::Gomp => gomp::spins(loaded).map(Self::Gomp),
            Runtime::OpenBlas => {
                openblas::timeout(loaded).map(|time| Self::Time(time, time.load(Relaxed), 16))
            }
            _ => None,
        }
    }

    /// Returns whether the runtime is now calm.
    pub fn set(&mut self, loaded: &Loaded, waits: Waits) -> bool {
        let is_calm = waits != Waits::Usual;
        if matches!(self, Self::NotSought) && (is_calm || gomp::is_past_its_width(loaded)) {
            *self = Self::seek(loaded).unwrap_or(Self::NotFound);
        }
        match self {
            Self::NotSought | Self::NotFound => return false,
            Self::Gomp(counts) => gomp::set_spins(loaded, *counts, waits),
            Self::Time(time, usual, short) => {
                let wanted = if is_calm { *short } else { *usual };
                // Spinning threads read it, and a write would take it out of their caches.
                if time.load(Relaxed) != wanted {
                    time.store(wanted, Relaxed);
                }
            }
            Self::OpenMpi(set, is_ours) if is_calm => *is_ours |= !set(true),
            Self::OpenMpi(set, is_ours) => _ = core::mem::take(is_ours).then(|| set(false)),
            Self::Mpich => mpi::set_yielding(is_calm),
        }
        loaded.passive.store(is_calm, Relaxed);
        is_calm
    }
}
