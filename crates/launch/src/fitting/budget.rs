//! The variables that tell a command how many CPUs it has.

use std::collections::BTreeMap;
use std::env::var_os;
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use api::base::proc_root;
use fit::budget::{Budget, Share, holds_count, mask_of};
use fit::settings::{BUDGET, XDIST_WORKERS};
use types::{CpuSet, Cpus};

/// What is added to a command's environment.
pub type Variables = BTreeMap<&'static str, OsString>;

/// Open MPI 4 and 5 would bind the first rank of every job to the machine's first core, whatever CPUs the job has.
const NO_BINDING: [&str; 2] =
    ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"];

/// Whether the user has told Open MPI how to bind ranks, by a variable or in a file that ours would override.
fn has_chosen_binding() -> bool {
    static CHOSEN: LazyLock<bool> = LazyLock::new(|| {
        let home = std::env::home_dir().unwrap_or_default();
        let own = [".openmpi", ".prte"].map(|dir| home.join(dir).join("mca-params.conf"));
        let mut files = own.into_iter().chain(["/etc/openmpi/openmpi-mca-params.conf".into()]);
        let binds =
            |line: &str| line.split('#').next().is_some_and(|it| it.contains("binding_policy"));
        NO_BINDING.iter().any(|name| var_os(name).is_some())
            || files.any(|file| std::fs::read_to_string(file).is_ok_and(|it| it.lines().any(binds)))
    });
    *CHOSEN
}

/// That of a command of ours that this one runs in.
fn inherited() -> Option<Budget> {
    Budget::parse(var_os(BUDGET)?.as_bytes())
}

/// They follow each other, so the jobs of a batch have different rows of the ledger.
fn new_id() -> u32 {
    static LAST: LazyLock<AtomicU32> =
        LazyLock::new(|| AtomicU32::new(RandomState::new().hash_one(()) as u32 / 2));
    LAST.fetch_add(1, Ordering::Relaxed) + 1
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
    let workers = |it: Budget| it.first_count().to_string();
    let mut budget = Budget { most, share, inherited: 0, id: new_id(), all: mask_of(all.iter()) };
    // Inside another command of ours, arguments and variables may have come from that one's count.
    if let Some(outer) = inherited().filter(|outer| outer.first_count() == budget.first_count()) {
        budget.id = outer.id;
    } else {
        let holds = |(name, value): &(OsString, OsString)| {
            holds_count(name.as_bytes(), value.as_bytes(), budget.first_count())
        };
        budget.inherited = std::env::vars_os().filter(holds).count() as u32;
    }
    let mut variables = Variables::from([(BUDGET, budget.to_string().into())]);
    if var_os(XDIST_WORKERS).is_none_or(|set| inherited().is_some_and(|it| *set == *workers(it))) {
        variables.insert(XDIST_WORKERS, workers(budget).into());
    }
    if !has_chosen_binding() {
        variables.extend(NO_BINDING.map(|name| (name, "none".into())));
    }
    variables
}

/// For a command under a quota. There are none otherwise.
pub fn for_quota() -> Variables {
    let limited = cpus().filter(|(all, most)| (*most as usize) < all.len());
    limited.map(|(all, most)| variables(&all, most, None)).unwrap_or_default()
}
