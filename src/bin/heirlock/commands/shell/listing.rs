//! How the shell shows members, and the parties to a lock.

use heirlock::internals::wire::operator::Text;
use heirlock::{Backup, LockState, Member, Party};
use serde_json::{Value, json};

use crate::commands::ranges::on_bytes;

pub fn member_json(member: &Member) -> Value {
    json!({
        "node": member.node,
        "session": member.session.to_string(),
        "backup": member.backup.node(),
        "write_through": member.backup == Backup::WriteThrough,
        "label": member.label,
        "published": hex::encode(&member.published),
    })
}

pub fn member_prose(member: &Member) -> String {
    let mut parts = vec![format!("node {}, session {}", member.node, member.session)];
    parts.extend(Some(member.label.clone()).filter(|it| !it.is_empty()));
    parts.extend(member.backup.node().map(|node| format!("backup {node}")));
    if !member.published.is_empty() {
        parts.push(format!("publishes {}", member.published.escape_ascii()));
    }
    parts.join(", ")
}

pub fn state_json(lock: &str, state: &LockState) -> Value {
    // Named as in `locks --json`.
    let party = |it: &Party, failed_session: &str| {
        let mut object = json!({
            "node": it.node,
            "session": it.session.to_string(),
            "mode": it.mode.name(),
            failed_session: it.inherited_from.map(|from| from.to_string()),
        });
        if !it.range.is_whole() {
            object["range"] = it.range.to_string().into();
        }
        object
    };
    json!({
        "event": "inspected",
        "lock": lock,
        "holders": Vec::from_iter(state.holders.iter().map(|it| party(it, "inherited_from"))),
        "waiters": Vec::from_iter(state.waiters.iter().map(|it| party(it, "claims"))),
        "holder_count": state.holder_count,
        "waiter_count": state.waiter_count,
    })
}

pub fn state_prose(lock: &str, state: &LockState) -> String {
    let list = |parties: &[Party], count: usize| {
        let party = |it: &Party| {
            format!("node {} {}{}", it.node, it.mode, on_bytes(Text::unless_whole(it.range)))
        };
        let mut parts = Vec::from_iter(parties.iter().map(party));
        parts.extend((count > parties.len()).then(|| format!("{} more", count - parties.len())));
        if parts.is_empty() { "nobody".into() } else { parts.join(", ") }
    };
    let holders = list(&state.holders, state.holder_count);
    format!("{lock} is held by {holders}; awaited by {}", list(&state.waiters, state.waiter_count))
}
