//! What etcd's answers mean. Its codes have changed between releases, and its words have not.

use std::error::Error;
use std::path::PathBuf;

use etcd_client::Error::{GRpcStatus, InvalidArgs, InvalidUri, TransportError};

use crate::record::Damage;

// gRPC's codes.
const INVALID_ARGUMENT: i32 = 3;
const NOT_FOUND: i32 = 5;
const PERMISSION_DENIED: i32 = 7;

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    /// Another member may do, or this one later, or a fresh login.
    #[error(
        "etcd does not answer ({0}); check that it has a quorum, and --etcd and its TLS options"
    )]
    Unavailable(String),
    #[error(
        "etcd refuses ({0}); check --etcd, --etcd-user, its password, and its rights to the prefix"
    )]
    Refused(String),
    #[error(
        "etcd has reached its quota, and takes no write; run `etcdctl compact REVISION`, `etcdctl \
         defrag --cluster` and `etcdctl alarm disarm`"
    )]
    Full,
    #[error(
        "etcd has raised its CORRUPT alarm; replace the member that `etcdctl alarm list` names"
    )]
    Corrupt,
    #[error("cannot read {0:?}, which is for etcd: {1}")]
    File(PathBuf, std::io::Error),
    #[error(
        "the record in etcd is damaged or unusable, and was left untouched: {0}. Restore it and run \
         `heirlock record restored`; or remove it, and keep every server stopped for the longest lease"
    )]
    Damaged(#[from] Damage),
    #[error("etcd no longer has this server's lease")]
    NotFound,
    #[error("etcd no longer has this server as the active one")]
    Deposed,
}

impl EtcdError {
    pub(super) fn of(error: etcd_client::Error, could_log_in: bool) -> Self {
        let root = |error: &dyn Error| {
            Some(std::iter::successors(error.source(), |&it| it.source()).last()?.to_string())
        };
        match error {
            GRpcStatus(status) => match root(&status) {
                Some(cause) => Self::Unavailable(cause),
                None => Self::of_status(status.code() as i32, status.message(), could_log_in),
            },
            TransportError(error) => Self::Unavailable(root(&error).unwrap_or(error.to_string())),
            error @ (InvalidArgs(_) | InvalidUri(_)) => Self::Refused(error.to_string()),
            error => Self::Unavailable(error.to_string()),
        }
    }

    pub(super) fn says_logins_are_off(error: &etcd_client::Error) -> bool {
        matches!(error, GRpcStatus(status) if status.message().ends_with("authentication is not enabled"))
    }

    fn of_status(code: i32, message: &str, could_log_in: bool) -> Self {
        let says = |words| message.contains(words);
        // Users or roles have been changed, or logins turned on, since this connection was made.
        let needs_login =
            says("revision of auth store is old") || says("user name is empty") && could_log_in;
        match code {
            _ if says("database space exceeded") => Self::Full,
            _ if says("corrupt cluster") => Self::Corrupt,
            NOT_FOUND => Self::NotFound,
            INVALID_ARGUMENT | PERMISSION_DENIED if !needs_login => Self::Refused(message.into()),
            _ => Self::Unavailable(message.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_another_member_and_another_login_would_not_mend_is_final() {
        let kind = |code, words: &str| {
            let error = EtcdError::of_status(code, &format!("etcdserver: {words}"), true);
            format!("{error:?}").split('(').next().unwrap().to_owned()
        };
        for (code, words, expected) in [
            (9, "rpc not supported for learner", "Unavailable"),
            (14, "rpc not supported for learner", "Unavailable"),
            (9, "not leader", "Unavailable"),
            (8, "too many requests", "Unavailable"),
            (16, "invalid auth token", "Unavailable"),
            (3, "revision of auth store is old", "Unavailable"),
            (3, "user name is empty", "Unavailable"),
            (11, "mvcc: required revision has been compacted", "Unavailable"),
            (8, "mvcc: database space exceeded", "Full"),
            (15, "corrupt cluster", "Corrupt"),
            (3, "authentication failed, invalid user ID or password", "Refused"),
            (7, "permission denied", "Refused"),
            (5, "requested lease not found", "NotFound"),
        ] {
            assert_eq!(kind(code, words), expected, "{words}");
        }
    }
}
