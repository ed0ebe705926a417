//! How the API server is asked, so that a watch which has died says so.
//!
//! Left to itself, the client waits for ever for a page of a list. It takes a silent watch for a live one for five
//! minutes, and then begins another with no error. It also hides an overloaded server behind retries.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use api::base::bad;
use kube::runtime::watcher;

/// The server ends each watch after this time, so a longer silence is a fault. The client's own limit is 5 s more.
const WATCH_SECONDS: u32 = 20;
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 4);

pub async fn client() -> anyhow::Result<kube::Client> {
    let lost = |error: &dyn std::fmt::Display| bad(format!("cannot find the API server: {error}"));
    let mut config = kube::Config::infer().await.map_err(|error| lost(&error))?;
    (config.read_timeout, config.default_retry) = (Some(SILENCE), false);
    kube::Client::try_from(config).map_err(|error| lost(&error))
}

/// For the pods that a field selector chooses.
pub fn config(fields: &str) -> watcher::Config {
    watcher::Config::default().fields(fields).timeout(WATCH_SECONDS)
}

/// From one to two times this long, so that the nodes do not all ask again at once.
pub fn about(least: Duration) -> Duration {
    least.mul_f64(1.0 + RandomState::new().hash_one(()) as f64 / u64::MAX as f64)
}
