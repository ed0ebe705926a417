//! The variables that tell a command how many CPUs it has.

use std::collections::BTreeMap;
use std::env::var_os;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use engine::{CpuSet, Cpus};
use fit::budget::{Budget, Share, mask_of};
use fit::settings::{BUDGET, XDIST_WORKERS};

use crate::base::paths::proc_root;

type Variables = BTreeMap<&'static str, OsString>;

/// Open MPI 4 and 5 would bind the first rank of every job to the machine's first core, whatever CPUs the job has.
const NO_BINDING: [&str; 2] =
    ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"];

/// That of a command of ours that this one runs in.
fn inherited() -> Option<Budget> {
    Budget::parse(var_os(BUDGET)?.as_bytes())
}

/// The CPUs that we may run on, and how many of them we may keep busy.
pub fn cpus() -> Option<(CpuSet, u32)> {
    let (set, Cpus(capacity)) = host::cpus(proc_root()).ok()?;
    let most = (capacity.round() as u32).max(1);
    Some((set, inherited().map_or(most, |outer| most.min(outer.most))))
}

/// For programs that are to count `most` of `all`, or fewer while they are kept on a `share`.
pub fn variables(all: &CpuSet, most: u32, share: Option<&CpuSet>) -> Variables {
    let share = share.map(|cpus| Share::of(&mask_of(cpus.iter())));
    let workers = |it: Budget| it.share.map_or(it.most, |share| share.count).to_string();
    let budget = Budget { most, share, all: mask_of(all.iter()) };
    let mut variables = Variables::from([(BUDGET, budget.to_string().into())]);
    if var_os(XDIST_WORKERS).is_none_or(|set| inherited().is_some_and(|it| *set == *workers(it))) {
        variables.insert(XDIST_WORKERS, workers(budget).into());
    }
    if NO_BINDING.iter().all(|name| var_os(name).is_none()) {
        variables.extend(NO_BINDING.map(|name| (name, "none".into())));
    }
    variables
}

/// For a command under a quota. There are none otherwise.
pub fn for_quota() -> Variables {
    let limited = cpus().filter(|(all, most)| (*most as usize) < all.len());
    limited.map(|(all, most)| variables(&all, most, None)).unwrap_or_default()
}
