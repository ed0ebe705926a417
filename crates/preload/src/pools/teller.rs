//! Keeps the settings that the watcher needs, and tells the user whenever a width changes.

use fit::settings;
use fit::story::Change;

use super::loaded;
use crate::os::file::{self, File, Path};
use crate::os::lock::Lock;
use crate::os::{environment, sys};
use crate::peers::ledger::Ledger;

struct Teller {
    ledger: Path,
    log: Path,
    has_turns: bool,
    told: usize,
    /// Without its time and name.
    last: Option<Change>,
}

static TELLER: Lock<Teller> = Lock::new(Teller {
    ledger: Path::EMPTY,
    log: Path::EMPTY,
    has_turns: false,
    told: 0,
    last: None,
});

/// Call from one of the program's threads, as a runtime is found. The watcher cannot read the environment.
pub fn note_settings() {
    let files = (environment::path(settings::LEDGER), environment::path(settings::LOG));
    let has_turns = environment::variable(settings::TURNS).is_some();
    TELLER.with(|teller| ((teller.ledger, teller.log), teller.has_turns) = (files, has_turns));
}

pub fn has_turns() -> bool {
    TELLER.with(|teller| teller.has_turns)
}

pub fn ledger() -> Path {
    TELLER.with(|teller| teller.ledger)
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
        if teller.last.replace(change) == Some(change) {
            return;
        }
        change.at = sys::now();
        file::read(&[b"/proc/self/comm"], &mut change.name);
        change.name.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = 0);
        Ledger::open(&teller.ledger).inspect(|ledger| ledger.tell(teller.told, change));
        File::open(&teller.log, File::APPEND).inspect(|log| log.write(&change.words()));
        teller.told += 1;
    });
}
