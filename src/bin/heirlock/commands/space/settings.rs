//! The flags of `serve` that each space has for itself. They have no variables, since those are
//! the server's, and one that is left out changes nothing.

use std::time::Duration;

use clap::builder::BoolishValueParser;
use heirlock::Error;
use heirlock::internals::model::{SettingChanges, SpaceSettings};
use serde_json::Value;

use crate::commands::serve::{Period, period};
use crate::commands::{options, status};

#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct Flags {
    /// How long a failed node's backup goes first [at first: 8s]
    #[arg(long, value_name = "DURATION|unlimited", value_parser = period)]
    recovery_period: Option<Period>,

    /// What waits for a recovery: the locks that the failed node held, or all of the space's [at
    /// first: held]
    #[arg(long, value_name = "SCOPE", value_parser = ["held", "shard"])]
    recovery_scope: Option<String>,

    /// Keep a recovery open for its whole period, even once the backup is done [at first: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true)]
    full_period: Option<bool>,

    /// The longest lease that a session may join with: 50ms to 60s [at first: 60s]
    #[arg(long, value_name = "DURATION", value_parser = options::duration)]
    max_lease: Option<Duration>,

    /// How many locks may exist; each shard gets an equal part [at first: 50000000]
    #[arg(long, value_name = "N")]
    max_locks: Option<usize>,

    /// How much memory locks may take; each shard gets an equal part [at first: 256MiB]
    #[arg(long, value_name = "BYTES", value_parser = options::size)]
    max_memory: Option<u64>,

    /// How many locks one session may hold or ask for [at first: 33554432]
    #[arg(long, value_name = "N")]
    max_locks_per_session: Option<usize>,

    /// How many requests may wait [at first: 8388608]
    #[arg(long, value_name = "N")]
    max_waiting: Option<usize>,

    /// How many requests of one session may wait [at first: 4194304]
    #[arg(long, value_name = "N")]
    max_waiting_per_session: Option<usize>,
}

impl Flags {
    /// The server checks them too. Here a bad one is bad usage, as it is for `serve`.
    pub fn into_changes(self) -> Result<SettingChanges, Error> {
        let milliseconds =
            |it: Duration| u64::try_from(it.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
        let members: [(_, Option<Value>); _] = [
            ("recovery_period_ms", self.recovery_period.map(|it| it.0.map(milliseconds).into())),
            ("recovery_scope", self.recovery_scope.map(Value::from)),
            ("full_period", self.full_period.map(Value::from)),
            ("max_lease_ms", self.max_lease.map(|it| milliseconds(it).into())),
            ("max_locks", self.max_locks.map(Value::from)),
            ("max_memory_bytes", self.max_memory.map(Value::from)),
            ("max_locks_per_session", self.max_locks_per_session.map(Value::from)),
            ("max_waiting", self.max_waiting.map(Value::from)),
            ("max_waiting_per_session", self.max_waiting_per_session.map(Value::from)),
        ];
        let given = members.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        let changes = given.collect();
        SpaceSettings::default().with(&changes).map_err(Error::Config)?;
        Ok(changes)
    }
}

/// Those that differ from a new space's, as the flags that would set them.
pub fn describe(settings: &Value) -> String {
    let usual = serde_json::to_value(SpaceSettings::default()).expect("it is numbers and words");
    let Some(members) = settings.as_object() else { return "(unreadable)".into() };
    let flag = |(name, value): (&String, &Value)| {
        let text = match (value, value.as_u64()) {
            (Value::Null, _) => "unlimited".into(),
            (Value::String(word), _) => word.clone(),
            (_, Some(count)) if name.ends_with("_ms") && count % 1000 == 0 => {
                format!("{}s", count / 1000)
            }
            (_, Some(count)) if name.ends_with("_ms") => format!("{count}ms"),
            (_, Some(bytes)) if name.ends_with("_bytes") => match bytes.trailing_zeros() {
                30.. => format!("{}GiB", bytes >> 30),
                20.. => format!("{}MiB", bytes >> 20),
                _ => status::size(bytes as usize),
            },
            _ => value.to_string(),
        };
        let name = name.trim_end_matches("_ms").trim_end_matches("_bytes");
        format!("--{}={text}", name.replace('_', "-"))
    };
    let unusual = members.iter().filter(|(name, value)| usual.get(name) != Some(value));
    Vec::from_iter(unusual.map(flag)).join(" ")
}
