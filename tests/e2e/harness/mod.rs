//! Starts processes, and waits for what they say.

pub mod environment;
mod keyring;
mod process;
mod raw;
mod server;
mod shell;

use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

pub use keyring::Keyring;
pub use process::{Outcome, Process, heirlock};
pub use raw::{Raw, encode};
pub use server::Server;
pub use shell::Shell;

/// Polls until `probe` succeeds. Its error says what it saw instead.
#[track_caller]
pub fn eventually<T>(mut probe: impl FnMut() -> Result<T, String>) -> T {
    let give_up_at = Instant::now() + environment::patience();
    loop {
        match probe() {
            Ok(found) => return found,
            Err(seen) => assert!(Instant::now() < give_up_at, "waited in vain: {seen}"),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Whether `value` equals `pattern`, but for object fields that the pattern leaves out.
pub fn fits(value: &Value, pattern: &Value) -> bool {
    match (value, pattern) {
        (Value::Object(fields), Value::Object(wanted)) => {
            wanted.iter().all(|(name, it)| fields.get(name).is_some_and(|field| fits(field, it)))
        }
        (Value::Array(items), Value::Array(wanted)) => {
            items.len() == wanted.len() && items.iter().zip(wanted).all(|(item, it)| fits(item, it))
        }
        _ => value == pattern,
    }
}

#[track_caller]
pub fn assert_fits(value: &Value, pattern: Value) {
    assert!(fits(value, &pattern), "expected {pattern}\n     got {value}");
}

#[track_caller]
pub fn token(grant: &Value) -> u64 {
    grant["token"].as_str().and_then(|text| text.parse().ok()).expect("a token, as a string")
}

#[track_caller]
fn parse(line: &str) -> Value {
    serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line:?}"))
}
