//! All that the daemon and its clients have in common: what they say to each other, and the files that they read
//! and write.
//!
//! A `Client` in [`client`] finds a daemon or starts one, and sends it a `Request` of the [`protocol`]. The answer
//! to `status` is a `Report`, which `client::render` turns into text. [`config`] has the daemon's `Config` and a
//! user's own preferences. [`formats`] has the files that we write, each with its version. [`base`] is what every
//! command needs: errors for bad input, output, signals and paths.
#![allow(missing_docs, reason = "only this workspace uses it, and plain names need no comment")]

pub mod base;
pub mod client;
pub mod config;
pub mod formats;
pub mod protocol;
