//! Gangs that nobody registered. Every search is kept to the test's own processes, by a job or by `--below`.

mod auto;
mod caution;
mod crashes;
mod inside;
pub mod support;
