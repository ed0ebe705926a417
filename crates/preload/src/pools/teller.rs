//! Keeps the settings that the watcher needs, and tells the user whenever a width changes.

use fit::settings;
use fit::story::Change;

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

/// Says nothing if nothing has changed.
pub fn tell() {
    let mut change = Change { pid: sys::pid(), ..Change::default() };
    for (_, loaded) in loaded::all() {
        let widest = if loaded.is_openmp() { &mut change.openmp } else { &mut change.blas };
        *widest = core::cmp::max_by_key(loaded.width(), *widest, |width| width.map(|w| w.threads));
        change.runtimes |= loaded.bit();
        change.passive |= loaded.passive.load(core::sync::atomic::Ordering::Relaxed);
    }
    TELLER.with(|teller| {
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
