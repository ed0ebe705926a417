//! The library that `fit`, `run` and `exec` preload into every program of a command.
//!
//! `hooks` stand in front of a few functions of the C library, and so notice when a runtime is loaded or starts
//! threads. Each becomes a `Loaded` in `pools`, where `Controls` sizes them and sets how they wait. `watcher` is the
//! one thread that we add. Its `LoadFollower` measures the process, learns of other load from the `Ledger` and the
//! `Limits` in `peers`, and gives `Controls` the width that there is room for. The Python package
//! loads the library into a process that is running already, and calls `hooks::attach`.
//!
//! The library runs inside programs that know nothing of it, often before their own start-up code.
//! So it has no heap and no thread-local data, links to no other library, makes its own system
//! calls, and prints nothing. Until a runtime is loaded it makes no system call of its own, but for one before
//! an `exec`, and a look at its own CPUs when a program with a budget counts or sets them. When something fails, it leaves the program as it would have been.

#![no_std]
#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

mod hooks;
mod os;
mod peers;
mod pools;
mod watcher;
