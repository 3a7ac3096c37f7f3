//! The thread that reads standard input.

use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::anyhow;

use super::Doorbell;
use super::command::Command;

const LINE_BYTES_MAX: usize = 4096;
const LINES_AHEAD_MAX: usize = 4096;

pub struct Line {
    pub number: u64,
    pub command: anyhow::Result<Command>,
}

/// Lines in order. The last is `close`, `abandon` or an error.
pub struct Input {
    lines: Receiver<io::Result<Line>>,
    ended: Arc<AtomicBool>,
}

impl Input {
    pub fn start(doorbell: Doorbell) -> io::Result<Self> {
        let (sender, lines) = mpsc::sync_channel(LINES_AHEAD_MAX);
        let input = Self { lines, ended: Arc::default() };
        let ended = Arc::clone(&input.ended);
        thread::Builder::new().name("input".into()).spawn(move || {
            let mut stdin = io::stdin().lock();
            for number in 1.. {
                let line = read_command(&mut stdin).map(|command| Line { number, command });
                let is_last = line.as_ref().map_or(true, Line::ends_session);
                ended.store(is_last, Ordering::Relaxed);
                let unwanted = sender.send(line).is_err();
                doorbell.ring();
                if is_last || unwanted {
                    return;
                }
            }
        })?;
        Ok(input)
    }

    pub fn next_line(&self) -> Option<io::Result<Line>> {
        self.lines.try_recv().ok()
    }

    /// Whether the last line has been read, though perhaps not yet taken.
    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }
}

impl Line {
    fn ends_session(&self) -> bool {
        self.command.as_ref().is_ok_and(Command::ends_session)
    }
}

fn read_command(source: &mut impl BufRead) -> io::Result<anyhow::Result<Command>> {
    let mut line = Vec::new();
    if source.take(LINE_BYTES_MAX as u64 + 1).read_until(b'\n', &mut line)? == 0 {
        return Ok(Ok(Command::Close));
    }
    if line.len() > LINE_BYTES_MAX && !line.ends_with(b"\n") {
        source.skip_until(b'\n')?;
        return Ok(Err(anyhow!("the line is too long; keep it within {LINE_BYTES_MAX} bytes")));
    }
    Ok(Command::parse(&line))
}
