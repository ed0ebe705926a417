//! Recorded counts of cache events, as `calibrate --from` and the detector's replay read them.

use serde::Deserialize;
use types::CacheCounts;

const VERSION: u32 = 1;

/// The counts on one line.
#[derive(Deserialize)]
#[serde(try_from = "Line")]
pub struct Recorded(pub CacheCounts);

#[derive(Deserialize)]
struct Line {
    version: Option<u32>,
    #[serde(flatten)]
    counts: CacheCounts,
}

impl TryFrom<Line> for Recorded {
    type Error = String;

    fn try_from(line: Line) -> Result<Self, String> {
        match line.version.unwrap_or(VERSION) {
            VERSION => Ok(Self(line.counts)),
            other => Err(format!("it has version {other}, and this release reads {VERSION}")),
        }
    }
}
