//! Says who is in the way, since they may be gone by the time that anyone reads the message.

use heirlock::internals::model::Time;
use heirlock::internals::wire::operator::Text;
use heirlock::{Error, Event, LockId, LockState, Member, Party, SessionId};

use super::Args;
use super::session::Session;
use crate::commands::printer::escape_controls;
use crate::commands::ranges::on_bytes;

pub const HINT: &str = "`heirlock locks` shows who has it";

/// None if the server does not answer at once.
pub fn describe(session: &mut Session, lock: LockId, args: &Args) -> Option<String> {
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
            return Some(word(state, members, args, session.connection.session()));
        }
    }
    None
}

fn word(state: &LockState, members: &[Member], args: &Args, own: Option<SessionId>) -> String {
    let range = args.range();
    let who = |party: &Party| {
        let member = members.iter().find(|it| it.session == party.session && !it.label.is_empty());
        let label = member.map_or(String::new(), |it| format!(", {}", escape_controls(&it.label)));
        let bytes = on_bytes(Text::unless_whole(party.range));
        format!("in {}{bytes} by node {}{label}", party.mode, party.node)
    };
    let holders = Vec::from_iter(state.holders.iter().filter(|it| it.range.overlaps(range)));
    let unlisted = state.holder_count - state.holders.len();
    let blocker = holders.iter().find(|it| !it.mode.fits(args.mode));
    let mut ahead = state.waiters.iter().take_while(|it| Some(it.session) != own);
    let text = match (blocker.or(holders.first()), ahead.find(|it| it.range.overlaps(range))) {
        (Some(holder), _) => {
            match holders.len() - 1 + if range.is_whole() { unlisted } else { 0 } {
                0 => format!("it is held {}", who(holder)),
                more => format!("it is held {}, and {more} more", who(holder)),
            }
        }
        (None, _) if unlisted > 0 => return HINT.into(),
        (None, Some(waiter)) if !state.holders.is_empty() => {
            format!("it was first asked for {}", who(waiter))
        }
        (None, _) => "nobody holds it, but a recovery or a restarted server holds it back".into(),
    };
    text + "; see `heirlock locks`"
}
