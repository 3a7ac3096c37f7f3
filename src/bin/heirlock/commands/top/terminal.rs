//! Keeps a terminal filled with the newest sample, until its user quits.

use std::io::{self, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::{Print, Stylize};
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::sample::{Sample, Sampler};
use super::view::{self, Line, Tone};
use crate::commands::options::Shared;

enum Update {
    Sampled(Box<anyhow::Result<Sample>>),
    Resized,
    Quit,
}

/// Each source has a thread, so that keys work while the server does not answer.
pub fn watch(shared: Shared, interval: Duration) -> anyhow::Result<()> {
    let mut sample = Sampler::new(&shared).take()?;
    let (sender, updates) = mpsc::sync_channel(0);
    let (to_quit, to_type) = (sender.clone(), sender.clone());
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    let _screen = Screen::enter()?;
    thread::spawn(move || signals.forever().try_for_each(|_| to_quit.send(Update::Quit)));
    thread::spawn(move || while to_type.send(next_input()).is_ok() {});
    thread::spawn(move || {
        let mut sampler = Sampler::new(&shared);
        while sender.send(Update::Sampled(sampler.take().into())).is_ok() {
            thread::sleep(interval);
        }
    });
    let mut trouble = None;
    loop {
        draw(&sample, trouble.as_deref())?;
        match updates.recv()? {
            Update::Sampled(outcome) => match *outcome {
                Ok(new) => (sample, trouble) = (new, None),
                Err(error) => trouble = Some(format!("Out of date: {error:#}")),
            },
            Update::Resized => {}
            Update::Quit => return Ok(()),
        }
    }
}

fn next_input() -> Update {
    loop {
        match event::read() {
            Ok(Event::Resize(..)) => return Update::Resized,
            Ok(Event::Key(KeyEvent { code, modifiers, .. })) => match (code, modifiers) {
                (KeyCode::Char('q' | 'Q') | KeyCode::Esc, _)
                | (KeyCode::Char('c' | 'd'), KeyModifiers::CONTROL) => return Update::Quit,
                _ => {}
            },
            Ok(_) => {}
            Err(_) => return Update::Quit,
        }
    }
}

fn draw(sample: &Sample, trouble: Option<&str>) -> io::Result<()> {
    let (width, height) =
        terminal::size().map(|(width, height)| (width.into(), usize::from(height)))?;
    let mut lines = Vec::from_iter(trouble.map(|it| Line::new(Tone::Alarm, it, width)));
    lines.extend(view::lines(sample, width, height.saturating_sub(lines.len())));
    let mut frame = Vec::new();
    for row in 0..height {
        queue!(frame, cursor::MoveTo(0, row as u16), Clear(ClearType::UntilNewLine))?;
        match lines.get(row) {
            Some(Line { tone: Tone::Plain, text }) => queue!(frame, Print(text))?,
            Some(Line { tone: Tone::Heading, text }) => {
                queue!(frame, Print(format!("{text:width$}").reverse()))?
            }
            Some(Line { tone: Tone::Alarm, text }) => {
                queue!(frame, Print(text.as_str().red().bold()))?
            }
            None => {}
        }
    }
    io::stdout().write_all(&frame).and_then(|()| io::stdout().flush())
}

/// Gives the terminal back as it was, also after an error or a panic.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), EnterAlternateScreen, cursor::Hide).map(|()| screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
