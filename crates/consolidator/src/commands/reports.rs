//! `status`, `explain` and `matrix`.

use std::time::Duration;

use engine::report::Matrix;
use indicatif::ProgressBar;

use crate::base::output::{Format, report};
use crate::client::connection::Client;
use crate::client::render;
use crate::protocol::messages::Request;

pub fn status(format: Format) -> anyhow::Result<()> {
    report(format, &Client::existing()?.ask(Request::Status)?, render::status)
}

pub fn explain(format: Format) -> anyhow::Result<()> {
    report(format, &Client::existing()?.ask(Request::Explain)?, render::explanation)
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
    report(format, &matrix, render::matrix)
}
