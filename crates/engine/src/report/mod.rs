//! What the engine can tell about itself. These types are the JSON of `status`, `explain` and
//! `matrix`: fields may be added, and never renamed or removed.

mod explain;
mod matrix;
mod status;

pub use explain::{Explanation, Trial};
pub use matrix::{Cell, Matrix, SURVEY_LIMIT};
pub use status::{Gain, GroupStatus, Phase, Status};

use crate::{Engine, GroupId, Partition};

impl Engine {
    fn name(&self, id: &GroupId) -> String {
        self.known.groups[id].spec.name.clone()
    }

    fn names(&self, slots: &Partition) -> Vec<Vec<String>> {
        slots.iter().map(|slot| slot.iter().map(|id| self.name(id)).collect()).collect()
    }
}
