//! Tells when the first thread works alone, and waits for the CPU that it has pinned itself to.
//!
//! Two programs that pin their teams alike have their first threads on the same CPU. While both read their
//! input, say, the other CPUs would be idle.

use super::usage::{LOOK_MICROS, Look, first_threads_times};
use crate::os::cpus::Cpus;
use crate::os::sys;
use crate::peers::limits::Limits;

/// A thread that waits for one part in so many of the time has a rival.
const WAITING: u64 = 4;
/// A thread that has been let go no longer meets its rival. So after this time it is pinned again, to see.
const LOOSE_MICROS: u64 = 40 * LOOK_MICROS;

#[derive(Default)]
pub struct Pinning {
    /// When its wait was last read, and what that was.
    waited: Option<(u64, u64)>,
    loose_until: u64,
}

impl Pinning {
    /// Whether the first thread is to have all of its team's CPUs.
    pub fn is_in_the_way(&mut self, look: &Look, limits: &Limits) -> bool {
        let before = self.waited.take();
        if look.team_has_run {
            self.loose_until = 0;
        } else if look.now >= self.loose_until && Cpus::of(sys::pid()) != limits.cpus {
            self.waited = first_threads_times().map(|[_, waited, _]| (look.now, waited));
            if let Some(((then, old), (now, new))) = before.zip(self.waited)
                && new.saturating_sub(old) * WAITING > now - then
            {
                self.loose_until = now + LOOSE_MICROS;
            }
        }
        look.now < self.loose_until
    }
}
