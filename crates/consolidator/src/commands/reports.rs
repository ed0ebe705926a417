//! `status`, `explain` and `matrix`.

use std::time::{Duration, SystemTime};

use api::base::{BadInput, Format, print_report, runtime};
use api::client::{Client, render, rivals};
use api::formats::explained::Explained;
use api::protocol::{Report, Request, VERSION};
use indicatif::ProgressBar;
use launch::fitting::census::{self, Census, Unsized};
use launch::fitting::last;
use launch::fitting::width_logs::{self, WidthHistory};
use scheduler::report::{Explanation, Matrix};
use serde::Serialize;
use serde_json::json;

use super::details;

/// The daemon's status, and the user's fitted processes, which need no daemon.
#[derive(Serialize)]
struct Status {
    #[serde(flatten)]
    daemon: Option<Report>,
    /// With no daemon, the fields that every status has.
    #[serde(flatten)]
    instead: Option<serde_json::Value>,
    fitted: Vec<WidthHistory>,
    #[serde(rename = "unsized")]
    unsized_pools: Vec<Unsized>,
}

pub fn status(format: Format) -> anyhow::Result<()> {
    let (census, mut fitted) = (Census::take(), width_logs::running());
    let unsized_pools = census.account(&mut fitted);
    let has_fitted = !fitted.is_empty() || !unsized_pools.is_empty();
    let mut daemon = match Client::existing() {
        Err(error) if has_fitted && !error.is::<BadInput>() => None,
        client => Some(details::status(&mut client?)?),
    };
    if let Some(report) = &mut daemon {
        report.status.notes.extend(rivals::in_the_way(report));
    }
    let mut parts = vec![daemon.as_ref().map_or("no daemon is running".into(), render::status)];
    parts.extend(
        (!fitted.is_empty())
            .then(|| format!("fitted processes\n{}", width_logs::text(&fitted, true))),
    );
    parts.extend((!unsized_pools.is_empty()).then(|| census::text(&unsized_pools)));
    let instead = daemon.is_none().then(|| json!({"version": VERSION, "groups": []}));
    print_report(format, &Status { daemon, instead, fitted, unsized_pools }, |_| parts.join("\n\n"))
}

pub fn explain(format: Format) -> anyhow::Result<()> {
    let asked = Client::existing().and_then(|mut client| client.ask::<Explained>(Request::Explain));
    // Once the jobs have ended, so may their daemon have.
    let explained = match (asked, Explained::load(&runtime::dir())) {
        (Ok(asked), Some(saved)) if !asked.is_live() && saved.ended > asked.ended => Ok(saved),
        (Err(error), Some(saved))
            if !error.is::<BadInput>() && Client::unresponsive(&runtime::dir()).is_none() =>
        {
            Ok(saved)
        }
        (asked, _) => asked,
    };
    let is_later = |(began, _): &(SystemTime, _)| match &explained {
        Ok(jobs) => !jobs.is_live() && jobs.ended < Some(*began),
        Err(error) => !error.is::<BadInput>() && Client::unresponsive(&runtime::dir()).is_none(),
    };
    match last::command().filter(is_later) {
        Some((began, fitted)) => explain_fit(format, began, fitted),
        None => print_report(format, &explained?, render::explanation),
    }
}

/// The answer to `explain` when the latest command was `fit`.
#[derive(Serialize)]
struct ExplainedFit {
    #[serde(flatten)]
    explained: Explained,
    fitted: Vec<WidthHistory>,
}

fn explain_fit(format: Format, began: SystemTime, fitted: Vec<WidthHistory>) -> anyhow::Result<()> {
    let ago = humantime::format_duration(Duration::from_secs(
        began.elapsed().unwrap_or_default().as_secs(),
    ));
    let decision = format!(
        "The last command was `fit`, {ago} ago, which sizes thread pools and gives no turns."
    );
    let (why, rows) = match fitted.is_empty() {
        true => ("No process has loaded a runtime that can be fitted.", String::new()),
        false => {
            ("These are the latest widths of its pools.", width_logs::text(&fitted, false) + "\n")
        }
    };
    let text = format!(
        "{decision} {why}\n{rows}`fit -v` also counts busy threads, and `compare` times the gain."
    );
    let explanation = Explanation { decision, why: why.into(), ..Explanation::default() };
    print_report(
        format,
        &ExplainedFit { explained: Explained::new(explanation, 0), fitted },
        |_| text,
    )
}

pub fn matrix(measure: bool, format: Format) -> anyhow::Result<()> {
    let mut client = Client::existing()?;
    if measure {
        client.ask::<()>(Request::Survey)?;
    }
    let mut matrix: Matrix = client.ask(Request::Matrix)?;
    let bar = ProgressBar::new_spinner().with_message("measuring each pair");
    while measure && matrix.surveying {
        bar.tick();
        std::thread::sleep(Duration::from_millis(250));
        matrix = client.ask(Request::Matrix)?;
    }
    bar.finish_and_clear();
    print_report(format, &matrix, render::matrix)
}
