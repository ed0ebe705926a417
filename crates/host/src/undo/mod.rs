//! The undo log, which lets every change be undone after a crash.

pub(crate) mod lock;
pub(crate) mod log;
pub(crate) mod logged;
pub(crate) mod restore;
pub(crate) mod settings;
