//! What has been learnt about programs, so that their next groups start with the right plan.

use crate::input::event::ProgramRecord;
use crate::input::tuning::alike;

/// The most that are kept for one user, so that none can crowd out another's.
const MOST_EACH: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct ProgramHistory {
    /// Oldest first.
    pub all: Vec<ProgramRecord>,
    is_on: bool,
}

impl ProgramHistory {
    pub fn recall(&mut self, programs: Vec<ProgramRecord>) {
        self.is_on = true;
        programs.into_iter().for_each(|record| self.add(record));
    }

    fn position(&self, user: u32, program: u64, cpus: f64) -> Option<usize> {
        let matches = |old: &ProgramRecord| {
            (old.user, old.program) == (user, program) && alike(old.cpus.0, cpus)
        };
        self.all.iter().rposition(matches)
    }

    pub fn find(&self, user: u32, program: u64, cpus: f64) -> Option<&ProgramRecord> {
        self.all.get(self.position(user, program, cpus)?)
    }

    /// Drops a record that a program shares well. Its groups may end before they are checked, and then
    /// nothing else would correct it.
    pub fn doubt(&mut self, user: u32, program: u64, cpus: f64) {
        let at = self.position(user, program, cpus).filter(|at| self.all[*at].spin == 0.0);
        at.map(|at| self.all.remove(at));
    }

    /// It replaces what was known of that program at that width. One that makes no sense is passed over.
    pub fn add(&mut self, new: ProgramRecord) {
        let is_sound = [new.spin].iter().chain(&new.calm).all(|it| (0.0..100.0).contains(it));
        if !(self.is_on && new.cpus.0 > 0.0 && is_sound) {
            return;
        }
        let theirs = || (0..self.all.len()).filter(|at| self.all[*at].user == new.user);
        let oldest = || theirs().next().filter(|_| theirs().count() >= MOST_EACH);
        if let Some(at) = self.position(new.user, new.program, new.cpus.0).or_else(oldest) {
            self.all.remove(at);
        }
        self.all.push(new);
    }
}
