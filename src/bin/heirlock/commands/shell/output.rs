//! The thread that writes standard output.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use super::Doorbell;
use super::report::Report;

/// At this many unwritten bytes the shell takes no more commands. Events are never dropped, but
/// without commands only a few can follow for each lock that is held or asked for.
const BACKLOG_BYTES_MAX: usize = 256 << 10;

const PROMPT: &str = "heirlock> ";
const ERASE_LINE: &str = "\r\x1b[K";

pub struct Output {
    json: bool,
    prompts: bool,
    texts: Sender<String>,
    progress: Arc<Progress>,
    writer: JoinHandle<io::Result<()>>,
}

#[derive(Default)]
struct Progress {
    backlog_bytes: AtomicUsize,
    failed: AtomicBool,
}

impl Output {
    pub fn start(json: bool, doorbell: Doorbell) -> io::Result<Self> {
        let prompts = !json && io::stdin().is_terminal() && io::stdout().is_terminal();
        let (texts, receiver) = mpsc::channel();
        let progress = Arc::<Progress>::default();
        let writer = thread::Builder::new().name("output".into()).spawn({
            let progress = Arc::clone(&progress);
            move || {
                write_texts(&receiver, prompts, &progress, &doorbell).inspect_err(|_| {
                    progress.failed.store(true, Ordering::Relaxed);
                    doorbell.ring();
                })
            }
        })?;
        Ok(Self { json, prompts, texts, progress, writer })
    }

    /// Never blocks.
    pub fn print(&self, report: Report<'_>) {
        let text = if self.json { report.to_json() } else { Some(report.to_prose()) };
        if let Some(text) = text {
            self.send(text + "\n");
        }
    }

    pub fn prompt(&self) {
        if self.prompts {
            self.send(String::new());
        }
    }

    pub fn has_room(&self) -> bool {
        self.progress.backlog_bytes.load(Ordering::Relaxed) < BACKLOG_BYTES_MAX
    }

    pub fn has_failed(&self) -> bool {
        self.progress.failed.load(Ordering::Relaxed)
    }

    /// Waits until everything is written.
    pub fn finish(self) -> io::Result<()> {
        drop(self.texts);
        self.writer.join().expect("the writer does not panic")
    }

    fn send(&self, text: String) {
        self.progress.backlog_bytes.fetch_add(text.len(), Ordering::Relaxed);
        // Why the writer has stopped is for `finish` to say.
        let _ = self.texts.send(text);
    }
}

fn write_texts(
    texts: &Receiver<String>,
    prompts: bool,
    progress: &Progress,
    doorbell: &Doorbell,
) -> io::Result<()> {
    let (erase, prompt) = if prompts { (ERASE_LINE, PROMPT) } else { ("", "") };
    let mut stdout = BufWriter::new(io::stdout().lock());
    for first in texts {
        stdout.write_all(erase.as_bytes())?;
        for text in iter::once(first).chain(texts.try_iter()) {
            stdout.write_all(text.as_bytes())?;
            let backlog = progress.backlog_bytes.fetch_sub(text.len(), Ordering::Relaxed);
            if (backlog - text.len()..backlog).contains(&(BACKLOG_BYTES_MAX - 1)) {
                doorbell.ring();
            }
        }
        stdout.write_all(prompt.as_bytes())?;
        stdout.flush()?;
    }
    stdout.write_all(erase.as_bytes())?;
    stdout.flush()
}
