//! The undo log, which lets every change be undone after a crash.

pub(crate) mod knobs;
pub(crate) mod lock;
pub(crate) mod log;
pub(crate) mod restore;
