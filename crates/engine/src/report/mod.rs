//! What the engine can tell about itself. These types are the JSON of `status`, `explain` and
//! `matrix`: fields may be added, and never renamed or removed.

mod explain;
mod matrix;
mod protection;
mod status;

pub use explain::{Explanation, Trial};
pub use matrix::{Cell, Matrix, SURVEY_LIMIT};
pub use protection::{Protected, SloStatus};
pub use status::{Gain, GroupStatus, Phase, Status};

use crate::group::Group;
use crate::{Engine, GroupId, Partition};

/// The engine's reports, as one user may see them.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    engine: &'a Engine,
    /// An ordinary user, who sees only their own groups, and nothing that depends on energy.
    user: Option<u32>,
}

impl Engine {
    /// The reports for an ordinary user, or without one, for the operator.
    pub fn view(&self, user: Option<u32>) -> View<'_> {
        View { engine: self, user }
    }

    /// What runs when, in full.
    pub fn status(&self) -> Status {
        self.view(None).status()
    }

    /// Why the schedule is what it is, in full.
    pub fn explain(&self) -> Explanation {
        self.view(None).explain()
    }

    /// The slowdown of each group beside each other one, in full.
    pub fn matrix(&self) -> Matrix {
        self.view(None).matrix()
    }
}

impl View<'_> {
    fn shows(&self, id: &GroupId) -> bool {
        self.user.is_none_or(|uid| self.engine.known.groups[id].spec.user == uid)
    }

    fn groups(&self) -> impl Iterator<Item = (&GroupId, &Group)> {
        self.engine.known.groups.iter().filter(|(id, _)| self.shows(id))
    }

    fn name(&self, id: &GroupId) -> Option<String> {
        self.shows(id).then(|| self.engine.known.groups[id].spec.name.clone())
    }

    fn names(&self, slots: &Partition) -> Vec<Vec<String>> {
        slots.iter().map(|slot| slot.iter().filter_map(|id| self.name(id)).collect()).collect()
    }
}
