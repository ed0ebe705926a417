//! What the engine can tell about itself. These types are the JSON of `status`, `explain` and
//! `matrix`: fields may be added, and never renamed or removed.

mod explain;
mod matrix;
mod protection;
mod status;
mod view;

pub use explain::{Explanation, Trial};
pub use matrix::{Cell, Matrix, SURVEY_LIMIT};
pub use protection::{Protected, SloStatus};
pub use status::{Gain, GroupStatus, Phase, Status};
pub use view::View;
