//! The sentences that open `fit -v`: what was counted, what was changed, and what was left.

use super::census::Totals;
use super::width_logs::WidthHistory;

/// Waiting for less than this part of the time that was worked is only the usual delay in waking up.
const NOTABLE_WAIT: f64 = 0.1;

fn counted(count: usize, one: &str, several: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { several })
}

/// The command had `cpus` to run on, and could keep `budget` of them busy. Some program `was_told` that.
pub fn text(
    histories: &[WidthHistory],
    totals: &Totals,
    cpus: u32,
    budget: u32,
    was_told: bool,
) -> String {
    let processes = |count| counted(count, "process", "processes");
    let narrowed = Vec::from_iter(histories.iter().filter_map(|it| it.narrowest(cpus)));
    let [fixed, calmed] = [WidthHistory::is_fixed, WidthHistory::was_calmed]
        .map(|is| histories.iter().filter(|it| is(it)).count());
    let changes = [
        narrowed.iter().min().map(|least| {
            let least = counted(*least as usize, "thread", "threads");
            format!(
                "narrowed the pools of {}, from {cpus} to as few as {least}",
                processes(narrowed.len())
            )
        }),
        (fixed > 0).then(|| format!("set the width of the pools of {}", processes(fixed))),
        (calmed > 0).then(|| format!("had the waiting threads of {} sleep", processes(calmed))),
        was_told.then(|| "gave the quota to programs that counted CPUs".into()),
    ];
    let changes = Vec::from_iter(changes.into_iter().flatten());
    let (ran, waited) = (totals.ran.as_secs_f64(), totals.waited.as_secs_f64());
    let is_short = waited > NOTABLE_WAIT * ran && totals.busy_threads > 0;
    let done = match &changes[..] {
        [] if is_short => "Nothing was changed, though CPUs were short.".into(),
        [] => "Nothing needed fitting.".into(),
        _ => format!("`fit` {}.", changes.join(", and ")),
    };
    if totals.busy_threads == 0 {
        return format!("{done} No thread was seen to be busy.");
    }
    let quota = if budget < cpus { "a quota of " } else { "" };
    format!(
        "{done} At most {} wanted a CPU at once, with {quota}{} to share. Threads worked for {ran:.1} s, and {}waited {waited:.1} s for a CPU.",
        counted(totals.busy_threads as usize, "thread", "threads"),
        counted(budget as usize, "CPU", "CPUs"),
        if is_short { "still " } else { "" },
    )
}
