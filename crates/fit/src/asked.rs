//! Tells a thread count that a program asks for from one that it only puts back.
//!
//! threadpoolctl, and so scikit-learn and joblib, read a BLAS's count, set their own for a while,
//! and then set what they read. What they read may have been our choice, so that last step asks for
//! nothing. Whenever the calls could mean either, the count stands.

/// What a program has done with one BLAS's getter and setter. A thread is named by any number that
/// no other has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Asked {
    /// The thread that last read the count while it was ours, or whose limit is in force.
    thread: usize,
    /// What that thread has read since it last set a count.
    read: Option<i32>,
    /// What it read before its outermost limit. With none, the program's count stands for good.
    ours: Option<i32>,
    /// How many limits it has set, and not yet lifted.
    depth: u32,
}

impl Asked {
    /// The program has done nothing yet.
    pub const NOTHING: Self = Self { thread: 0, read: None, ours: None, depth: 0 };

    /// Whether the present count is the program's own.
    pub fn stands(&self) -> bool {
        self.depth > 0
    }

    /// A thread has read this count.
    pub fn got(&mut self, thread: usize, count: i32) {
        if !self.stands() || thread == self.thread {
            (self.thread, self.read) = (thread, Some(count));
        }
    }

    /// A thread sets this count. One that it sets straight after a read is always a new limit.
    /// Unless it `may_put_back` the count, that stands even if it is the one that was read.
    pub fn set(&mut self, thread: usize, count: i32, may_put_back: bool) {
        let read = self.read.take();
        match self.depth {
            _ if thread != self.thread => (self.ours, self.depth) = (None, 1),
            0 => (self.ours, self.depth) = (read, 1),
            _ if read.is_some() => self.depth = self.depth.saturating_add(1),
            1 if may_put_back && self.ours == Some(count) => self.depth = 0,
            1 => {}
            _ => self.depth -= 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `g2` reads 2, and `s1` sets 1. Capitals are another thread's calls.
    fn stands_after(calls: &str, may_put_back: bool) -> bool {
        let mut asked = Asked::NOTHING;
        for call in calls.split_whitespace() {
            let count = call[1..].parse().unwrap();
            let thread = 1 + usize::from(call.starts_with(char::is_uppercase));
            match call.starts_with(['g', 'G']) {
                true => asked.got(thread, count),
                false => asked.set(thread, count, may_put_back),
            }
        }
        asked.stands()
    }

    #[test]
    fn a_count_stands_until_it_is_surely_undone() {
        for calls in [
            "s1",
            "g2 s2",
            "g1 s1 g1 s1",
            "g1 s1 g1 s1 s1",
            "g2 s1 s4",
            "g2 s1 s2 s2",
            "g2 s1 s2 s1 s2",
            "g2 s1 g1 s2 s1",
            "s2 g2 s1 s2",
            "g1 s2 g2 s1",
            "g1 s2 g2 s1 s2",
            "g1 G1 s1 S1",
            "g1 s1 G1 S1 s1",
        ] {
            assert!(stands_after(calls, true), "{calls}");
        }
        for calls in [
            "g2",
            "g2 s1 s2",
            "g1 s1 s1",
            "g1 s1 g1 s1 s1 s1",
            "g1 s2 g2 s1 s2 s1",
            "g2 s1 g1 s2 s1 s2",
            "g2 s1 s2 g1 s4 s1",
            "g2 s1 G1 s2 G2 S1 S2",
        ] {
            assert!(!stands_after(calls, true), "{calls}");
        }
        assert!(stands_after("g1 s2 s1", false));
    }
}
