//! Where this program finds the kernel's files, and itself.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

pub fn proc_root() -> &'static Path {
    Path::new("/proc")
}

pub fn sys_root() -> &'static Path {
    Path::new("/sys")
}

/// The directory that a variable such as `HOME` names, unless it is unset or relative.
pub fn named_by(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute())
}

/// Whether a directory, or the nearest one above it that exists, is this user's. `su` can leave another
/// user's directories in the environment.
pub fn is_ours(dir: &Path) -> bool {
    let nearest = dir.ancestors().find_map(|dir| dir.metadata().ok());
    nearest.is_some_and(|dir| dir.uid() == rustix::process::geteuid().as_raw())
}

/// Our folder in this user's cache.
pub fn own_cache() -> Option<PathBuf> {
    let caches = [named_by("XDG_CACHE_HOME"), named_by("HOME").map(|home| home.join(".cache"))];
    Some(caches.into_iter().flatten().find(|dir| is_ours(dir))?.join("consolidator"))
}

/// The one that systemd has made for this service.
pub fn state_directory() -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("STATE_DIRECTORY")?).next()
}

/// What the helper that a subcommand starts is called. Those that keep jobs safe have names of their
/// own, so that `pkill consolidator` and `kill $(pidof consolidator)` spare them.
pub fn process_name(subcommand: &str) -> &'static str {
    match subcommand {
        "guardian" => "cons-guardian",
        "keeper" => "cons-keeper",
        "relay" => "cons-relay",
        "warden" => "cons-warden",
        _ => "consolidator",
    }
}

/// Starts this very program again, even if its file has since been replaced.
pub fn ourselves(subcommand: &str) -> std::process::Command {
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0(process_name(subcommand)).arg(subcommand);
    command
}
