//! Takes a program off its job's share if this library will not be in it, and it may use OpenMP.
//!
//! Its team would have the share's size, and nothing would stop it from counting the whole machine.

use fit::settings::{BUDGET, MODE, Mode, is_library, preloads};

use super::handed;
use super::imports::SIGN_OF_OPENMP;
use crate::os::cpus::Cpus;
use crate::os::environment::Environment;
use crate::os::executable::Executable;
use crate::os::file;
use crate::peers::budget;

/// The first three are setuid, and drop the environment. `numactl` refuses CPUs that it does not have.
const NEED_ALL_CPUS: [&str; 4] = ["sudo", "su", "doas", "numactl"];

/// A program that is about to be started.
pub struct Program {
    /// `None` if the call names no file.
    pub path: Option<&'static [u8]>,
    /// Whether a bare name is looked for in `PATH`.
    pub searches: bool,
    pub arguments: Environment,
    pub environment: Environment,
}

impl Program {
    fn keeps_budget(&self) -> bool {
        let value = |name| self.environment.value(name).unwrap_or_default();
        preloads(value("LD_PRELOAD")).any(is_library)
            && matches!(Mode::parse(value(MODE)), Some(Mode::Follow | Mode::Steady))
            && !value(BUDGET).is_empty()
    }

    /// Whether it may have an OpenMP whose counts of CPUs we cannot answer.
    fn is_out_of_reach(&self) -> bool {
        let file = || Executable::open(self.path?, self.searches);
        let is_closed = |file: Executable| {
            !file.is_64_bit() || file.is_static() && file.contains(SIGN_OF_OPENMP)
        };
        !self.keeps_budget() || file().is_some_and(is_closed)
    }

    /// Returns the share, if the calling thread has left it. Nothing else changes, since that may be the child of
    /// a `vfork`.
    pub fn leave_share_if_unfitted(&self) -> Option<Cpus> {
        let budget = budget::at_start()?;
        let count = budget.share?.count;
        let name = file::name(self.path.unwrap_or_default());
        // A program that has been handed the count most likely goes by that.
        let is_handed = || {
            (handed::is_in_arguments(self.arguments, count)
                || handed::is_in_variables(self.environment, count))
                && budget::may_be_known()
        };
        let own = Cpus::of(0);
        let leaves = budget.is_share(&own.0)
            && (NEED_ALL_CPUS.iter().any(|known| known.as_bytes() == name)
                || self.is_out_of_reach() && !is_handed());
        leaves.then(|| Cpus(budget.all).give_to(0)).map(|()| own)
    }
}
