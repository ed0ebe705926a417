//! The variables that have the library calm a command, or fit it too.

use std::env::var_os;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use api::base::runtime;
use fit::settings::{self, ALIAS, LIBRARY, Mode, is_library, preloads};

use super::budget::{self, Variables};
use super::{library, seccomp};

const ASAN_ACCEPTS_PRELOADS: &str = "verify_asan_link_order=0";

pub fn ledger_path() -> PathBuf {
    runtime::dir().join(fit::ledger::FILE)
}

fn ledger() -> anyhow::Result<PathBuf> {
    runtime::create(&runtime::dir())?;
    File::options().append(true).create(true).mode(0o600).open(ledger_path())?;
    Ok(ledger_path())
}

/// Ours comes last, since a sanitiser that the user preloads must be first.
fn preload_list(ours: OsString) -> OsString {
    let before = var_os("LD_PRELOAD").unwrap_or_default();
    let theirs =
        preloads(before.as_bytes()).filter(|entry| !entry.is_empty() && !is_library(entry));
    OsString::from_vec(theirs.chain([ours.as_bytes()]).collect::<Vec<_>>().join(&b':'))
}

/// Ours comes first, and holds nothing but the library.
fn search_path(ours: &Path) -> OsString {
    let (ours, before) =
        (ours.as_os_str().as_bytes(), var_os("LD_LIBRARY_PATH").unwrap_or_default());
    let theirs = before.as_bytes().split(|byte| *byte == b':');
    let theirs = theirs.filter(|entry| !before.is_empty() && *entry != ours);
    OsString::from_vec([ours].into_iter().chain(theirs).collect::<Vec<_>>().join(&b':'))
}

/// The directory that holds the library for each platform.
pub fn library_dir(variables: &Variables) -> Option<&OsStr> {
    let entry = preloads(variables.get("LD_PRELOAD")?.as_bytes()).last()?;
    Some(Path::new(OsStr::from_bytes(entry)).parent()?.parent()?.as_os_str())
}

/// The user's own options come last, and so win.
fn asan_options() -> OsString {
    let theirs = var_os("ASAN_OPTIONS").unwrap_or_default();
    if theirs.as_bytes().starts_with(ASAN_ACCEPTS_PRELOADS.as_bytes()) {
        return theirs;
    }
    let parts = [ASAN_ACCEPTS_PRELOADS.as_bytes(), theirs.as_bytes()];
    OsString::from_vec(parts[..1 + usize::from(!theirs.is_empty())].join(&b':'))
}

/// What the variables are for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose<'a> {
    /// A command that starts now.
    Command,
    /// A job of the daemon that has this directory. Unless it `calms`, waits are left as they are.
    Job { daemon: &'a Path, calms: bool },
    /// To be kept, and perhaps used when the library has gone, or on another machine.
    Saved,
}

/// No thread count of OpenMP or a BLAS is among these. Programs take one as the user's own choice,
/// and GROMACS refuses to start if it disagrees with its flags.
pub fn variables(mode: Mode, purpose: Purpose) -> anyhow::Result<Variables> {
    let filters = seccomp::check()?;
    let (dir, is_saved) = (library::install()?, purpose == Purpose::Saved);
    let mut variables = Variables::from([
        (
            "LD_PRELOAD",
            preload_list(if is_saved { ALIAS.into() } else { dir.join(LIBRARY).into() }),
        ),
        ("ASAN_OPTIONS", asan_options()),
        (settings::FILTERS, format!("{filters:03}").into()),
        (
            settings::MODE,
            match mode {
                Mode::Calm => "calm".into(),
                Mode::Follow => "follow".into(),
                Mode::Steady => "steady".into(),
                Mode::Threads(threads) => threads.to_string().into(),
            },
        ),
    ]);
    variables.extend(is_saved.then(|| ("LD_LIBRARY_PATH", search_path(&dir))));
    let (daemon, calms) = match purpose {
        Purpose::Job { daemon, calms } => (daemon.into(), calms),
        _ => (runtime::shared_dir(), true),
    };
    variables.insert(settings::LEASES, daemon.join(fit::lease::FILE).into());
    let fits = mode != Mode::Calm;
    // Without a ledger, fitted processes still make room for each other, as for any other load.
    variables
        .extend(fits.then(ledger).and_then(Result::ok).map(|path| (settings::LEDGER, path.into())));
    if matches!(mode, Mode::Follow | Mode::Steady) && !is_saved {
        variables.extend(budget::for_quota());
    }
    let (timeout, short) = settings::OPENBLAS_TIMEOUT;
    let calms = calms && var_os(settings::CALM).is_none_or(|value| value != "off");
    let throttles = calms && var_os(settings::MPICH_THROTTLE).is_none();
    let defaults = [
        (settings::CALM, (!calms).then(|| "off".into())),
        (settings::MPICH_THROTTLE, throttles.then(|| settings::OUR_YES.into())),
        (
            "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT",
            throttles.then(|| settings::MPICH_POLLS.to_string()),
        ),
        (timeout, fits.then(|| short.into())),
    ];
    let unset = defaults.into_iter().filter(|(name, _)| var_os(name).is_none());
    variables.extend(unset.filter_map(|(name, value)| Some((name, value?.into()))));
    Ok(variables)
}
