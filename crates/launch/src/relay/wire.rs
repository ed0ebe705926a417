//! What the relay is asked, and what it answers.
//!
//! A request is one packet of JSON on a socket that all askers share. Its first descriptor is a pipe for
//! the answer, which is whole when that pipe closes.

use serde::{Deserialize, Serialize};

/// A tag is cut at this many bytes, so that a request is never longer than [`LONGEST_REQUEST`].
pub const LONGEST_TAG: usize = 8 * 1024;
pub const LONGEST_REQUEST: usize = 64 * 1024;
/// The answer's pipe, and a pipe and a log for each of two streams.
pub const MOST_DESCRIPTORS: usize = 5;

/// One of the launcher's own streams.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Sink {
    Stdout,
    Stderr,
}

/// Where one stream of a job goes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Route {
    pub sink: Sink,
    /// Begins each line.
    pub tag: Option<String>,
    /// A line is held back until it is complete.
    pub whole_lines: bool,
    /// Its job's place in the list, if output is kept in that order.
    pub place: Option<usize>,
}

/// A job is named by its `owner`, the process that started it.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Each route comes with the pipe to read, and with `logs`, the file to copy it to. The answer is an
    /// errno, or zero.
    Open { owner: i32, routes: Vec<Route>, logs: bool },
    /// The job has ended. Each sink answers with its [`Faults`], once all that the job wrote is carried.
    Drain { owner: i32 },
    /// The jobs before this place in the list have ended. A fault in showing their output counts as the owner's.
    Advance { owner: i32, front: usize },
}

/// The first errno with which a job's output could not be logged, and could not be shown.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Faults {
    pub log: Option<i32>,
    pub sink: Option<i32>,
}

impl Faults {
    pub fn or(self, other: Self) -> Self {
        Self { log: self.log.or(other.log), sink: self.sink.or(other.sink) }
    }

    /// Whether whoever read the output has gone.
    pub fn has_lost_reader(self) -> bool {
        matches!(self.sink, Some(libc::EPIPE | libc::ECONNRESET))
    }
}
