//! The runtimes that this process has loaded, and the sizing of their pools of threads.

pub mod blas;
pub mod controls;
mod first_read;
pub mod gomp;
pub mod loaded;
pub mod omp;
pub mod teller;
pub mod unseen;
pub mod workers;
