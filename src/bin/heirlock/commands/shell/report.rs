//! What the shell prints, for a script and for a person.

use std::fmt;

use heirlock::internals::model::RESTORE_NODE;
use heirlock::{Backup, ByteRange, Grant, LockState, Member, Mode, NodeId, Refusal, SessionId};
use serde_json::{Value, json};

use super::command::HELP;
use super::listing::{member_json, member_prose, state_json, state_prose};
use crate::commands::printer::escape_controls;
use crate::commands::ranges;

/// The lock that an event is about, as it was typed, and its bytes if they are to be shown.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub name: &'a str,
    pub range: Option<ByteRange>,
}

impl<'a> Subject<'a> {
    /// A whole lock has no range, unless the command has named one.
    pub fn new(name: &'a str, range: ByteRange, is_named: bool) -> Self {
        Self { name, range: (is_named || !range.is_whole()).then_some(range) }
    }

    fn add_to(self, mut event: Value) -> Value {
        event["lock"] = self.name.into();
        if let Some(range) = self.range {
            event["range"] = range.to_string().into();
        }
        event
    }
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)?;
        self.range.map_or(Ok(()), |range| write!(formatter, " {range}"))
    }
}

#[derive(Clone, Copy)]
pub enum Report<'a> {
    Ready {
        node: NodeId,
        session: SessionId,
    },
    Granted {
        lock: Subject<'a>,
        grant: Grant,
        /// Empty unless it is unrecovered only in part.
        unrecovered_ranges: &'a [ByteRange],
        wants_value: bool,
    },
    Queued {
        lock: Subject<'a>,
    },
    Refused {
        lock: Subject<'a>,
        reason: Refusal,
    },
    Recall {
        lock: Subject<'a>,
        wanted: Mode,
    },
    Released {
        lock: Subject<'a>,
    },
    Downgraded {
        lock: Subject<'a>,
    },
    NodeFailed {
        node: NodeId,
        session: SessionId,
        naming: Option<u64>,
    },
    Done {
        session: SessionId,
    },
    GaveUp {
        session: SessionId,
    },
    VerdictRefused {
        session: SessionId,
        reason: Refusal,
    },
    BackupSet {
        backup: Backup,
    },
    KnowledgeLost {
        node: NodeId,
        session: SessionId,
    },
    Members(&'a [Member]),
    /// `joined`, `changed` or `left`.
    Member(&'static str, &'a Member),
    Watching,
    Published,
    BackupAbsent {
        node: NodeId,
    },
    BackupPresent {
        node: NodeId,
    },
    Inspected {
        lock: &'a str,
        state: &'a LockState,
    },
    Jeopardy,
    Resumed,
    Closed,
    Lost,
    Error {
        line: u64,
        cause: &'a anyhow::Error,
    },
    Help,
}

