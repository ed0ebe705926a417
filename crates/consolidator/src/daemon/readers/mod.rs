//! Everything that takes measurements.

pub mod detection;
pub mod instruments;
pub mod latency;
pub mod monitor;
pub mod neighbours;
pub mod policies;
pub mod profiler;
pub mod progress;
pub mod rights;
pub mod scrape;
