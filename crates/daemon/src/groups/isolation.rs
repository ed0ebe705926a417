//! Keeps the record of whether secure groups have been kept apart: a mark in the runtime directory
//! for whoever comes after this daemon, and the first sign that they have not been.

use std::path::{Path, PathBuf};

use api::base::runtime;
use host::Handovers;
use scheduler::{GroupSpec, Secure};

pub struct Isolation {
    dir: PathBuf,
    /// What the mark says, if that is known.
    marked: Option<String>,
    /// How isolation was lost, until the operator says `on`.
    pub lost: Option<String>,
    /// The host's counts, when they were last looked at.
    seen: Handovers,
}

impl Isolation {
    pub fn open(dir: &Path) -> Self {
        let lost = runtime::lost_isolation(dir).inspect(|loss| tracing::error!("{loss}"));
        Self { dir: dir.into(), marked: None, lost, seen: Handovers::default() }
    }

    /// Keeps the names of the secure groups among these in the mark.
    pub fn mark<'a>(&mut self, specs: impl Iterator<Item = &'a GroupSpec>) {
        let secure = specs.filter(|spec| spec.secure != Secure::Off);
        let names = secure.map(|spec| spec.name.as_str()).collect::<Vec<_>>().join(", ");
        if self.marked.as_ref() != Some(&names) {
            self.marked = runtime::mark_isolation(&self.dir, &names).ok().map(|()| names);
        }
    }

    /// Logs and remembers the first loss. While there is a secure group, `find_cause` is asked for
    /// one, and is given the host's counts as of the last call.
    pub fn watch(
        &mut self,
        now: &Handovers,
        find_cause: impl FnOnce(&Handovers) -> Option<String>,
    ) {
        let before = std::mem::replace(&mut self.seen, now.clone());
        if self.lost.is_none() && self.marked.as_ref().is_some_and(|names| !names.is_empty()) {
            self.lost = find_cause(&before).map(|cause| format!("isolation was lost: {cause}"));
            self.lost.iter().for_each(|loss| tracing::error!("{loss}"));
        }
    }
}
