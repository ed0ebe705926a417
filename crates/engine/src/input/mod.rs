//! What goes into the engine: settings, registrations and events.

pub(crate) mod check;
pub(crate) mod event;
pub(crate) mod protection;
pub(crate) mod settings;
pub(crate) mod spec;
pub(crate) mod tuning;
pub(crate) mod turn;
