//! The runtimes that this process has loaded, and the sizing of their pools of threads.

pub mod controls;
pub mod counting;
mod dense;
pub mod gomp;
pub mod handed;
pub mod imports;
pub mod loaded;
pub mod mkl;
pub mod mpi;
pub mod omp;
pub mod openblas;
pub mod pins;
pub mod placement;
pub mod reporter;
pub mod team;
pub mod torch;
pub mod unfitted;
pub mod unseen;
pub mod waits;
pub mod workers;
