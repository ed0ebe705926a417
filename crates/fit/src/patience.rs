//! Keeps a BLAS narrow for a while after other jobs have made room.
//!
//! The daemon pauses other jobs to measure each one alone. If a BLAS widened at once, it would always
//! look as wide as the machine, and the daemon would never try it beside another narrow job.

use crate::story::Width;

/// Longer than the daemon takes to measure a job alone, at 25 ms a look.
const LOOKS: u32 = 32;

/// The width that is being kept, and for how many looks there has been more room.
#[derive(Debug, Default)]
pub struct Patience(Option<(Width, u32)>);

impl Patience {
    /// The width to use when there is this much `room`. If the process has just been crowded by
    /// something that the daemon cannot pause, there is nothing to wait for.
    pub fn width(&mut self, room: Width, left_to_turns: bool) -> Width {
        self.0 = match self.0 {
            _ if !left_to_turns => None,
            Some((kept, looks)) if kept.threads < room.threads && looks < LOOKS => {
                Some((kept, looks + 1))
            }
            _ => Some((room, 0)),
        };
        self.0.map_or(room, |(kept, _)| kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::story::Reason;

    #[test]
    fn it_narrows_at_once_and_widens_when_the_room_has_lasted() {
        let mut patience = Patience::default();
        let mut look = |threads, turns| {
            patience.width(Width { threads, reason: Reason::Peers }, turns).threads
        };
        assert_eq!([look(4, true), look(1, true)], [4, 1]);
        assert!((0..LOOKS).all(|_| look(4, true) == 1));
        assert_eq!([look(4, true), look(1, false), look(4, true)], [4, 1, 4]);
    }
}
