//! Where this program finds the kernel's files, and itself.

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

/// What the helper that a subcommand starts is called. Those that keep jobs safe have names of their
/// own, so that `pkill consolidator` and `kill $(pidof consolidator)` spare them.
pub fn process_name(subcommand: &str) -> &'static str {
    match subcommand {
        "guardian" => "cons-guardian",
        "keeper" => "cons-keeper",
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
