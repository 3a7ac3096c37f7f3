//! Polling, for what no event announces.

use std::thread;
use std::time::{Duration, Instant};

use crate::patience;

/// Polls until `probe` succeeds. Its error says what it saw instead.
#[track_caller]
pub fn eventually<T>(mut probe: impl FnMut() -> Result<T, String>) -> T {
    let give_up_at = Instant::now() + patience();
    loop {
        match probe() {
            Ok(found) => return found,
            Err(seen) => assert!(Instant::now() < give_up_at, "waited in vain: {seen}"),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    eventually(|| probe().ok_or_else(|| what.into()))
}

#[track_caller]
pub fn wait_until(what: &str, mut probe: impl FnMut() -> bool) {
    wait_for(what, || probe().then_some(()));
}
