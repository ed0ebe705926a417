//! The daemon as a systemd service: the journal, readiness and the watchdog. Outside one, the log
//! goes to stderr and the rest does nothing.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// systemd names the journal's stream by device and inode, since a child may have another stderr.
fn stderr_is_the_journal() -> bool {
    let stream =
        std::fs::metadata("/proc/self/fd/2").map(|file| format!("{}:{}", file.dev(), file.ino()));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

pub fn start_logging() {
    let journal = stderr_is_the_journal().then(tracing_journald::layer).and_then(Result::ok);
    let stderr = journal.is_none().then(|| {
        let layer = tracing_subscriber::fmt::layer();
        layer.with_writer(std::io::stderr).with_target(false).log_internal_errors(false)
    });
    let priorities = PriorityMappings { info: Priority::Informational, ..PriorityMappings::new() };
    let journal = journal.map(|layer| layer.with_priority_mappings(priorities));
    tracing_subscriber::registry().with(LevelFilter::INFO).with(journal).with(stderr).init();
}

pub struct Service {
    /// A daemon started on demand may have the variables of whatever service ran its client.
    pub managed: bool,
    watchdog: Option<Duration>,
    fed: Instant,
}

impl Service {
    pub fn new(on_demand: bool) -> Self {
        let managed = !on_demand && std::env::var_os("NOTIFY_SOCKET").is_some();
        Self { managed, watchdog: sd_notify::watchdog_enabled(), fed: Instant::now() }
    }

    pub fn tell(&self, state: NotifyState) {
        if self.managed
            && let Err(error) = sd_notify::notify(&[state])
        {
            tracing::warn!("cannot notify systemd: {error}");
        }
    }

    /// When the watchdog is next to be fed.
    pub fn due(&self) -> Option<Instant> {
        self.watchdog.filter(|_| self.managed).map(|limit| self.fed + limit / 3)
    }

    pub fn feed(&mut self) {
        self.tell(NotifyState::Watchdog);
        self.fed = Instant::now();
    }
}
