//! What a standard library would give: system calls, files, a lock, and the loader's objects.

pub mod cpus;
pub mod elf;
pub mod environment;
pub mod executable;
pub mod file;
#[cfg(shared_object)]
mod freestanding;
pub mod libc;
pub mod lock;
pub mod redirect;
pub mod sys;
