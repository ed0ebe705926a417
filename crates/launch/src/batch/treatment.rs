//! What was done to each job of a batch, in plain words.

use std::collections::BTreeMap;

use api::protocol::Report;
use scheduler::report::Treatment;

/// By the name of a job's group.
#[derive(Default)]
pub struct Treatments {
    jobs: BTreeMap<String, Treatment>,
    pub fits: bool,
    /// Some job had to wait for room before it started.
    pub held_back: bool,
}

impl Treatments {
    pub fn add(&mut self, name: &str, new: Treatment) {
        if new != Treatment::default() {
            let known = self.jobs.entry(name.into()).or_default();
            *known = Treatment {
                paused_s: known.paused_s.max(new.paused_s),
                calmed: known.calmed || new.calmed,
            };
        }
    }

    /// The daemon's own account comes at the end, but has only the latest jobs of a long batch.
    pub fn observe(&mut self, report: &Report, is_ours: impl Fn(&str) -> bool) {
        for group in
            report.status.groups.iter().map(|group| &group.status).filter(|it| is_ours(&it.name))
        {
            self.add(&group.name, Treatment { paused_s: group.paused_s, calmed: group.calm });
        }
    }

    pub fn of(&self, name: &str) -> Option<String> {
        let Treatment { paused_s, calmed } = self.jobs.get(name)?;
        let paused =
            (*paused_s > 0.0).then(|| format!("waited {:.1} s for others", paused_s.max(0.1)));
        Some(Vec::from_iter(paused.into_iter().chain(calmed.then(|| "calmed".into()))).join(", "))
    }

    /// For the batch as a whole.
    pub fn text(&self) -> String {
        let any = |has: fn(&Treatment) -> bool| self.jobs.values().any(has);
        let sentences = [
            (self.fits, "The jobs ran under `fit`."),
            (self.held_back, "Some jobs were started only when there was room."),
            (any(|job| job.calmed), "Calmed jobs gave up their CPUs instead of spinning on them."),
            (any(|job| job.paused_s > 0.0), "Some jobs were held back while others had the CPUs."),
            (self.jobs.is_empty(), "No running job was made to wait."),
            (!self.jobs.is_empty(), "`consolidator explain` says why."),
        ];
        Vec::from_iter(sentences.into_iter().filter_map(|(holds, text)| holds.then_some(text)))
            .join(" ")
    }
}
