//! The live screen.

use std::io;
use std::time::{Duration, Instant};

use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::widgets::Paragraph;
use ratatui::{DefaultTerminal, Frame};

use super::view::View;
use super::{Sampler, text};

pub(super) fn show(first: View, sampler: &mut Sampler, interval: Duration) -> io::Result<()> {
    let shown = ratatui::try_init().and_then(|mut out| watch(&mut out, first, sampler, interval));
    shown.and(ratatui::try_restore())
}

fn watch(
    terminal: &mut DefaultTerminal,
    mut view: View,
    sampler: &mut Sampler,
    interval: Duration,
) -> io::Result<()> {
    let (mut due, mut scroll) = (Instant::now() + interval, 0);
    loop {
        let drawn = terminal.draw(|frame| draw(frame, &view, sampler, &mut scroll))?;
        let page = drawn.area.height.saturating_sub(1);
        if Instant::now() >= due || !event::poll(due - Instant::now())? {
            (view, due) = (sampler.sample()?, Instant::now() + interval);
            continue;
        }
        let Some(key) = event::read()?.as_key_press_event() else {
            continue;
        };
        scroll = match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Up | KeyCode::Char('k') => scroll.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => scroll.saturating_add(1),
            KeyCode::PageUp => scroll.saturating_sub(page),
            KeyCode::PageDown | KeyCode::Char(' ') => scroll.saturating_add(page),
            _ => scroll,
        };
    }
}

/// Also keeps `scroll` within the text.
fn draw(frame: &mut Frame<'_>, view: &View, sampler: &Sampler, scroll: &mut u16) {
    let rows = Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]);
    let [body, footer] = rows.areas(frame.area());
    let lines = text::lines(view, sampler);
    let hidden = lines.len().saturating_sub(body.height.into());
    *scroll = (*scroll).min(hidden.try_into().unwrap_or(u16::MAX));
    frame.render_widget(Paragraph::new(lines).scroll((*scroll, 0)), body);
    let help = match hidden {
        0 => "q quit".to_owned(),
        _ => format!("q quit   ↑↓ scroll ({hidden} more lines)"),
    };
    frame.render_widget(help.dim(), footer);
}