impl Report<'_> {
    /// `None` for what only a person is told: a script sees one answer to each command.
    pub fn to_json(self) -> Option<String> {
        let object = match self {
            Self::Queued { .. } | Self::Closed => return None,
            Self::Ready { node, session } => {
                json!({"event": "ready", "node": node, "session": session.to_string()})
            }
            Self::Granted { lock, grant, unrecovered_ranges, wants_value } => {
                let mut object = lock.add_to(json!({"event": "granted"}));
                object["mode"] = grant.mode.name().into();
                object["token"] = grant.token.to_string().into();
                for (flag, is_set) in flags(&grant) {
                    object[flag] = is_set.into();
                }
                if !unrecovered_ranges.is_empty() {
                    let ranges = unrecovered_ranges.iter().map(ToString::to_string);
                    object["unrecovered_ranges"] = ranges.collect();
                }
                if wants_value {
                    object["value"] = grant.value.map(hex::encode).into();
                }
                object
            }
            Self::Refused { lock, reason } => {
                let mut object = lock.add_to(json!({"event": "refused"}));
                object["reason"] = reason.name().into();
                object
            }
            Self::Recall { lock, wanted } => {
                let mut object = lock.add_to(json!({"event": "recall"}));
                object["mode"] = wanted.name().into();
                object
            }
            Self::Released { lock } => lock.add_to(json!({"event": "released"})),
            Self::Downgraded { lock } => lock.add_to(json!({"event": "downgraded"})),
            Self::NodeFailed { node, session, naming } => json!({
                "event": "node-failed",
                "node": node,
                "session": session.to_string(),
                "naming": naming.map(|it| it.to_string()),
            }),
            Self::Members(members) => {
                json!({"event": "members", "members": Vec::from_iter(members.iter().map(member_json))})
            }
            Self::Member(change, member) => {
                json!({"event": format!("member-{change}"), "member": member_json(member)})
            }
            Self::Watching => json!({"event": "watching"}),
            Self::Published => json!({"event": "published"}),
            Self::BackupAbsent { node } => json!({"event": "backup-absent", "node": node}),
            Self::BackupPresent { node } => json!({"event": "backup-present", "node": node}),
            Self::Inspected { lock, state } => state_json(lock, state),
            Self::Done { session } => json!({"event": "done", "session": session.to_string()}),
            Self::GaveUp { session } => json!({"event": "gave-up", "session": session.to_string()}),
            Self::VerdictRefused { session, reason } => {
                json!({"event": "refused", "session": session.to_string(), "reason": reason.name()})
            }
            Self::BackupSet { backup } => json!({
                "event": "backup-set",
                "backup": backup.node(),
                "write_through": backup == Backup::WriteThrough,
            }),
            Self::KnowledgeLost { node, session } => {
                json!({"event": "knowledge-lost", "node": node, "session": session.to_string()})
            }
            Self::Jeopardy => json!({"event": "jeopardy"}),
            Self::Resumed => json!({"event": "resumed"}),
            Self::Lost => json!({"event": "lost"}),
            Self::Error { line, cause } => {
                json!({"event": "error", "message": cause.to_string(), "line": line})
            }
            Self::Help => json!({"event": "help", "message": HELP}),
        };
        Some(object.to_string())
    }

    pub fn to_prose(self) -> String {
        let text = match self {
            Self::Help => return HELP.into(),
            Self::Ready { node, session } => format!("ready as node {node}, session {session}"),
            Self::Granted { lock, grant, unrecovered_ranges, wants_value } => {
                let mut parts =
                    vec![format!("granted {lock} {}, token {}", grant.mode, grant.token)];
                parts.extend(flags(&grant).iter().filter(|it| it.1).map(|it| match it.0 {
                    "unrecovered" if !unrecovered_ranges.is_empty() => {
                        format!("unrecovered in {}", ranges::list(unrecovered_ranges))
                    }
                    flag => flag.into(),
                }));
                if wants_value {
                    let value = grant.value.map_or("invalid".into(), hex::encode);
                    parts.push(format!("value {value}"));
                }
                parts.join(", ")
            }
            Self::Queued { lock } => format!("waiting for {lock}"),
            Self::Refused { lock, reason } => format!("refused {lock}: {reason}"),
            Self::Recall { lock, wanted } => format!("recall {lock}: someone wants {wanted}"),
            Self::Released { lock } => format!("released {lock}"),
            Self::Downgraded { lock } => format!("downgraded {lock}"),
            Self::Members(members) => {
                let lines = members.iter().map(|it| escape_controls(&member_prose(it)));
                return Vec::from_iter(lines).join("\n");
            }
            Self::Member(change, member) => format!("{change}: {}", member_prose(member)),
            Self::Watching => "watching".into(),
            Self::Published => "published".into(),
            Self::BackupAbsent { node } => format!("the backup, node {node}, has no session"),
            Self::BackupPresent { node } => format!("the backup, node {node}, has joined"),
            Self::Inspected { lock, state } => state_prose(lock, state),
            Self::NodeFailed { node, session, .. } => {
                format!("node {node} failed: claim its locks, then say `done {session}`")
            }
            Self::Done { session } => format!("done with session {session}"),
            Self::GaveUp { session } => format!("gave up on session {session}"),
            Self::VerdictRefused { session, reason } => {
                format!("refused for session {session}: {reason}")
            }
            Self::BackupSet { backup: Backup::Node(node) } => format!("backup is node {node}"),
            Self::BackupSet { backup: Backup::WriteThrough } => "writing through".into(),
            Self::BackupSet { .. } => "no backup".into(),
            Self::KnowledgeLost { node: RESTORE_NODE, .. } => {
                "knowledge lost: the server's record has been restored from an old copy".into()
            }
            Self::KnowledgeLost { node, session } => format!(
                "knowledge lost: the server cannot name the locks that node {node} left \
                 unrecovered in session {session}"
            ),
            Self::Jeopardy => "jeopardy: the lease has run out; stop using every lock".into(),
            Self::Resumed => "resumed: every lock still stands".into(),
            Self::Closed => "closed".into(),
            Self::Lost => "lost".into(),
            Self::Error { line, cause } => format!("error in line {line}: {cause}"),
        };
        escape_controls(&text)
    }
}

fn flags(grant: &Grant) -> [(&'static str, bool); 4] {
    [
        ("inherited", grant.inherited_from.is_some()),
        ("unrecovered", grant.unrecovered),
        ("unverified", grant.unverified),
        ("suspect", grant.suspect),
    ]
}
