//! `results.csv`: a row for each workload of each trial.

use api::base::sheet_text as text;

use crate::results::{Results, WorkloadResult};

pub fn csv(results: &Results) -> anyhow::Result<Vec<u8>> {
    // Quoted, text stays in one cell even where a spreadsheet splits at semicolons.
    let mut sheet =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    let heading = "mix,strategy,partition,round,number,workload,runs,seconds,throughput,cpus,stalls,\
                   trial_seconds,joules,score,failure";
    sheet.write_record(heading.split(','))?;
    for outcome in results.outcomes.values() {
        let (trial, unstarted) = (&outcome.trial, WorkloadResult::default());
        let ended = outcome.failure.is_none();
        for (at, workload) in trial.workloads.iter().enumerate() {
            let job = outcome.jobs.get(at).filter(|_| ended).unwrap_or(&unstarted);
            let stalls = outcome.jobs.get(at).map_or(0, |job| job.stalls.len());
            let partition = trial.partition.as_deref().map(super::analysis::numbered);
            sheet.serialize((
                (
                    text(&trial.mix),
                    text(&trial.strategy),
                    partition,
                    trial.round,
                    at + 1,
                    text(workload),
                ),
                (job.runs, job.seconds, job.throughput, job.cpus, stalls),
                (
                    ended.then_some(outcome.wall_s),
                    outcome.joules,
                    super::analysis::scored(outcome).map(|s| s.score),
                ),
                outcome.failure.as_deref().map(text),
            ))?;
        }
    }
    Ok(sheet.into_inner()?)
}
