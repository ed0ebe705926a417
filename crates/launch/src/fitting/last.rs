//! When `fit` last started a command, so that `explain` can speak of that.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use fit::ledger::LAST_COMMAND;

use super::environment::ledger_path;
use super::width_logs::{self, WidthHistory};

pub fn note_start() -> Option<()> {
    // A write past a limit on the size of files would kill us.
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_none().then_some(())?;
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_micros() as u64;
    let ledger = File::options().write(true).open(ledger_path()).ok()?;
    ledger.write_all_at(&now.to_ne_bytes(), LAST_COMMAND.offset(0)).ok()
}

/// When it started, and the processes that have reported since. `None` if there has been none in this boot.
pub fn command() -> Option<(SystemTime, Vec<WidthHistory>)> {
    let mut word = [0; 8];
    File::open(ledger_path()).ok()?.read_exact_at(&mut word, LAST_COMMAND.offset(0)).ok()?;
    let began =
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(u64::from_ne_bytes(word)))?;
    let since =
        width_logs::micros_since_boot().checked_sub(began.elapsed().ok()?.as_micros() as u64)?;
    Some((began, width_logs::in_ledger(|_| Some(since))))
}
