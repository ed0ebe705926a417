//! Reads the machine's instruments: instruction-pointer samples through `perf_event_open`, and
//! RAPL energy. It changes nothing.
#![forbid(unsafe_code)]

mod energy;
mod maps;
mod powercap;
mod sampler;

pub use energy::{Energy, EnergyError};
pub use sampler::{Sampler, SamplerError, Scope, Target};
