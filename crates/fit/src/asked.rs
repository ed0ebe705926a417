//! Tells a thread count that a program asks for from one that it only puts back.
//!
//! threadpoolctl, and so scikit-learn and joblib, read a BLAS's count, set their own for a while,
//! and then set what they read. What they read may have been our choice, so that last step asks for
//! nothing.

/// What a program has done with one BLAS's getter and setter.
#[derive(Clone, Copy, Debug, Default)]
pub struct Asked {
    /// What it has read since it last set a count.
    read: Option<i32>,
    /// What it read before it set a count of its own, if until then the count was ours to choose.
    ours: Option<i32>,
    /// How many counts it has set since then, and not yet undone.
    depth: u32,
    stands: bool,
}

impl Asked {
    /// The program has done nothing yet.
    pub const NOTHING: Self = Self { read: None, depth: 0, ours: None, stands: false };

    /// Whether the present count is the program's own.
    pub fn stands(&self) -> bool {
        self.stands
    }

    /// The program has read this count.
    pub fn got(&mut self, count: i32) {
        self.read = Some(count);
    }

    /// The program sets this count.
    pub fn set(&mut self, count: i32) {
        let read = self.read.take();
        let is_ours = self.ours == Some(count);
        // A program may also read the count just to show it, and then put ours back.
        let undoes = read.is_none_or(|read| is_ours && read != count);
        match self.stands {
            false => (self.ours, self.depth) = (read.or(self.ours), 1),
            true if undoes => self.depth = self.depth.saturating_sub(1),
            true => self.depth = self.depth.saturating_add(1),
        }
        self.stands = !(self.depth == 0 && is_ours);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `g2` reads 2, and `s1` sets 1.
    fn stands_after(calls: &str) -> bool {
        let mut asked = Asked::NOTHING;
        for call in calls.split_whitespace() {
            let count = call[1..].parse().unwrap();
            if call.starts_with('g') { asked.got(count) } else { asked.set(count) }
        }
        asked.stands()
    }

    #[test]
    fn a_count_stands_until_it_is_undone() {
        for calls in [
            "s1",
            "g2 s2",
            "g1 s1 g1 s1",
            "g1 s1 g1 s1 s1",
            "g2 s1 s4",
            "g2 s1 s2 s2",
            "g2 s1 g1 s2 s1",
            "s2 g2 s1 s2",
        ] {
            assert!(stands_after(calls), "{calls}");
        }
        for calls in [
            "g2",
            "g2 s1 s2",
            "g1 s1 s1",
            "g1 s1 g1 s1 s1 s1",
            "g1 s2 g2 s1",
            "g2 s1 g1 s2 s1 s2",
            "g2 s1 s2 g1 s4 s1",
        ] {
            assert!(!stands_after(calls), "{calls}");
        }
    }
}
