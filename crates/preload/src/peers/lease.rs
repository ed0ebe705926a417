//! Reads what the daemon has decided for this process.

use fit::lease::{self, Lease, PROBES};

use crate::os::cpus::Cpus;
use crate::os::file::{File, Path};
use crate::os::sys;

/// Whether the process is to wait calmly, and its job's own CPUs. `None` if it has no fresh lease.
pub fn read(path: &Path, now: u64) -> Option<(bool, Option<Cpus>)> {
    let (file, pid) = (File::open(path, File::READ)?, sys::pid());
    let (mut until, mut rows) = ([0], [0; PROBES]);
    file.read_at(0, &mut until);
    (now < until[0]).then(|| file.read_at(8 * lease::first_row(pid) as u64, &mut rows))?;
    let Lease { is_calm, set } = Lease::find(pid, rows)?;
    let cpus = set.map(|number| {
        let mut cpus = Cpus::NONE;
        file.read_at(8 * lease::start_of_set(number) as u64, &mut cpus.0);
        cpus
    });
    Some((is_calm, cpus))
}
