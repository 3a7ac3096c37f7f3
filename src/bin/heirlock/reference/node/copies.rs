//! What a backup keeps for its primaries.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::{Rc, Weak};

use bytes::Bytes;
use heirlock::{NodeId, SessionId};
use tokio::sync::{Mutex, Notify};

use crate::reference::Stripe;
use crate::reference::net::Writer;
use crate::reference::rpc::{Answer, Call, StreamId};
use crate::reference::store::Volume;

/// Sessions that one node keeps copies for.
const PRIMARIES_MAX: usize = 16;

/// One session's copies. That it exists says that the mirror is unbroken since it was opened.
#[derive(Default)]
pub struct Copies {
    node: NodeId,
    stream: u64,
    /// Claiming has begun, so it takes nothing more.
    pub sealed: Cell<bool>,
    pub stripes: RefCell<HashMap<Stripe, Bytes>>,
    /// Held by the task that is claiming and flushing it.
    pub recovering: Mutex<()>,
}

pub struct Primaries {
    node: NodeId,
    volume: Volume,
    stripes_max: usize,
    sessions: RefCell<BTreeMap<SessionId, Rc<Copies>>>,
    connections: RefCell<Vec<Weak<Writer>>>,
    resigned: Cell<bool>,
    pub opened: Notify,
}

impl Primaries {
    pub fn new(node: NodeId, volume: Volume, stripes_max: usize) -> Self {
        let (sessions, connections, resigned, opened) = Default::default();
        Self { node, volume, stripes_max, sessions, connections, resigned, opened }
    }

    pub fn get(&self, session: SessionId) -> Option<Rc<Copies>> {
        self.sessions.borrow().get(&session).cloned()
    }

    pub fn forget(&self, session: SessionId) {
        self.sessions.borrow_mut().remove(&session);
    }

    /// The sessions that must be over, since their node has a later one.
    pub fn superseded(&self) -> Vec<SessionId> {
        let sessions = self.sessions.borrow();
        let has_successor =
            |session, node| sessions.range(session..).skip(1).any(|(_, it)| it.node == node);
        sessions
            .iter()
            .filter(|&(&session, it)| has_successor(session, it.node))
            .map(|(&it, _)| it)
            .collect()
    }

    pub fn note_connection(&self, writer: &Rc<Writer>) {
        let mut connections = self.connections.borrow_mut();
        connections.retain(|it| it.strong_count() > 0);
        connections.push(Rc::downgrade(writer));
    }

    /// Breaks every mirror, so that each primary flushes and un-names this node. Returns them.
    pub fn resign(&self) -> Vec<SessionId> {
        self.resigned.set(true);
        self.connections.take().iter().filter_map(Weak::upgrade).for_each(|it| it.hang_up());
        self.sessions.borrow().keys().copied().collect()
    }

    pub fn answer(&self, call: Call) -> Answer {
        let not_open = "this is a cache node's mirror port, and that stream is not open";
        let (Call::Open { stream, .. } | Call::Keep { stream, .. } | Call::Drop { stream, .. }) =
            call
        else {
            return Answer::refusal(not_open);
        };
        let copies = self.get(stream.session);
        if self.resigned.get() || copies.as_ref().is_some_and(|it| it.sealed.get()) {
            return Answer::refusal("the backup is leaving, or takes this session for dead");
        }
        // One that was given up on may still arrive, and must not wipe its successor.
        let is_newer = copies.as_ref().is_none_or(|it| it.stream < stream.number);
        match (call, copies.filter(|it| it.stream == stream.number)) {
            (Call::Open { primary, backup, volume, .. }, _) if is_newer => {
                self.open(stream, primary, backup, volume)
            }
            (Call::Keep { stripe, data, .. }, Some(copies)) => self.keep(&copies, stripe, data),
            (Call::Drop { stripe, .. }, Some(copies)) => {
                copies.stripes.borrow_mut().remove(&stripe);
                Answer::DONE
            }
            _ => Answer::refusal(not_open),
        }
    }

    fn open(&self, stream: StreamId, node: NodeId, backup: NodeId, volume: u32) -> Answer {
        let (own, mut sessions) = (self.node, self.sessions.borrow_mut());
        if backup != own {
            return Answer::refusal(format!("this is node {own}, not {backup}; check --backup"));
        } else if volume != self.volume.id {
            return Answer::refusal("the backup uses another volume; check --store");
        } else if sessions.len() >= PRIMARIES_MAX && !sessions.contains_key(&stream.session) {
            return Answer::refusal(format!("the backup has {PRIMARIES_MAX} primaries already"));
        }
        let copies = Copies { node, stream: stream.number, ..Copies::default() };
        sessions.insert(stream.session, Rc::new(copies));
        self.opened.notify_one();
        Answer::Opened { copies_max: self.stripes_max }
    }

    fn keep(&self, copies: &Copies, stripe: Stripe, data: Bytes) -> Answer {
        let mut stripes = copies.stripes.borrow_mut();
        let has_room = stripes.len() < self.stripes_max || stripes.contains_key(&stripe);
        if !has_room || !self.volume.fits(stripe, &data) {
            return Answer::refusal("the copy is of no stripe, or one too many");
        }
        stripes.insert(stripe, data);
        Answer::DONE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_changes_a_later_stream_or_sealed_copies() {
        let primaries = Primaries::new(2, Volume { id: 7, bytes: 1 }, 1);
        let session = SessionId::new(100);
        let takes = |call| !matches!(primaries.answer(call), Answer::Refused(_));
        let on = |number| StreamId { session, number };
        let open = |it| takes(Call::Open { stream: on(it), primary: 1, backup: 2, volume: 7 });
        let keep =
            |it, byte| takes(Call::Keep { stream: on(it), stripe: 0, data: vec![byte].into() });
        let drop = |it| takes(Call::Drop { stream: on(it), stripe: 0 });
        assert_eq!([open(2), keep(2, 1)], [true; 2]);
        assert_eq!([open(1), keep(1, 2), drop(1)], [false; 3]);

        let copies = primaries.get(session).unwrap();
        copies.sealed.set(true);
        assert_eq!([open(3), keep(2, 3), drop(2)], [false; 3]);
        assert_eq!(copies.stripes.borrow()[&0], [1][..]);
    }
}
