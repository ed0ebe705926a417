//! Reads the machine's instruments, through `perf_event_open`. It changes nothing.
//!
//! For the daemon, a [`Sampler`] profiles the code of each [`Target`] during a window, and [`Energy`] reads RAPL.
//! For `stat`, [`Counters`] count events by the [`Description`] of this CPU, and the counts become a top-down
//! [`Analysis`]. [`CacheWatch`], [`Switches`] and [`Stores`] each serve one feature: the detector, the measure
//! of who runs beside whom, and `writes`.
#![deny(unsafe_code)]

mod background;
mod caches;
mod counters;
mod description;
mod domain;
mod energy;
mod group;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod kvm;
mod maps;
mod places;
#[cfg(target_arch = "x86_64")]
mod polling;
mod powercap;
mod rings;
mod sampler;
mod selftest;
mod stores;
mod stream;
mod switches;
mod topdown;
mod waiting;

pub use caches::CacheWatch;
pub use counters::{Counters, Counts};
pub use description::Description;
pub use domain::{Domain, EnergyError};
pub use energy::Energy;
pub use places::Taken;
pub use sampler::{Sampler, SamplerError, Scope, Target};
pub use selftest::{Verdict, self_test};
pub use stores::{StoreEvent, Stores};
pub use stream::Health;
pub use switches::Switches;
pub use topdown::perf_output::from_perf_output;
pub use topdown::{Analysis, Core, Focus, Share};
pub use waiting::spinning_runtime;
