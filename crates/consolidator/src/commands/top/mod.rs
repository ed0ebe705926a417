//! `top`: a live view. It outlasts a restart of the daemon, and leaves the terminal as it was.

mod view;

use std::io::IsTerminal;
use std::time::Duration;

use api::base::bad;
use api::base::signals::{Signals, succumb};
use api::client::Client;
use api::protocol::{Report, Request, Timeline};
use nix::sys::signal::Signal;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::widgets::TableState;

use crate::commands::details;

const REFRESH: Duration = Duration::from_millis(250);
const PAGE: u16 = 10;

pub fn main() -> anyhow::Result<()> {
    if !std::io::stdout().is_terminal() {
        return Err(bad("top needs a terminal; use `consolidator status`"));
    }
    let client = Client::existing()?;
    let signals = Signals::catch(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT])?;
    let watched = watch(&mut ratatui::try_init()?, Some(client), &signals);
    ratatui::restore();
    watched?.into_iter().for_each(succumb);
    Ok(())
}

fn look(client: &mut Option<Client>) -> anyhow::Result<(Report, Timeline)> {
    let mut joined = client.take().map_or_else(Client::existing, Ok)?;
    let seen = (details::status(&mut joined)?, joined.ask(Request::Timeline)?);
    // A daemon that was started on demand stays for as long as it has a client.
    *client = Some(joined).filter(|_| seen.0.groups_and_gangs().next().is_some());
    Ok(seen)
}

/// Returns the signal that ended it, if one did.
fn watch(
    terminal: &mut DefaultTerminal,
    mut client: Option<Client>,
    signals: &Signals,
) -> anyhow::Result<Option<Signal>> {
    let mut table = TableState::new().with_selected(0);
    loop {
        let seen = look(&mut client);
        terminal.draw(|frame| view::draw(frame, &seen, &mut table))?;
        let mut wait = REFRESH;
        while event::poll(std::mem::take(&mut wait))? {
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(None),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(None),
                KeyCode::Down | KeyCode::Char('j') => table.select_next(),
                KeyCode::Up | KeyCode::Char('k') => table.select_previous(),
                KeyCode::Home => table.select_first(),
                KeyCode::End => table.select_last(),
                KeyCode::PageDown => table.scroll_down_by(PAGE),
                KeyCode::PageUp => table.scroll_up_by(PAGE),
                _ => {}
            }
        }
        if let Some(signal) = signals.take() {
            return Ok(Some(signal));
        }
    }
}
