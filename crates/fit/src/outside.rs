//! Measures how much of some CPUs, or of a quota, other processes use.

/// The kernel counts idle time in steps of 10 ms, so a shorter window would be mostly noise.
const WINDOW_MICROS: u64 = 100_000;

/// Turns readings of others' CPU time into their lasting use.
#[derive(Debug, Default)]
pub struct Gauge {
    /// The time of the last reading, and its value.
    last: Option<(u64, i64)>,
    windows: [u32; 2],
    readings: usize,
}

impl Gauge {
    /// Whether it is time for a reading.
    pub fn is_due(&self, now: u64) -> bool {
        self.last.is_none_or(|(then, _)| now >= then + WINDOW_MICROS)
    }

    /// Takes a reading of others' CPU time in microseconds, counted from any origin.
    pub fn take(&mut self, now: u64, reading: i64) {
        self.readings += 1;
        if let Some((then, before)) = self.last.replace((now, reading)) {
            let used = (reading - before).max(0) as u64 * 1000 / now.saturating_sub(then).max(1);
            self.windows = [self.windows[1], used as u32];
        }
    }

    /// Whether it has had readings enough to show a load.
    pub fn is_ready(&self) -> bool {
        self.readings > self.windows.len()
    }

    /// In thousandths of a CPU. It is the lower of the last two windows, since a BLAS call keeps the
    /// width that it began with, and a passing load should not slow a long one.
    pub fn used(&self) -> u32 {
        self.windows[0].min(self.windows[1])
    }

    /// The same for a load that was there before the first reading. Its first window is enough.
    pub fn used_all_along(&self) -> u32 {
        if self.is_ready() { self.used() } else { self.windows[1] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_counts_once_it_has_lasted_and_no_longer_once_it_ends() {
        let (mut gauge, mut total) = (Gauge::default(), -5);
        let seen = (0..).zip([0, 100, 0, 100, 150, 0]).map(|(window, millis)| {
            total += millis * 1000;
            gauge.take(window * WINDOW_MICROS, total);
            gauge.used()
        });
        assert_eq!(seen.collect::<Vec<_>>(), [0, 0, 0, 0, 1000, 0]);
    }

    #[test]
    fn load_that_was_there_all_along_counts_after_one_window() {
        let mut gauge = Gauge::default();
        let seen = (0..).zip([0, 100_000, 100_000]).map(|(window, total)| {
            gauge.take(window * WINDOW_MICROS, total);
            gauge.used_all_along()
        });
        assert_eq!(seen.collect::<Vec<_>>(), [0, 1000, 0]);
    }
}
