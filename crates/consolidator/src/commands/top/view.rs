//! Draws one frame of `top`.

use api::base::tame_line;
use api::client::render::{self, figure};
use api::protocol::{GroupReport, Queue, Report, Timeline};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Row, Table, TableState, Wrap};

/// The time that one column of the timeline stands for.
const COLUMN_MS: u64 = 100;
const SLOT_COLOURS: [Color; 6] =
    [Color::Green, Color::Cyan, Color::Yellow, Color::Magenta, Color::Blue, Color::Red];
const LEAST_NAME_COLUMNS: usize = 8;
const MOST_NAME_COLUMNS: usize = 28;

pub fn draw(frame: &mut Frame, seen: &anyhow::Result<(Report, Timeline)>, state: &mut TableState) {
    let heights =
        [Constraint::Length(5), Constraint::Fill(1), Constraint::Length(2), Constraint::Length(1)];
    let [head, body, detail, keys] = Layout::vertical(heights).areas(frame.area());
    frame.render_widget("q quit   ↑↓ PgUp PgDn scroll   █ running   · paused".dim(), keys);
    let wrapped = |text: String| Paragraph::new(tame_line(&text)).wrap(Wrap { trim: true });
    match seen {
        Ok((report, timeline)) => {
            frame.render_widget(summary(report), head);
            groups(frame, body, report, timeline, state);
            let selected = state.selected().and_then(|at| report.groups_and_gangs().nth(at));
            let exempt = selected.and_then(|GroupReport { status, .. }| {
                Some(format!("{} is not paused: {}", status.name, status.exempt.as_ref()?))
            });
            let remarks: Vec<String> = exempt
                .into_iter()
                .chain(render::batches(report))
                .chain(report.status.notes.clone())
                .collect();
            frame.render_widget(wrapped(remarks.join(". ")), detail);
        }
        Err(error) => frame.render_widget(wrapped(format!("{error:#}")).red(), head),
    }
}

fn summary(report: &Report) -> Paragraph<'static> {
    let status = &report.status;
    let gain = render::gain(report).unwrap_or_else(|| "-".into());
    let power = match (report.watts, &report.energy_source) {
        (Some(watts), Some(source)) => format!("{:.1} W (RAPL, from {source})", watts.0),
        (None, Some(_)) => "for operators only".into(),
        _ => "cannot be read here".into(),
    };
    let outside = figure(status.unregistered_cpus.map(|cpus| cpus.0));
    let line = |label: &str, text: String| {
        Line::from(vec![format!("{label:11}").bold(), tame_line(&text).into()])
    };
    Paragraph::new(vec![
        line(&status.phase.to_string(), status.reason.clone()),
        line("schedule", render::schedule(&report.turns())),
        line("gain", gain),
        line(
            "power",
            format!("{power}; unregistered load {outside} of {} CPUs", status.machine_cpus.0),
        ),
    ])
}

/// Each column shows how much of its time the group was free to run. The newest is on the right.
fn strip(pauses: &[(u64, u64)], columns: u64) -> String {
    let shade = |column: u64| {
        let (newer, older) = (column * COLUMN_MS, (column + 1) * COLUMN_MS);
        let overlap = |&(from, to): &(u64, u64)| from.min(older).saturating_sub(to.max(newer));
        match pauses.iter().map(overlap).sum::<u64>() * 100 / COLUMN_MS {
            ..25 => '█',
            25..75 => '▒',
            75..95 => '░',
            _ => '·',
        }
    };
    (0..columns).rev().map(shade).collect()
}

fn groups(
    frame: &mut Frame,
    area: Rect,
    report: &Report,
    timeline: &Timeline,
    state: &mut TableState,
) {
    let (groups, slots) = (Vec::from_iter(report.groups_and_gangs()), report.turns());
    let longest = groups.iter().map(|group| Span::raw(&group.status.name).width()).max();
    let name = longest.unwrap_or(0).clamp(LEAST_NAME_COLUMNS, MOST_NAME_COLUMNS) as u16;
    let widths = [name, area.width / 3, 7, 5, 5, 7];
    let room = area.width.saturating_sub(widths.iter().map(|width| width + 1).sum());
    let columns = u64::from(room).min(api::protocol::TIMELINE_SPAN.as_millis() as u64 / COLUMN_MS);
    let row = |GroupReport { status, process, command, stopped, .. }: &GroupReport| {
        let mut within = (0..slots.len()).filter(|&at| slots[at].contains(&status.name));
        let slot = within.next().filter(|_| slots.len() > 1 && within.next().is_none());
        let pauses = timeline.pauses_ms_ago.get(&status.name).map_or(&[][..], Vec::as_slice);
        let colour = slot.map_or(Color::Reset, |at| SLOT_COLOURS[at % SLOT_COLOURS.len()]);
        Row::new([
            Span::raw(status.name.clone()),
            tame_line(command.as_ref().or(process.as_ref()).map_or("", |text| text)).into(),
            match slot {
                _ if *stopped => "stopped".into(),
                Some(at) => (at + 1).to_string().into(),
                None => "all".into(),
            },
            figure(status.solo_cpus.or(status.demand_cpus).map(|cpus| cpus.0)).into(),
            figure(status.speed.map(|speed| speed.0)).into(),
            format!("{:.0} s", status.paused_s).into(),
            if *stopped { "".into() } else { strip(pauses, columns).fg(colour) },
        ])
    };
    let span = format!("the last {:.1} s", (columns * COLUMN_MS) as f64 / 1e3);
    let heading = Row::new(["group", "command", "slot", "CPUs", "speed", "paused", &span]);
    let widths = widths.into_iter().map(Constraint::Length).chain([Constraint::Fill(1)]);
    let Queue { count, next, .. } = &report.waiting;
    let unlisted = count.saturating_sub(next.len());
    let waiting = next.iter().map(|job| [tame_line(&job.name), tame_line(&job.command)]);
    let waiting = waiting.chain((unlisted > 0).then(|| ["...".into(), format!("{unlisted} more")]));
    let waiting = waiting.map(|[name, command]| Row::new([name, command, "waiting".into()]).dim());
    let table = Table::new(groups.into_iter().map(row).chain(waiting), widths)
        .header(heading.reversed())
        .row_highlight_style(Style::new().bold());
    frame.render_stateful_widget(table, area, state);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_strip_has_the_newest_on_the_right() {
        assert_eq!(strip(&[(550, 300), (100, 0)], 7), "█▒··██·");
    }
}
