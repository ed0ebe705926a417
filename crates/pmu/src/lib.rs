//! Reads the machine's instruments: samples and counters through `perf_event_open`, top-down
//! analysis of the counts, and RAPL energy. It changes nothing.
#![forbid(unsafe_code)]

mod caches;
mod counters;
mod description;
mod energy;
mod group;
mod maps;
mod places;
mod powercap;
mod sampler;
mod selftest;
mod stores;
mod stream;
mod switches;
mod topdown;

pub use caches::CacheWatch;
pub use counters::{Counters, Counts};
pub use description::Description;
pub use energy::{Domain, Energy, EnergyError};
pub use places::Taken;
pub use sampler::{Sampler, SamplerError, Scope, Target};
pub use selftest::{Verdict, self_test};
pub use stores::{StoreEvent, Stores};
pub use stream::Health;
pub use switches::Switches;
pub use topdown::{Analysis, Core, Focus, Share, from_perf_output};
