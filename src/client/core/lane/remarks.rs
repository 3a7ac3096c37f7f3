//! What a session says about a lock without asking for it: its name, and who has it (M4, M5).

use std::collections::VecDeque;

use super::Lane;
use crate::client::core::{Part, Ticket};
use crate::client::{Error, Event};
use crate::model::limits::{INQUIRIES_MAX, LOCK_NAME_BYTES_MAX};
use crate::model::{LockId, LockNames, LockState, Party, Refusal};
use crate::wire::{Inspection, LockRemark};

#[derive(Default)]
pub struct Remarks {
    /// Whether the shard on this connection takes them.
    are_taken: bool,
    names: LockNames,
    /// Oldest first. With no ticket, the answer is an event.
    inquiries: VecDeque<(LockId, Option<Ticket<LockState>>)>,
    /// Of the answer that is arriving.
    holders: Vec<Party>,
    waiters: Vec<Party>,
}

impl Lane {
    /// Text that stands for a number is no name, and needs none.
    pub fn name_lock(&mut self, lock: LockId, name: &str) {
        let is_in_use = |lock| {
            let entry = self.ledger.get(super::HoldKey { lock, from: None });
            entry.hold.is_some() || entry.pending.is_some()
        };
        if name.len() <= LOCK_NAME_BYTES_MAX
            && self.remarks.names.get(lock).is_none()
            && lock == LockId::named(name)
            && self.remarks.names.insert(lock, name, is_in_use)
            && self.remarks.are_taken
        {
            self.link.send(LockRemark::Name(name));
        }
    }

    pub fn inspect(
        &mut self,
        lock: LockId,
        ticket: Option<Ticket<LockState>>,
    ) -> Result<(), Error> {
        if self.link.is_up() && !self.remarks.are_taken {
            return Err(Error::Unsupported);
        }
        if self.remarks.inquiries.len() >= INQUIRIES_MAX && !self.link.is_up() {
            self.remarks.inquiries.retain(|it| it.1.as_ref().is_none_or(Ticket::is_awaited));
        }
        if self.remarks.inquiries.len() >= INQUIRIES_MAX {
            return Err(Error::Refused(Refusal::Limit));
        }
        self.remarks.inquiries.push_back((lock, ticket));
        self.link.send(LockRemark::Inspect(lock));
        Ok(())
    }

    pub fn inspect_for_user(&mut self, lock: LockId) -> Result<Ticket<LockState>, Error> {
        self.standing.check_alive()?;
        let ticket = Ticket::new();
        self.inspect(lock, Some(ticket.clone())).map(|()| ticket)
    }

    pub(super) fn restate_remarks(&mut self, are_taken: bool) {
        let remarks = &mut self.remarks;
        (remarks.are_taken, remarks.holders, remarks.waiters) = (are_taken, Vec::new(), Vec::new());
        if !are_taken {
            return self.refuse_inquiries(&Error::Unsupported);
        }
        remarks.names.iter().for_each(|(_, name)| self.link.send(LockRemark::Name(name)));
        remarks.inquiries.iter().for_each(|it| self.link.send(LockRemark::Inspect(it.0)));
    }

    pub(super) fn refuse_inquiries(&mut self, error: &Error) {
        while let Some(lock) = self.remarks.inquiries.front().map(|it| it.0) {
            let event = self.answer_inquiry(lock, Err(error.clone()));
            self.events.extend(event);
        }
    }

    #[cold]
    pub(super) fn handle_inspection(&mut self, part: Inspection) -> Option<Event> {
        let remarks = &mut self.remarks;
        match (part, remarks.inquiries.front()) {
            (_, None) => {}
            (Inspection::Holder(party), _) => remarks.holders.push(party),
            (Inspection::Waiter(party), _) => remarks.waiters.push(party),
            (Inspection::End { holders, waiters }, Some(&(lock, _))) => {
                let state = LockState {
                    lock,
                    holders: std::mem::take(&mut remarks.holders),
                    waiters: std::mem::take(&mut remarks.waiters),
                    holder_count: holders as usize,
                    waiter_count: waiters as usize,
                };
                return self.answer_inquiry(lock, Ok(state));
            }
        }
        None
    }

    fn answer_inquiry(&mut self, lock: LockId, result: Result<LockState, Error>) -> Option<Event> {
        let Some(ticket) = self.remarks.inquiries.pop_front()?.1 else {
            return Some(Event::Inspected { lock, result: result.map(Box::new) });
        };
        ticket.answer(result, &mut self.woken);
        None
    }

    pub(super) fn move_remarks<P: Part>(&mut self, successors: &mut [P]) {
        let (Remarks { names, inquiries, .. }, shards) =
            (std::mem::take(&mut self.remarks), successors.len());
        for (lock, name) in names.iter() {
            successors[lock.shard(shards)].lane_mut().name_lock(lock, name);
        }
        for inquiry in inquiries {
            successors[inquiry.0.shard(shards)].lane_mut().remarks.inquiries.push_back(inquiry);
        }
    }
}
