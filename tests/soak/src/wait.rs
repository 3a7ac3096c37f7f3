//! Waits that end early on Ctrl-C, or when a client has found something wrong.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// After this long the cluster is taken to hang.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The time between two looks at something that is awaited.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Clones share their interruption and their failure.
#[derive(Clone, Default)]
pub struct Waiter {
    interrupted: Arc<AtomicBool>,
    failure: Arc<OnceLock<anyhow::Error>>,
}

impl Waiter {
    /// One that SIGHUP, SIGINT and SIGTERM interrupt.
    pub fn catching_signals() -> io::Result<Self> {
        let waiter = Self::default();
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, waiter.interrupted.clone())?;
        }
        Ok(waiter)
    }

    /// Whether one of those signals has come.
    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    /// Ends every wait from now on. The first error is the one reported.
    pub fn fail(&self, error: anyhow::Error) {
        let _ = self.failure.set(error);
    }

    /// Repeats `probe` until it is true, for at most [`PATIENCE`].
    pub fn until(
        &self,
        what: &str,
        mut probe: impl FnMut() -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        let give_up_at = Instant::now() + PATIENCE;
        loop {
            // Before the failure is looked at, since a thread that fails also finishes.
            let is_done = probe()?;
            ensure!(!self.is_interrupted(), "interrupted");
            if let Some(error) = self.failure.get() {
                bail!("{error:#}");
            } else if is_done {
                return Ok(());
            }
            ensure!(Instant::now() < give_up_at, "waited {PATIENCE:?} for {what}");
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Like [`until`](Self::until), for a probe that finds something.
    pub fn find<T>(
        &self,
        what: &str,
        mut probe: impl FnMut() -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<T> {
        let mut found = None;
        self.until(what, || {
            found = probe()?;
            Ok(found.is_some())
        })?;
        Ok(found.expect("it was awaited"))
    }

    /// A pause, shorter than [`PATIENCE`].
    pub fn sleep(&self, duration: Duration) -> anyhow::Result<()> {
        let end = Instant::now() + duration;
        self.until("a pause to end", || Ok(Instant::now() >= end))
    }
}
