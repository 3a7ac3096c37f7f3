//! What each space has of its own, of the settings of `heirlock serve`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::limits::{
    LEASE_MAX, LEASE_MIN, LOCKS_DEFAULT, LOCKS_MAX, LOCKS_PER_SESSION_MAX, MEMORY_BYTES_MIN,
    RECOVERY_PERIOD_DEFAULT, SPACE_MEMORY_BYTES_DEFAULT, WAITING_DEFAULT, WAITING_PER_SESSION_MAX,
};

/// Which ordinary requests an open recovery holds back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecoveryScope {
    /// Those on the locks that the failed session held for writing.
    #[default]
    Held,
    /// All of them, on every shard.
    Shard,
}

/// Keeps serde out of the public API.
#[derive(Serialize, Deserialize)]
#[serde(remote = "RecoveryScope", rename_all = "lowercase")]
enum ScopeName {
    Held,
    Shard,
}

/// It is stored and sent as JSON. A member of a later release is refused, since it may be a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SpaceSettings {
    /// None for as long as it takes.
    pub recovery_period_ms: Option<u64>,
    #[serde(with = "ScopeName")]
    pub recovery_scope: RecoveryScope,
    pub full_period: bool,
    pub max_lease_ms: u64,
    pub max_locks: usize,
    #[serde(rename = "max_memory_bytes")]
    pub max_memory: usize,
    pub max_locks_per_session: usize,
    pub max_waiting: usize,
    pub max_waiting_per_session: usize,
}

/// Some of the members of [`SpaceSettings`].
pub type SettingChanges = Map<String, Value>;

impl Default for SpaceSettings {
    fn default() -> Self {
        Self {
            recovery_period_ms: Some(RECOVERY_PERIOD_DEFAULT.as_millis() as u64),
            recovery_scope: RecoveryScope::Held,
            full_period: false,
            max_lease_ms: LEASE_MAX.as_millis() as u64,
            max_locks: LOCKS_DEFAULT,
            max_memory: SPACE_MEMORY_BYTES_DEFAULT,
            max_locks_per_session: LOCKS_PER_SESSION_MAX,
            max_waiting: WAITING_DEFAULT,
            max_waiting_per_session: WAITING_PER_SESSION_MAX,
        }
    }
}

impl SpaceSettings {
    pub fn from_json(json: &[u8]) -> Result<Self, String> {
        serde_json::from_slice::<Self>(json).map_err(|error| error.to_string())?.checked()
    }

    pub fn to_json(self) -> Vec<u8> {
        serde_json::to_vec(&self).expect("it has only numbers and words")
    }

    pub fn with(self, changes: &SettingChanges) -> Result<Self, String> {
        let mut members: SettingChanges =
            serde_json::from_slice(&self.to_json()).expect("it is an object");
        members.extend(changes.clone());
        Self::from_json(Value::Object(members).to_string().as_bytes())
    }

    pub fn max_lease(self) -> Duration {
        Duration::from_millis(self.max_lease_ms)
    }

    /// The error names the flag, which `serve` and `space` have in common.
    pub fn checked(self) -> Result<Self, String> {
        for (flag, count, most) in [
            ("--max-locks", self.max_locks, LOCKS_MAX),
            ("--max-locks-per-session", self.max_locks_per_session, LOCKS_PER_SESSION_MAX),
            ("--max-waiting", self.max_waiting, LOCKS_MAX),
            ("--max-waiting-per-session", self.max_waiting_per_session, WAITING_PER_SESSION_MAX),
        ] {
            if !(1..=most).contains(&count) {
                return Err(format!("{flag} cannot be {count}; use 1 to {most}"));
            }
        }
        Self::check_max_lease(self.max_lease())?;
        let bytes = self.max_memory;
        if bytes < MEMORY_BYTES_MIN {
            let least = MEMORY_BYTES_MIN >> 20;
            return Err(format!("--max-memory cannot be {bytes} bytes; use at least {least}MiB"));
        }
        Ok(self)
    }

    pub fn check_max_lease(lease: Duration) -> Result<(), String> {
        if (LEASE_MIN..=LEASE_MAX).contains(&lease) {
            return Ok(());
        }
        Err(format!("--max-lease cannot be {lease:?}; use {LEASE_MIN:?} to {LEASE_MAX:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_keeps_the_rest_and_is_checked() {
        let change =
            |json: &str| SpaceSettings::default().with(&serde_json::from_str(json).unwrap());
        let changed = SpaceSettings {
            recovery_period_ms: None,
            recovery_scope: RecoveryScope::Shard,
            ..SpaceSettings::default()
        };
        assert_eq!(change(r#"{"recovery_period_ms":null,"recovery_scope":"shard"}"#), Ok(changed));
        assert!(change(r#"{"max_locks":0}"#).unwrap_err().contains("--max-locks"));
        assert!(change(r#"{"max_lokcs":9}"#).unwrap_err().contains("max_lokcs"));
    }
}
