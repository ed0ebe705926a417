//! Tells whether a program has been handed a count of CPUs, as `$(nproc)` would do.

use fit::budget::holds_count;

use crate::os::environment::Environment;
use crate::os::file;
use crate::peers::budget;

fn is_count(text: &[u8], count: u32) -> bool {
    fit::kernel::number(text) == Some(count.into())
}

fn is_after_equals(word: &[u8], count: u32) -> bool {
    word.rsplit(|byte| *byte == b'=').next().is_some_and(|value| is_count(value, count))
}

fn is_in_argument(word: &[u8], count: u32) -> bool {
    is_after_equals(word, count)
        || word.starts_with(b"-") && word.get(2..).is_some_and(|value| is_count(value, count))
}

pub fn is_in_arguments(arguments: Environment, count: u32) -> bool {
    arguments.entries().skip(1).any(|word| is_in_argument(word, count))
}

/// The variables that held the count before there was a budget say nothing.
pub fn is_in_variables(environment: Environment, count: u32) -> bool {
    let holds = |entry: &&[u8]| {
        let mut parts = entry.splitn(2, |byte| *byte == b'=');
        parts.next().zip(parts.next()).is_some_and(|(name, value)| holds_count(name, value, count))
    };
    let budget = budget::at_start().filter(|budget| budget.first_count() == count);
    environment.entries().filter(holds).count() as u32 > budget.map_or(0, |it| it.inherited)
}

/// For this process: in an argument, or if it `reads_variables`, in one of those.
pub fn is_handed(count: u32, reads_variables: bool) -> bool {
    let is_argument = match Environment::arguments().entries().next() {
        Some(_) => is_in_arguments(Environment::arguments(), count),
        // A runtime that the program is linked to starts before we have been given the arguments.
        None => {
            let mut buffer = [0; 4096];
            let words = file::read(&[b"/proc/self/cmdline"], &mut buffer).unwrap_or_default();
            words.split(|byte| *byte == 0).skip(1).any(|word| is_in_argument(word, count))
        }
    };
    is_argument || reads_variables && is_in_variables(Environment::ours(), count)
}
