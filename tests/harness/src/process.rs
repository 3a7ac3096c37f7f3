//! A child process that does not outlive its test.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::{iter, thread};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::json::parse;
use crate::{eventually, patience, wait_for};

pub fn command(program: impl AsRef<OsStr>, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    command
}

/// `inner` with its variables, as the last arguments of a wrapper such as `taskset`.
pub fn under(wrapper: &[&str], inner: &Command) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(inner.get_program()).args(inner.get_args());
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// A suite that runs in the background ignores these, and so would its children. A signal that has
/// a handler goes back to its default in a child.
pub(crate) fn stop_ignoring_signals() {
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
    log: PathBuf,
    /// The log, unless the caller has named one to keep.
    temporary_log: Option<NamedTempFile>,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut process = Self::spawn_with_log(command, log.path());
        process.temporary_log = Some(log);
        process
    }

    /// Its standard error is added to `log`.
    #[track_caller]
    pub fn spawn_with_log(command: &mut Command, log: &Path) -> Self {
        stop_ignoring_signals();
        let label = format!("{:?}", Vec::from_iter(command.get_args()));
        let stderr = File::options().create(true).append(true).open(log).unwrap();
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let stdout = BufReader::new(child.stdout.take().unwrap());
        // With no capacity, so that output which a test does not ask for backs up in the pipe.
        let (sender, lines) = mpsc::sync_channel(0);
        thread::spawn(move || stdout.lines().try_for_each(|line| sender.send(line.unwrap())));
        Self { label, child, lines, log: log.into(), temporary_log: None }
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
        match self.lines.recv_timeout(patience()) {
            Ok(line) => Some(line),
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("{} says nothing", self.label),
        }
    }

    /// The address in its next line, which must announce a listener.
    #[track_caller]
    pub fn listening_on(&mut self) -> String {
        let Some(line) = self.next_line() else { panic!("{} has exited", self.label) };
        let Some(url) = line.strip_prefix("listening on ") else { panic!("unexpected: {line:?}") };
        url.into()
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// After `STOP` it waits until every thread has stopped.
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            retry_on_intr(|| waitid(WaitId::Pid(pid), options)).unwrap();
        }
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
        let status = wait_for(&format!("{} to end", self.label), || self.status());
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

    /// A figure in its `/proc` status, such as `VmRSS`.
    pub fn memory_bytes(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let mut words = status.split([':', ' ', '\t', '\n']).skip_while(|&word| word != field);
        words.find_map(|word| word.parse::<usize>().ok()).expect("there is such a field") << 10
    }

    pub fn read_stderr(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() && self.temporary_log.is_some() {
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
