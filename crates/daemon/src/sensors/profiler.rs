//! Keeps the sampler. Opening a stream can take tens of milliseconds, so for that the sampler is
//! lent to another thread, and the window begins without waiting for it.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, channel};

use api::protocol::Sampling;
use pmu::{Sampler, SamplerError, Scope, Taken, Target};
use types::GroupId;

use crate::blocking;

type Started = (Box<Sampler>, Result<(), SamplerError>);

pub struct Profiler {
    /// As of the end of the last measured window.
    pub status: Sampling,
    pub scope: Scope,
    /// Why some of that window's streams could not be opened.
    pub fault: Option<String>,
    /// How less is measured than could be.
    pub shortfall: Option<String>,
    /// One of these two holds the sampler.
    here: Option<Box<Sampler>>,
    lent: Option<Receiver<Started>>,
}

impl Profiler {
    pub fn new(sampler: Sampler) -> Self {
        let (event, counters) = (sampler.paced_by().into(), sampler.has_counters());
        let status = Sampling { event, counters, health: sampler.health() };
        let (scope, shortfall) = (sampler.scope(), sampler.shortfall());
        Self { status, scope, shortfall, fault: None, here: Some(sampler.into()), lent: None }
    }

    pub fn start(&mut self, targets: Vec<Target>) {
        // It may have come back too late for the window that it was lent for.
        self.finish();
        let Some(mut sampler) = self.here.take() else { return };
        let (is_ready, (sender, receiver)) = (sampler.is_ready(&targets), channel());
        let start = move || {
            let outcome = sampler.start(&targets);
            let _ = sender.send((sampler, outcome));
        };
        self.lent = Some(receiver);
        if is_ready { start() } else { drop(blocking::start(start)) }
    }

    /// The profiles since [`Self::start`]. `None` if the sampler is not back yet.
    pub fn finish(&mut self) -> Option<BTreeMap<GroupId, Taken>> {
        let (mut sampler, outcome) = self.lent.as_ref()?.try_recv().ok()?;
        let taken = sampler.finish();
        (self.status.health, self.fault) = (sampler.health(), outcome.err().map(|e| e.to_string()));
        self.shortfall = sampler.shortfall();
        (self.here, self.lent) = (Some(sampler), None);
        Some(taken)
    }
}
