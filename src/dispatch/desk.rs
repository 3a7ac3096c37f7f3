//! On the control thread: the connections that wait for the catalog of spaces, which the record's
//! writer keeps. They are stewards, and clients of a space that this server has not heard of.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Admitted;
use crate::model::limits::{OPERATORS_MAX, SPACE_LOOK_UPS_MAX};
use crate::model::{Origin, SessionId, SpaceName};
use crate::transport::{Outbox, PeerId};
use crate::wire::operator::{Answer, to_json};
use crate::wire::spaces::{Listed, SpaceQuery};
use crate::wire::{Deframer, Fault, Features, Message, Rejection, Welcome};

/// Pairs a question to the catalog with its answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// A space, and whether they may order. Each kind has limits of its own, so that none keeps another out.
type Kind = (SpaceName, bool);

struct Steward {
    deframer: Deframer,
    /// It sees only this one, unless that is `default`.
    space: SpaceName,
    may_order: bool,
    from: Option<Origin>,
    is_waiting: bool,
}

#[derive(Default)]
pub struct Desk {
    stewards: BTreeMap<PeerId, Steward>,
    /// Each with the last ticket from before it came. Only a later look proves its space absent.
    strangers: BTreeMap<PeerId, (Ticket, Admitted)>,
    /// The one look that is under way for them.
    look: Option<Ticket>,
    /// Stewards' questions that are under way, and whose they are. Their connections may have gone.
    asked: BTreeMap<Ticket, (Kind, Option<PeerId>)>,
    last: Ticket,
    questions: VecDeque<(Ticket, SpaceQuery)>,
}

impl Desk {
    pub fn has(&self, peer: PeerId) -> bool {
        self.stewards.contains_key(&peer) || self.strangers.contains_key(&peer)
    }

    pub fn poll(&mut self) -> Option<(Ticket, SpaceQuery)> {
        self.questions.pop_front()
    }

    /// Another server may just have made its space. With no room it is closed, and tries again.
    pub fn look_up(&mut self, peer: PeerId, admitted: Admitted, out: &mut Outbox) {
        if self.strangers.len() >= SPACE_LOOK_UPS_MAX {
            return out.close(peer);
        }
        self.strangers.insert(peer, (self.last, admitted));
        self.look_if_due();
    }

    fn look_if_due(&mut self) {
        if self.look.is_none() && !self.strangers.is_empty() {
            self.look = Some(self.ask(SpaceQuery::List));
        }
    }

    fn ask(&mut self, query: SpaceQuery) -> Ticket {
        self.last.0 += 1;
        self.questions.push_back((self.last, query));
        self.last
    }

    pub fn admit_steward(
        &mut self,
        peer: PeerId,
        Admitted { hello, from, received }: Admitted,
        may_order: bool,
        shards: usize,
        out: &mut Outbox,
    ) {
        let is_alike = |it: &&Steward| (it.space, it.may_order) == (hello.space, may_order);
        if self.stewards.values().filter(is_alike).count() >= OPERATORS_MAX {
            Rejection::from(Fault::Limit).encode(out.to(peer));
            return out.close(peer);
        }
        let (session, features) = (SessionId::new(0), hello.features & Features::SPACES);
        Welcome { cluster: 0, epoch: 0, shards, session, node: 0, features }.encode(out.to(peer));
        let (deframer, space) = (Deframer::default(), hello.space);
        self.stewards.insert(peer, Steward { deframer, space, may_order, from, is_waiting: false });
        let mut rest = &received[..];
        crate::wire::split_frame(&mut rest).expect("it starts with the hello");
        self.handle_bytes(peer, rest, out);
    }

    pub fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        let outcome = match self.stewards.get_mut(&peer) {
            Some(steward) => {
                let mut deframer = std::mem::take(&mut steward.deframer);
                let outcome = deframer.feed(bytes, |batch| {
                    batch.into_iter().try_for_each(|(frame, body)| {
                        self.handle_query(peer, SpaceQuery::decode(frame, body)?, out)
                    })
                });
                self.stewards.get_mut(&peer).expect("it was just found").deframer = deframer;
                outcome
            }
            // Nothing is due before the `Welcome`.
            None => Err(Fault::OutOfOrder),
        };
        if let Err(fault) = outcome {
            Rejection::from(fault).encode(out.to(peer));
            out.close(peer);
            self.forget(peer);
        }
    }

    fn handle_query(
        &mut self,
        peer: PeerId,
        query: SpaceQuery,
        out: &mut Outbox,
    ) -> Result<(), Fault> {
        let steward = self.stewards.get_mut(&peer).expect("the caller has checked");
        let kind = (steward.space, steward.may_order);
        let refusal = match steward {
            Steward { is_waiting: true, .. } => return Err(Fault::OutOfOrder),
            _ if self.asked.values().filter(|it| it.0 == kind).count() >= OPERATORS_MAX => {
                return Err(Fault::Limit);
            }
            _ if query == SpaceQuery::List => None,
            Steward { may_order: false, .. } => Some(Answer::ONLY_OBSERVER),
            Steward { space, .. } if !space.is_default() => {
                Some(Answer::Error(b"only an operator of `default` manages spaces and servers"))
            }
            Steward { from, .. } => {
                let order = String::from_utf8_lossy(&to_json(&query)).into_owned();
                tracing::warn!(%order, from = from.map(tracing::field::display), "an operator's order");
                None
            }
        };
        if let Some(refusal) = refusal {
            refusal.encode(out.to(peer));
            return Ok(());
        }
        steward.is_waiting = true;
        let ticket = self.ask(query);
        self.asked.insert(ticket, (kind, Some(peer)));
        Ok(())
    }

    /// Returns the clients that need wait no longer: this server now knows what the catalog does.
    pub fn handle_answer(
        &mut self,
        ticket: Ticket,
        answer: &Result<Arc<[Listed]>, String>,
        out: &mut Outbox,
    ) -> Vec<(PeerId, Admitted)> {
        if let Some((_, Some(peer))) = self.asked.remove(&ticket) {
            let steward = self.stewards.get_mut(&peer).expect("its question would be nobody's");
            steward.is_waiting = false;
            steward.send(answer, out.to(peer));
        }
        if self.look.take_if(|it| *it == ticket).is_none() {
            return Vec::new();
        }
        let (due, later): (BTreeMap<_, _>, _) =
            std::mem::take(&mut self.strangers).into_iter().partition(|(_, it)| it.0 < ticket);
        self.strangers = later;
        self.look_if_due();
        due.into_iter().map(|(peer, (_, admitted))| (peer, admitted)).collect()
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.asked.values_mut().for_each(|(_, asker)| _ = asker.take_if(|it| *it == peer));
        self.stewards.remove(&peer);
        self.strangers.remove(&peer);
    }
}

impl Steward {
    fn send(&self, answer: &Result<Arc<[Listed]>, String>, output: &mut Vec<u8>) {
        let rows = match answer {
            Ok(rows) => rows,
            Err(reason) => return Answer::Error(reason.as_bytes()).encode(output),
        };
        let may_see = |row: &&Listed| match row {
            Listed::Space(row) => self.space.is_default() || self.space == row.space.0,
            Listed::Server(_) => true,
            Listed::Unknown => false,
        };
        rows.iter().filter(may_see).for_each(|row| Answer::Row(&to_json(row)).encode(output));
        Answer::End(None).encode(output);
    }
}
