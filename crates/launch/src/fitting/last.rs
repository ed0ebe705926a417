//! What the ledger keeps of the commands of `fit`, for its reports.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use fit::budget::Budget;
use fit::ledger::{COUNTED, LAST_COMMAND};

use super::budget::Variables;
use super::environment::ledger_path;
use super::width_logs::{self, WidthHistory};

fn word_at(offset: u64) -> Option<u64> {
    let mut word = [0; 8];
    File::open(ledger_path()).ok()?.read_exact_at(&mut word, offset).ok()?;
    Some(u64::from_ne_bytes(word))
}

/// Whether some program of the command that had these variables has counted the CPUs, and been told its budget.
pub fn was_told_budget(variables: &Variables) -> bool {
    let budget =
        variables.get(fit::settings::BUDGET).and_then(|it| Budget::parse(it.as_encoded_bytes()));
    budget.is_some_and(|budget| word_at(COUNTED.offset(budget.id)) == Some(budget.id.into()))
}

pub fn note_start() -> Option<()> {
    // A write past a limit on the size of files would kill us.
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_none().then_some(())?;
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_micros() as u64;
    let ledger = File::options().write(true).open(ledger_path()).ok()?;
    ledger.write_all_at(&now.to_ne_bytes(), LAST_COMMAND.offset(0)).ok()
}

/// When it started, and the processes that have reported since. `None` if there has been none in this boot.
pub fn command() -> Option<(SystemTime, Vec<WidthHistory>)> {
    let micros = word_at(LAST_COMMAND.offset(0))?;
    let began = SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(micros))?;
    let since =
        width_logs::micros_since_boot().checked_sub(began.elapsed().ok()?.as_micros() as u64)?;
    Some((began, width_logs::in_ledger(|_| Some(since))))
}
