//! Says who is in the way, since they may be gone by the time that anyone reads the message.

use heirlock::internals::model::Time;
use heirlock::{Error, Event, LockId, LockState, Member};

use super::session::Session;
use crate::commands::printer::escape_controls;

pub const HINT: &str = "`heirlock locks` shows who has it";

/// None if the server does not answer at once.
pub fn describe(session: &mut Session, lock: LockId) -> Option<String> {
    match session.connection.inspect(lock).and_then(|()| session.connection.list_members()) {
        Err(Error::Unsupported) => return Some(HINT.into()),
        asked => asked.ok()?,
    }
    let (give_up_at, mut state, mut members) = (session.start_parting(), None, None);
    while Time::now() < give_up_at {
        session.wait(None, give_up_at).ok()?;
        while let Some(event) = session.connection.next_event() {
            match event {
                Event::Inspected { result, .. } => state = Some(result.ok()?),
                Event::Members { result, .. } => members = Some(result.ok()?),
                _ => {}
            }
        }
        if let (Some(state), Some(members)) = (&state, &members) {
            return Some(word(state, members));
        }
    }
    None
}

fn word(state: &LockState, members: &[Member]) -> String {
    let Some(holder) = state.holders.first() else {
        return "nobody holds it, but a recovery or a restarted server holds it back; see `heirlock locks`".into();
    };
    let mut text = format!("it is held in {} by node {}", holder.mode, holder.node);
    let member = members.iter().find(|it| it.session == holder.session && !it.label.is_empty());
    text.extend(member.map(|it| format!(", {}", escape_controls(&it.label))));
    text.extend((state.holder_count > 1).then(|| format!(", and {} more", state.holder_count - 1)));
    text + "; see `heirlock locks`"
}
