//! Everything that takes measurements. [`Sensors`] has those of the whole machine, and each group has its own.

pub mod detection;
pub mod http;
pub mod instruments;
pub mod latency;
pub mod monitor;
pub mod neighbours;
pub mod policies;
pub mod profiler;
pub mod progress;
pub mod rights;
pub mod scrape;

use tokio::sync::mpsc;
use types::Topology;

use detection::DetectorFeed;
use instruments::Instruments;
use latency::LatencyReading;
use neighbours::Neighbours;
use policies::PolicyReader;

pub struct Sensors {
    pub instruments: Instruments,
    /// As the scheduler was last told.
    pub topology: Topology,
    pub policies: PolicyReader,
    pub detector: Option<DetectorFeed>,
    /// `None` if they are not asked for, and an error if they cannot be measured.
    pub neighbours: Option<Result<Neighbours, String>>,
    /// Where the services' latencies are sent.
    pub latencies: mpsc::Sender<LatencyReading>,
}
