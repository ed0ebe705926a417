//! The engine with a clock, and the trace of all that it is told.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use engine::{Engine, Event, Machine, Plan, Settings};

use crate::formats::trace::{Recorder, Step};

pub struct Decider {
    engine: Engine,
    epoch: Instant,
    pub recorder: Option<Recorder>,
}

impl Decider {
    pub fn new(settings: &Settings, machine: &Machine, trace: Option<(&Path, File)>) -> Self {
        let record = |(path, file)| Recorder::start(path, file, settings.clone(), machine.clone());
        let engine = Engine::new(settings.clone(), machine.clone());
        Self { engine, epoch: Instant::now(), recorder: trace.map(record) }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn plan(&self) -> &Plan {
        self.engine.plan()
    }

    pub fn is_off(&self) -> bool {
        self.engine.phase() == engine::report::Phase::Off
    }

    /// When the present window ends.
    pub fn due(&self) -> Instant {
        self.epoch + self.plan().until
    }

    pub fn tell(&mut self, event: Event) {
        let at = self.epoch.elapsed();
        let copy = self.recorder.as_ref().map(|_| event.clone());
        let plan = self.engine.step(at, event);
        if let Some((recorder, event)) = self.recorder.as_mut().zip(copy) {
            recorder.write(&Step { at, event, plan: plan.clone() });
        }
    }
}
