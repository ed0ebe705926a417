//! How much each group slows beside each other one.

use serde::{Deserialize, Serialize};
use types::{GroupId, Speed};

use super::view::View;
use crate::timetable::table::Way;

/// The most groups whose pairs may be surveyed. Twelve take about 40 s.
pub const SURVEY_LIMIT: usize = 12;

/// One group beside one other, or beside all the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    /// Time alone divided into time in this company.
    pub slowdown: f64,
    /// The performance isolation index of that company: the mean of its members' speeds.
    pub isolation_index: f64,
    /// False if the model predicted it, or it was assumed for want of a meter.
    pub measured: bool,
}

impl Cell {
    /// A larger slowdown is given as this.
    pub const MOST: f64 = 1000.0;
}

/// The slowdown of each group beside each other one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Matrix {
    /// Names the rows and the columns.
    pub groups: Vec<String>,
    /// `cells[i][j]` is group i beside group j. `None` on the diagonal, and where nothing is known.
    pub cells: Vec<Vec<Option<Cell>>>,
    /// Each group beside all that contend, as under plain Linux.
    pub together: Vec<Option<Cell>>,
    /// The performance isolation index of all that contend, under plain Linux.
    pub isolation_index: Option<f64>,
    /// Whether a survey is still under way.
    pub surveying: bool,
}

/// The performance isolation index, with equal weights.
fn isolation_index(speeds: &[Speed]) -> f64 {
    speeds.iter().map(|speed| speed.0).sum::<f64>() / speeds.len() as f64
}

impl View<'_> {
    /// The slowdown of each group beside each other one.
    pub fn matrix(&self) -> Matrix {
        let cell = |id: &GroupId, slot: &[GroupId]| {
            let at = slot.binary_search(id).ok()?;
            let estimate = self.scheduler.known.estimate_in(slot, Way::Plain)?;
            Some(Cell {
                slowdown: 1.0 / estimate.speeds[at].0.max(1.0 / Cell::MOST),
                isolation_index: isolation_index(&estimate.speeds),
                measured: estimate.windows > 0 && !estimate.assumed,
            })
        };
        let ids = || self.groups().map(|(id, _)| id);
        let row = |a: &GroupId| {
            let beside = |b: &GroupId| (a != b).then(|| cell(a, &[*a.min(b), *a.max(b)])).flatten();
            ids().map(beside).collect()
        };
        let together: Vec<Option<Cell>> =
            ids().map(|id| cell(id, &self.scheduler.planner.search.contenders)).collect();
        Matrix {
            groups: ids().filter_map(|id| self.name(id)).collect(),
            cells: ids().map(row).collect(),
            isolation_index: together.iter().flatten().next().map(|cell| cell.isolation_index),
            together,
            surveying: self.scheduler.planner.survey.is_on(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_papers_four_servers_have_an_index_of_0_72374() {
        let index = isolation_index(&[0.84502, 0.63641, 0.72835, 0.68518].map(Speed));
        assert!((index - 0.72374).abs() < 5e-6);
    }
}
