//! Where answers wait for the futures that asked.

use std::task::{Poll, Waker};

use slab::Slab;

use crate::client::Error;

/// Names one operation: an index, and a serial number that tells it from the index's earlier
/// users. So a list may keep a ticket whose future is gone; answering it does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub(super) u64);

impl Ticket {
    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

struct Record {
    ticket: Ticket,
    answer: Option<Result<(), Error>>,
    waker: Option<Waker>,
}

/// Dropping a waker may drop a task, and with it a guard, which takes the mutex. So a waker that
/// is no longer needed is handed out through `stale`, to be dropped once the mutex is free.
#[derive(Default)]
pub struct Tickets {
    records: Slab<Record>,
    serial: u32,
    pub(super) woken: Vec<Waker>,
}

impl Tickets {
    pub(super) fn len(&self) -> usize {
        self.records.len()
    }

    pub(super) fn issue(&mut self) -> Ticket {
        self.serial = self.serial.wrapping_add(1);
        let ticket = Ticket(u64::from(self.serial) << 32 | self.records.vacant_key() as u64);
        self.records.insert(Record { ticket, answer: None, waker: None });
        ticket
    }

    pub(super) fn issue_answered(&mut self, answer: Result<(), Error>) -> Ticket {
        let ticket = self.issue();
        self.answer(ticket, answer);
        ticket
    }

    /// Issues a ticket into a list, which sheds its dead ones rather than grow.
    pub(super) fn issue_into(&mut self, list: &mut Vec<Ticket>) -> Ticket {
        if list.len() == list.capacity() {
            list.retain(|&ticket| self.is_awaited(ticket));
        }
        let ticket = self.issue();
        list.push(ticket);
        ticket
    }

    pub(super) fn is_awaited(&self, ticket: Ticket) -> bool {
        let record = self.records.get(ticket.index());
        record.is_some_and(|record| record.ticket == ticket && record.answer.is_none())
    }

    /// Only a ticket's first answer counts.
    pub(super) fn answer(&mut self, ticket: Ticket, answer: Result<(), Error>) {
        if self.is_awaited(ticket) {
            let record = &mut self.records[ticket.index()];
            record.answer = Some(answer);
            self.woken.extend(record.waker.take());
        }
    }

    pub(super) fn fail_all(&mut self, error: &Error) {
        for (_, record) in &mut self.records {
            record.answer.get_or_insert_with(|| Err(error.clone()));
            self.woken.extend(record.waker.take());
        }
    }

    /// Takes the answer, which ends the ticket, or arranges for `waker` to hear of it.
    pub fn poll(
        &mut self,
        ticket: Ticket,
        waker: &Waker,
        stale: &mut Option<Waker>,
    ) -> Poll<Result<(), Error>> {
        let record = &mut self.records[ticket.index()];
        if let Some(answer) = record.answer.take() {
            self.discard(ticket, stale);
            return Poll::Ready(answer);
        }
        if !record.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            *stale = record.waker.replace(waker.clone());
        }
        Poll::Pending
    }

    /// Ends a ticket, and gives the answer that nobody took.
    pub fn discard(
        &mut self,
        ticket: Ticket,
        stale: &mut Option<Waker>,
    ) -> Option<Result<(), Error>> {
        let record = self.records.remove(ticket.index());
        *stale = record.waker;
        record.answer
    }
}
