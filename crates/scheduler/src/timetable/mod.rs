//! Turns in time: the timetable, the dispatcher that runs it, and the arbiter of pauses.

pub(crate) mod arbiter;
pub(crate) mod dispatcher;
pub(crate) mod table;
pub(crate) mod tenants;
pub(crate) mod turns;
