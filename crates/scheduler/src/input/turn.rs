//! Turns on the wall clock, which let daemons that never talk switch a job's parts together.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A place in a cycle of turns, which is written `2/3` for the second of three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Turn {
    index: u32,
    of: u32,
}

impl Turn {
    /// How long a turn lasts. It is no setting, since every node must have the same.
    pub const LENGTH: Duration = Duration::from_millis(200);
    /// The most turns in a cycle.
    pub const MOST: u32 = 16;

    /// `index` is counted from 1. `None` if there can be no such turn.
    pub fn new(index: u32, of: u32) -> Option<Self> {
        ((1..=of).contains(&index) && of <= Self::MOST).then_some(Self { index, of })
    }

    /// How many turns after number `tick`, counted from the Unix epoch, this one next comes.
    pub(crate) fn wait(self, tick: u64) -> u64 {
        let of = u64::from(self.of);
        (u64::from(self.index - 1) + of - tick % of) % of
    }

    /// The order in which groups fill a turn that is not theirs. It moves on by one with each cycle.
    pub(crate) fn precedence(self, tick: u64) -> u64 {
        self.wait(tick / u64::from(self.of))
    }
}

impl FromStr for Turn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let turn = |(index, of): (&str, &str)| Self::new(index.parse().ok()?, of.parse().ok()?);
        text.split_once('/').and_then(turn).ok_or_else(|| {
            format!("a turn is I/N, such as 1/2, with I from 1 to N, and N at most {}", Self::MOST)
        })
    }
}

impl fmt::Display for Turn {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.index, self.of)
    }
}

impl TryFrom<String> for Turn {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Turn> for String {
    fn from(turn: Turn) -> Self {
        turn.to_string()
    }
}

/// A reading of the wall clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Clock {
    /// The time since the Unix epoch.
    pub wall: Duration,
    /// How far apart two such clocks may be. `None` if it is not synchronised.
    pub skew: Option<Duration>,
}

impl Clock {
    /// With more skew than this, the parts of a job would spend much of a turn waiting for each other.
    pub const MOST_SKEW: Duration = Duration::from_millis(50);
}
