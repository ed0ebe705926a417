//! What goes into the scheduler: settings, registrations and events.

pub(crate) mod event;
pub(crate) mod protection;
pub(crate) mod settings;
pub(crate) mod spec;
pub(crate) mod tuning;
pub(crate) mod turn;

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

/// A setting that cannot be used. The message names its key.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct SettingError(pub(crate) &'static str, pub(crate) String);

impl SettingError {
    /// The key of the setting.
    pub fn key(&self) -> &'static str {
        self.0
    }
}

pub(crate) const PAUSE_LIMITS: RangeInclusive<Duration> =
    Duration::from_millis(50)..=Duration::from_secs(600);
pub(crate) fn within<T: PartialOrd + Debug>(
    key: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), SettingError> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(SettingError(key, format!("{key} is {value:?}; give a value from {least:?} to {most:?}")))
}
