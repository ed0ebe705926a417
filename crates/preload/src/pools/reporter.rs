//! Keeps the settings that the watcher needs, and tells the user whenever a width changes.

use fit::settings;
use fit::width_log::{Change, Runtime, Width};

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

struct Reporter {
    settings: Settings,
    told: usize,
    /// As in a [`Change`].
    pools: u16,
    other: Option<Width>,
    /// Without its time and name.
    last: Option<Change>,
}

static REPORTER: Lock<Reporter> = Lock::new(Reporter {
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
    REPORTER.with(|reporter| reporter.settings = settings);
}

pub fn settings() -> Settings {
    REPORTER.with(|reporter| reporter.settings)
}

/// Tells of the runtime at this row of [`fit::pools::POOLS`].
pub fn note_pool(row: usize, width: Width) {
    REPORTER.with(|reporter| {
        let was_another = reporter.pools & !(1 << row) != 0;
        reporter.other = wider(reporter.other.filter(|_| was_another), Some(width));
        reporter.pools |= 1 << row;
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
    REPORTER.with(|reporter| {
        (change.pools, change.other) = (reporter.pools, reporter.other);
        if !reporter.settings.fits || reporter.last.replace(change) == Some(change) {
            return;
        }
        change.at = sys::now();
        file::read(&[b"/proc/self/comm"], &mut change.name);
        change.name.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = 0);
        Ledger::open(&reporter.settings.ledger)
            .inspect(|ledger| ledger.tell(reporter.told, change));
        File::open(&reporter.settings.log, File::APPEND).inspect(|log| log.write(&change.words()));
        reporter.told += 1;
    });
}
