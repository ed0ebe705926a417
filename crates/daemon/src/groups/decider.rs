//! The scheduler with a clock, and the trace of all that it is told.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use api::formats::trace::{Recorder, Step};
use scheduler::{Event, Scheduler, Settings};
use types::{Machine, Plan};

pub struct Decider {
    scheduler: Scheduler,
    epoch: Instant,
    pub recorder: Option<Recorder>,
}

impl Decider {
    pub fn new(settings: &Settings, machine: &Machine, trace: Option<(&Path, File)>) -> Self {
        let record = |(path, file)| Recorder::start(path, file, settings.clone(), machine.clone());
        let scheduler = Scheduler::new(settings.clone(), machine.clone());
        Self { scheduler, epoch: Instant::now(), recorder: trace.map(record) }
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub fn plan(&self) -> &Plan {
        self.scheduler.plan()
    }

    pub fn is_off(&self) -> bool {
        self.scheduler.phase() == scheduler::report::Phase::Off
    }

    /// When the present window ends.
    pub fn due(&self) -> Instant {
        self.epoch + self.plan().until
    }

    pub fn tell(&mut self, event: Event) {
        let at = self.epoch.elapsed();
        let copy = self.recorder.as_ref().map(|_| event.clone());
        let plan = self.scheduler.step(at, event);
        if let Some((recorder, event)) = self.recorder.as_mut().zip(copy) {
            recorder.write(&Step { at, event, plan: plan.clone() });
        }
    }
}
