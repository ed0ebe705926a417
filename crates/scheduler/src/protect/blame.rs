//! Tells the misses that batch work caused from those that it did not. Only the first kind is
//! worth taking CPU time from batch work for.

use std::time::Duration;

use types::Strain;

use crate::input::protection::Protection;

/// Misses that go on for this many slow loops are answered, whatever their cause seems to be.
const PATIENT_FOR: u32 = 2;
/// The first reading of a test may cover time from before the pause, so there are two.
const TEST_READINGS: u32 = 2;
/// The weight of one good reading in what is usual.
const LEARNING: f64 = 0.1;

/// One reading, and what went with it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Miss {
    pub missed: bool,
    pub strain: Option<Strain>,
    /// The part of the requests that must be late for a reading to miss.
    pub tail: f64,
    /// Whether any batch work is using CPU time.
    pub contested: bool,
    /// Whether all of that work is paused.
    pub hushed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cause {
    /// The reading stands, for better or worse.
    Counts,
    /// It says nothing about batch work.
    Excused,
    /// The misses ended when batch work was paused.
    Cured,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum CauseTest {
    #[default]
    None,
    /// One miss has had no explanation.
    Open,
    /// Batch work is paused, for this many more readings.
    Testing(u32),
    /// The service missed without it too.
    Cleared,
}

#[derive(Debug, Default)]
pub(crate) struct Attribution {
    /// In readings that met the target: the wait per second run, and the CPUs lost.
    usual: Option<(f64, f64)>,
    missing_since: Option<Duration>,
    inquiry: CauseTest,
    /// Until then, the last test stands against batch work.
    guilty_until: Duration,
}

impl Attribution {
    /// Whether batch work is to be paused for a test.
    pub fn tests(&self) -> bool {
        matches!(self.inquiry, CauseTest::Testing(_))
    }

    pub fn close(&mut self) {
        (self.missing_since, self.inquiry) = Default::default();
    }

    /// Whether the service waited for a CPU enough to cause a miss, and whether the time that went to no
    /// group accounts for that. Requests come all the time, so it takes about `tail` of the span.
    fn evidence(&self, strain: Strain, tail: f64) -> (bool, bool) {
        let (wait, loss) = self.usual.unwrap_or_default();
        let span = strain.span.as_secs_f64();
        let waited = strain.waited.as_secs_f64() - wait * strain.ran.as_secs_f64();
        let lost = strain.lost.as_secs_f64() - loss * span;
        (waited > tail * span / 2.0, lost > (tail * span).max(waited / 2.0))
    }

    fn learn(&mut self, strain: Strain) {
        if strain.ran.is_zero() || strain.span.is_zero() {
            return;
        }
        let now =
            (strain.waited.div_duration_f64(strain.ran), strain.lost.div_duration_f64(strain.span));
        let (wait, loss) = self.usual.unwrap_or(now);
        self.usual = Some((wait + LEARNING * (now.0 - wait), loss + LEARNING * (now.1 - loss)));
    }

    pub fn weigh(&mut self, now: Duration, case: Miss, settings: &Protection) -> Cause {
        let Some(strain) = case.strain else {
            self.close();
            return Cause::Counts;
        };
        let (waited, explained) = self.evidence(strain, case.tail);
        // Cores that are exclusive keep unregistered work away too.
        let explained = explained && !(waited && settings.exclusive);
        let patience = settings.slow_loop * PATIENT_FOR;
        if !case.missed {
            let was_cured = self.tests();
            self.close();
            if was_cured {
                self.guilty_until = now + patience;
                return Cause::Cured;
            }
            self.learn(strain);
            return Cause::Counts;
        }
        let has_lasted = now > *self.missing_since.get_or_insert(now) + patience;
        let (inquiry, verdict) = match self.inquiry {
            _ if has_lasted => (CauseTest::Cleared, Cause::Counts),
            // Work that cannot be paused cannot be cleared.
            CauseTest::Testing(_) if !case.hushed => {
                self.guilty_until = now + patience;
                (CauseTest::None, Cause::Counts)
            }
            CauseTest::Testing(1) | CauseTest::Cleared => (CauseTest::Cleared, Cause::Excused),
            CauseTest::Testing(left) => (CauseTest::Testing(left - 1), Cause::Excused),
            // With no batch work, protection costs nothing.
            inquiry if !case.contested => (inquiry, Cause::Counts),
            inquiry if explained => (inquiry, Cause::Excused),
            inquiry if waited || now < self.guilty_until => (inquiry, Cause::Counts),
            CauseTest::None => (CauseTest::Open, Cause::Excused),
            CauseTest::Open => (CauseTest::Testing(TEST_READINGS), Cause::Excused),
        };
        self.inquiry = inquiry;
        verdict
    }
}
