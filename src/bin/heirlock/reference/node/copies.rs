//! What a backup keeps for its primaries.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::{Rc, Weak};

use bytes::Bytes;
use heirlock::{NodeId, SessionId};
use tokio::sync::{Mutex, Notify};

use crate::reference::Stripe;
use crate::reference::net::Writer;
use crate::reference::rpc::{Message, Verb};
use crate::reference::store::Volume;

/// Sessions that one node keeps copies for.
const ESTATES_MAX: usize = 16;

/// One session's copies. That it exists says that the mirror is unbroken since it was opened.
pub struct Estate {
    node: NodeId,
    stream: u64,
    /// Claiming has begun, so it takes nothing more.
    pub sealed: Cell<bool>,
    pub stripes: RefCell<HashMap<Stripe, Bytes>>,
    /// Held by the task that is claiming and flushing it.
    pub executor: Mutex<()>,
}

pub struct Copies {
    node: NodeId,
    volume: Volume,
    stripes_max: usize,
    estates: RefCell<BTreeMap<SessionId, Rc<Estate>>>,
    connections: RefCell<Vec<Weak<Writer>>>,
    resigned: Cell<bool>,
    pub opened: Notify,
}

impl Copies {
    pub fn new(node: NodeId, volume: Volume, stripes_max: usize) -> Self {
        let (estates, connections, resigned, opened) = Default::default();
        Self { node, volume, stripes_max, estates, connections, resigned, opened }
    }

    pub fn get(&self, session: SessionId) -> Option<Rc<Estate>> {
        self.estates.borrow().get(&session).cloned()
    }

    pub fn forget(&self, session: SessionId) {
        self.estates.borrow_mut().remove(&session);
    }

    /// The sessions that must be over, since their node has a later one.
    pub fn superseded(&self) -> Vec<SessionId> {
        let estates = self.estates.borrow();
        let has_successor =
            |session, node| estates.range(session..).skip(1).any(|(_, it)| it.node == node);
        estates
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
        self.connections
            .take()
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|writer| writer.hang_up());
        self.estates.borrow().keys().copied().collect()
    }

    pub fn answer(&self, call: Message) -> Message {
        let [session, stream, word] = call.words;
        let (session, estate) = (SessionId::new(session), self.get(SessionId::new(session)));
        if self.resigned.get() || estate.as_ref().is_some_and(|it| it.sealed.get()) {
            return Message::refusal("the backup is leaving, or takes this session for dead");
        }
        match (call.verb, estate) {
            // One that was given up on may still arrive, and must not wipe its successor.
            (Verb::Open, earlier) if earlier.as_ref().is_none_or(|it| it.stream < stream) => {
                self.open(session, stream, word, &call.data)
            }
            (Verb::Keep, Some(estate)) if estate.stream == stream => {
                self.keep(&estate, word, call.data)
            }
            (Verb::Drop, Some(estate)) if estate.stream == stream => {
                estate.stripes.borrow_mut().remove(&word);
                Message::done()
            }
            _ => {
                Message::refusal("this is a cache node's mirror port, and that stream is not open")
            }
        }
    }

    fn open(&self, session: SessionId, stream: u64, nodes: u64, volume: &[u8]) -> Message {
        let (node, backup) = ((nodes >> 32) as NodeId, nodes as NodeId);
        let mut estates = self.estates.borrow_mut();
        if backup != self.node {
            return Message::refusal(format!(
                "this is node {}, not {backup}; check --backup",
                self.node
            ));
        } else if volume != self.volume.id.to_le_bytes() {
            return Message::refusal("the backup uses another volume; check --store");
        } else if estates.len() >= ESTATES_MAX && !estates.contains_key(&session) {
            return Message::refusal(format!("the backup has {ESTATES_MAX} primaries already"));
        }
        let (sealed, stripes, executor) = Default::default();
        estates.insert(session, Rc::new(Estate { node, stream, sealed, stripes, executor }));
        self.opened.notify_one();
        Message::new(Verb::Done, [self.stripes_max as u64, 0, 0])
    }

    fn keep(&self, estate: &Estate, stripe: Stripe, data: Bytes) -> Message {
        let mut stripes = estate.stripes.borrow_mut();
        let has_room = stripes.len() < self.stripes_max || stripes.contains_key(&stripe);
        if !has_room || data.is_empty() || data.len() != self.volume.stripe_bytes(stripe) {
            return Message::refusal("the copy is of no stripe, or one too many");
        }
        stripes.insert(stripe, data);
        Message::done()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_changes_a_later_stream_or_a_sealed_estate() {
        let copies = Copies::new(2, Volume { id: 7, bytes: 1 }, 1);
        let ask = |verb, stream, word, data: &'static [u8]| {
            copies.answer(Message::new(verb, [100, stream, word]).with(data.into())).verb
        };
        let open = |stream| ask(Verb::Open, stream, 1 << 32 | 2, &[7, 0, 0, 0]);
        assert_eq!([open(2), ask(Verb::Keep, 2, 0, b"1")], [Verb::Done; 2]);
        assert_eq!(
            [open(1), ask(Verb::Keep, 1, 0, b"2"), ask(Verb::Drop, 1, 0, b"")],
            [Verb::Refused; 3]
        );

        let estate = copies.get(SessionId::new(100)).unwrap();
        estate.sealed.set(true);
        assert_eq!(
            [open(3), ask(Verb::Keep, 2, 0, b"3"), ask(Verb::Drop, 2, 0, b"")],
            [Verb::Refused; 3]
        );
        assert_eq!(estate.stripes.borrow()[&0], b"1"[..]);
    }
}
