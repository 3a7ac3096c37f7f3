//! A child process that does not outlive its test.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::{env, iter, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{environment, eventually, parse};

/// The command with these words for arguments, and no settings from the developer's environment.
pub fn heirlock(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_heirlock"));
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().starts_with("HEIRLOCK_") {
            command.env_remove(name);
        }
    }
    command.args(words.split_whitespace());
    command
}

/// A suite that runs in the background ignores these, and so would its children. A signal that has
/// a handler goes back to its default in a child.
fn stop_ignoring_signals() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        for signal in [Signal::HUP, Signal::INT, Signal::QUIT] {
            signal_hook::flag::register_conditional_default(signal.as_raw(), Arc::new(true.into()))
                .unwrap();
        }
    });
}

pub struct Process {
    label: String,
    child: Child,
    lines: Receiver<String>,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        stop_ignoring_signals();
        let stderr = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(File::create(&stderr).unwrap()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        // With no capacity, so that output which a test does not ask for backs up in the pipe.
        let (sender, lines) = mpsc::sync_channel(0);
        thread::spawn(move || stdout.lines().try_for_each(|line| sender.send(line.unwrap())));
        Self {
            label: format!("{:?}", command.get_args().collect::<Vec<_>>()),
            child,
            lines,
            stderr,
        }
    }

    /// Runs a command that needs no input to its end.
    #[track_caller]
    pub fn run(command: &mut Command) -> Outcome {
        Self::spawn(command).finish()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(bytes.as_ref()).unwrap();
    }

    /// `None` once its output has ended.
    #[track_caller]
    pub fn next_line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(environment::patience()) {
            Ok(line) => Some(line),
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("{} says nothing", self.label),
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Signals it, and waits for its end with its input still open.
    #[track_caller]
    pub fn end_with(&mut self, signal: Signal) -> Outcome {
        self.signal(signal);
        self.wait()
    }

    /// Ends its input, and waits for its end.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        self.child.stdin = None;
        self.wait()
    }

    #[track_caller]
    pub fn wait(&mut self) -> Outcome {
        let lines = iter::from_fn(|| self.next_line()).collect();
        let status = eventually(|| self.child.try_wait().unwrap().ok_or("it still runs".into()));
        Outcome { status, lines, stderr: self.read_stderr() }
    }

    /// Waits until its standard error has `text` this many times.
    #[track_caller]
    pub fn await_log(&self, text: &str, count: usize) {
        eventually(|| {
            let log = self.read_stderr();
            if log.matches(text).count() >= count { Ok(()) } else { Err(log) }
        });
    }

    pub fn read_stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap_or_default()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- standard error of {}\n{}", self.label, self.read_stderr());
        }
    }
}

/// How a process ended, and the output that had not been read by then.
#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub lines: Vec<String>,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert!(self.status.success(), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, message: &str) -> Self {
        let as_expected = self.status.code() == Some(code) && self.stderr.contains(message);
        assert!(as_expected, "expected status {code} and {message:?}: {self:#?}");
        self
    }

    /// Its lines of JSON, as an array.
    #[track_caller]
    pub fn rows(&self) -> Value {
        self.lines.iter().map(|line| parse(line)).collect()
    }
}
