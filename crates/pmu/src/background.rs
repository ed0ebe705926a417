//! Reads on another thread what may take any length of time, such as a file on a slow disk, or the mappings
//! of a process that holds their lock and has no CPU.

use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

/// At most one thread is out at a time.
pub(crate) struct Background<T>(Option<Receiver<T>>);

impl<T: Send + 'static> Background<T> {
    pub const NEW: Self = Self(None);

    /// The answers that have come late.
    pub fn late(&mut self) -> Vec<T> {
        let mut late = Vec::new();
        while let Some(answer) = self.0.as_ref().map(Receiver::try_recv) {
            match answer {
                Ok(answer) => late.push(answer),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => self.0 = None,
            }
        }
        late
    }

    /// Works out these `answers`, and returns those that come within `patience`. There are none while an
    /// earlier thread is out, or if no thread can be had.
    pub fn ask(
        &mut self,
        patience: Duration,
        mut answers: impl Iterator<Item = T> + Send + 'static,
    ) -> Vec<T> {
        if self.0.is_some() {
            return Vec::new();
        }
        let ((sender, receiver), due) = (channel(), Instant::now() + patience);
        let work = move || answers.try_for_each(|answer| sender.send(answer));
        let _ = std::thread::Builder::new().name("cons-code".into()).spawn(work);
        let receiver = self.0.insert(receiver);
        let left = || due.saturating_duration_since(Instant::now());
        std::iter::from_fn(|| receiver.recv_timeout(left()).ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_hangs_holds_up_nobody_and_its_answer_comes_later() {
        let (mut background, (release, held)) = (Background::NEW, channel());
        assert_eq!(background.ask(Duration::from_millis(1), held.into_iter()), [0; 0]);
        assert_eq!(background.late(), [0; 0]);
        assert_eq!(background.ask(Duration::from_secs(60), 1..2), [0; 0]);
        release.send(7).unwrap();
        drop(release);
        let mut late = Vec::new();
        while background.0.is_some() {
            late.extend(background.late());
        }
        assert_eq!(late, [7]);
        assert_eq!(background.ask(Duration::from_secs(60), 1..3), [1, 2]);
    }
}
