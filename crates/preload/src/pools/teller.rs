//! Keeps the settings that the watcher needs, and tells the user whenever a width changes.

use fit::settings;
use fit::story::{Change, Runtime, Width};

use super::loaded;
use crate::os::file::{self, File, Path};
use crate::os::lock::Lock;
use crate::os::{environment, sys};
use crate::peers::ledger::Ledger;

#[derive(Clone, Copy)]
pub struct Settings {
    pub ledger: Path,
    pub leases: Path,
    log: Path,
    /// Whether widths may change, and whether waits may.
    pub fits: bool,
    pub calms: bool,
}

struct Teller {
    settings: Settings,
    told: usize,
    /// As in a [`Change`].
    pools: u16,
    other: Option<Width>,
    /// Without its time and name.
    last: Option<Change>,
}

static TELLER: Lock<Teller> = Lock::new(Teller {
    settings: Settings {
        ledger: Path::EMPTY,
        leases: Path::EMPTY,
        log: Path::EMPTY,
        fits: false,
        calms: false,
    },
    told: 0,
    pools: 0,
    other: None,
    last: None,
});

/// Call from one of the program's threads, as a runtime is found. The watcher cannot read the environment.
pub fn note_settings() {
    let settings = Settings {
        ledger: environment::path(settings::LEDGER),
        leases: environment::path(settings::LEASES),
        log: environment::path(settings::LOG),
        fits: environment::sizes_pools(),
        calms: environment::variable(settings::CALM) != Some(b"off"),
    };
    TELLER.with(|teller| teller.settings = settings);
}

pub fn settings() -> Settings {
    TELLER.with(|teller| teller.settings)
}

/// Tells of the runtime at this row of [`fit::pools::POOLS`].
pub fn note_pool(row: usize, width: Width) {
    TELLER.with(|teller| {
        let was_another = teller.pools & !(1 << row) != 0;
        teller.other = wider(teller.other.filter(|_| was_another), Some(width));
        teller.pools |= 1 << row;
    });
    tell();
}

fn wider(one: Option<Width>, other: Option<Width>) -> Option<Width> {
    core::cmp::max_by_key(one, other, |width| width.map(|width| width.threads))
}

/// Says nothing if nothing has changed.
pub fn tell() {
    let mut change = Change { pid: sys::pid(), ..Change::default() };
    let mut torch = None;
    for (_, loaded) in loaded::all() {
        let widest = match loaded.runtime() {
            Runtime::PyTorch => &mut torch,
            Runtime::Gomp | Runtime::Omp => &mut change.openmp,
            _ => &mut change.blas,
        };
        *widest = wider(loaded.width(), *widest);
        change.runtimes |= loaded.bit();
        change.passive |= loaded.passive.load(core::sync::atomic::Ordering::Relaxed);
    }
    // PyTorch sets the width of its OpenMP, and of its MKL.
    if torch.is_some() {
        let has_mkl = change.runtimes().any(|runtime| runtime == Runtime::Mkl);
        (change.openmp, change.blas) = (torch, if has_mkl { torch } else { change.blas });
    }
    TELLER.with(|teller| {
        (change.pools, change.other) = (teller.pools, teller.other);
        if !teller.settings.fits || teller.last.replace(change) == Some(change) {
            return;
        }
        change.at = sys::now();
        file::read(&[b"/proc/self/comm"], &mut change.name);
        change.name.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = 0);
        Ledger::open(&teller.settings.ledger).inspect(|ledger| ledger.tell(teller.told, change));
        File::open(&teller.settings.log, File::APPEND).inspect(|log| log.write(&change.words()));
        teller.told += 1;
    });
}
