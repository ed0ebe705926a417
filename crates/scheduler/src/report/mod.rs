//! What the scheduler can tell about itself. These types are the JSON of `status`, `explain` and
//! `matrix`: fields may be added, and never renamed or removed.

mod explain;
mod gain;
mod matrix;
mod plainly;
mod protection;
mod status;
mod view;

pub use explain::{Explanation, Trial};
pub use gain::{Gain, Gains, Treatment};
pub use matrix::{Cell, Matrix, SURVEY_LIMIT};
pub use protection::{Protected, SloStatus};
pub use status::{GroupStatus, Phase, Status};
pub use view::View;

use crate::scheduler::Scheduler;

impl Scheduler {
    /// The reports for an ordinary user, or without one, for the operator.
    pub fn view(&self, user: Option<u32>) -> View<'_> {
        View { scheduler: self, user }
    }

    /// What runs when, in full.
    pub fn status(&self) -> Status {
        self.view(None).status()
    }
}
