//! The plots, as SVG.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::stats::Interval;

pub const LINUX: RGBColor = RGBColor(120, 120, 120);
pub const GOOD: RGBColor = RGBColor(0, 114, 178);
pub const BAD: RGBColor = RGBColor(213, 94, 0);
const FONT: (&str, u32) = ("sans-serif", 16);
const TITLE: (&str, u32) = ("sans-serif", 19);
const WIDTH: u32 = 560;
const ROW: u32 = 24;
/// The width of a letter of `FONT`, with a little to spare.
const LETTER: u32 = 8;
const LONGEST_LABEL: usize = 30;

pub struct Bar {
    pub label: String,
    pub value: Interval,
    pub colour: RGBColor,
}

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn svg(
    size: (u32, u32),
    draw: impl FnOnce(&Canvas) -> anyhow::Result<()>,
) -> anyhow::Result<String> {
    let mut text = String::new();
    {
        let canvas = SVGBackend::with_string(&mut text, size).into_drawing_area();
        canvas.fill(&WHITE)?;
        draw(&canvas)?;
        canvas.present()?;
    }
    Ok(text)
}

fn anchored(side: HPos) -> TextStyle<'static> {
    TextStyle::from(FONT).pos(Pos::new(side, VPos::Center))
}

type Chart<'a, 'b> = ChartContext<
    'a,
    SVGBackend<'b>,
    Cartesian2d<plotters::coord::types::RangedCoordf64, plotters::coord::types::RangedCoordf64>,
>;

/// The room on the left for these labels.
fn margin(labels: &[&str]) -> u32 {
    let widest = labels.iter().map(|label| console::measure_text_width(label)).max().unwrap_or(0);
    16 + LETTER * widest.min(LONGEST_LABEL) as u32
}

/// A chart with a labelled row for each of `labels`. Row n spans -n - 1 to -n.
fn rows(
    (title, axis): (&str, &str),
    labels: &[&str],
    width: u32,
    span: std::ops::Range<f64>,
    draw: impl FnOnce(&mut Chart) -> anyhow::Result<()>,
) -> anyhow::Result<String> {
    let height = 90 + ROW * labels.len() as u32;
    svg((width, height), |canvas| {
        // These have the whole width. Long labels leave too little above and below the chart itself.
        let middle = Pos::new(HPos::Center, VPos::Center);
        canvas.draw_text(title, &TextStyle::from(TITLE).pos(middle), (width as i32 / 2, 16))?;
        canvas.draw_text(axis, &anchored(HPos::Right), (width as i32 - 16, height as i32 - 14))?;
        let mut chart = ChartBuilder::on(canvas)
            .margin(8)
            .margin_top(36)
            .margin_right(16)
            .margin_left(margin(labels))
            .x_label_area_size(42)
            .build_cartesian_2d(span.clone(), -(labels.len() as f64)..0.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh().x_labels(6).x_max_light_lines(0).label_style(FONT).draw()?;
        for (at, label) in labels.iter().enumerate() {
            let (x, y) = chart.backend_coord(&(span.start, -(at as f64) - 0.5));
            canvas.draw_text(
                &console::truncate_str(label, LONGEST_LABEL, "..."),
                &anchored(HPos::Right),
                (x - 6, y),
            )?;
        }
        draw(&mut chart)
    })
}

fn band(row: usize, from: f64, to: f64, colour: RGBColor) -> Rectangle<(f64, f64)> {
    Rectangle::new([(from, -(row as f64) - 0.15), (to, -(row as f64) - 0.85)], colour.filled())
}

/// Bars, each with its confidence interval and its figure.
pub fn bars(title: &str, axis: &str, bars: &[Bar]) -> anyhow::Result<String> {
    // An interval from two rounds can be so wide that it would flatten every bar.
    let longest = bars.iter().map(|bar| bar.value.mean).fold(1e-9, f64::max);
    let top = |bar: &Bar| bar.value.top().min(1.5 * longest);
    let labels: Vec<&str> = bars.iter().map(|bar| &*bar.label).collect();
    let room = f64::from(WIDTH - margin(&labels) - 16);
    let figures = bars.iter().map(|bar| LETTER * bar.value.to_string().chars().count() as u32);
    let left = (room - 8.0 - f64::from(figures.max().unwrap_or(0))).max(room / 4.0);
    let end = room / left * bars.iter().map(top).fold(1e-9, f64::max);
    rows((title, axis), &labels, WIDTH, 0.0..end, |chart| {
        for (at, bar) in bars.iter().enumerate() {
            let (y, value) = (-(at as f64) - 0.5, bar.value);
            chart.draw_series([band(at, 0.0, value.mean, bar.colour)])?;
            let whisker = |_| {
                PathElement::new(
                    [(value.bottom().max(0.0), y), (top(bar), y)],
                    BLACK.stroke_width(2),
                )
            };
            chart.draw_series(value.ci95.map(whisker))?;
            let figure = Text::new(value.to_string(), (6, 0), anchored(HPos::Left));
            chart.draw_series([EmptyElement::at((top(bar), y)) + figure])?;
        }
        Ok(())
    })
}

/// When each group ran, within `span`: all the time but its pauses.
pub fn timeline(
    span: std::ops::Range<f64>,
    groups: &[(String, Vec<(f64, f64)>)],
) -> anyhow::Result<String> {
    let labels: Vec<&str> = groups.iter().map(|(name, _)| &**name).collect();
    rows(("When each ran", "seconds"), &labels, 2 * WIDTH, span.clone(), |chart| {
        for (at, (_, pauses)) in groups.iter().enumerate() {
            let starts = [span.start].into_iter().chain(pauses.iter().map(|pause| pause.1));
            let ends = pauses.iter().map(|pause| pause.0).chain([span.end]);
            let turns = starts.zip(ends).map(|(from, to)| (from.max(span.start), to));
            chart.draw_series(
                turns.filter(|(from, to)| from < to).map(|(from, to)| band(at, from, to, GOOD)),
            )?;
        }
        Ok(())
    })
}

/// Each partition's score against its true throughput.
pub fn scatter(title: &str, points: &[(Interval, Interval, RGBColor)]) -> anyhow::Result<String> {
    let end = |values: &mut dyn Iterator<Item = f64>| 1.15 * values.fold(1e-9, f64::max);
    let right = end(&mut points.iter().map(|point| point.1.mean));
    let top = end(&mut points.iter().map(|point| point.0.mean));
    svg((WIDTH, 400), |canvas| {
        let mut chart = ChartBuilder::on(canvas)
            .caption(title, TITLE)
            .margin(10)
            .x_label_area_size(42)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..right, 0.0..top)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(6).y_labels(6).max_light_lines(0).label_style(FONT);
        mesh.x_desc("true throughput, as a part of the machine").y_desc("score").draw()?;
        for (score, truth, colour) in points {
            let (x, y) = (truth.mean, score.mean);
            let across = [(truth.bottom(), y), (truth.top(), y)];
            let along = [(x, score.bottom()), (x, score.top())];
            chart
                .draw_series([across, along].map(|line| PathElement::new(line, colour.mix(0.4))))?;
            chart.draw_series([Circle::new((x, y), 4, colour.filled())])?;
        }
        Ok(())
    })
}
