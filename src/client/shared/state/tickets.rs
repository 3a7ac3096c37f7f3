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

struct Stub {
    ticket: Ticket,
    answer: Option<Result<(), Error>>,
    waker: Option<Waker>,
}

/// Dropping a waker may drop a task, and with it a guard, which takes the mutex. So a waker that
/// is no longer needed is handed out through `stale`, to be dropped once the mutex is free.
#[derive(Default)]
pub struct Tickets {
    stubs: Slab<Stub>,
    serial: u32,
    pub(super) woken: Vec<Waker>,
}

impl Tickets {
    pub(super) fn len(&self) -> usize {
        self.stubs.len()
    }

    pub(super) fn issue(&mut self) -> Ticket {
        self.serial = self.serial.wrapping_add(1);
        let ticket = Ticket(u64::from(self.serial) << 32 | self.stubs.vacant_key() as u64);
        self.stubs.insert(Stub { ticket, answer: None, waker: None });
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
        let stub = self.stubs.get(ticket.index());
        stub.is_some_and(|stub| stub.ticket == ticket && stub.answer.is_none())
    }

    /// Only a ticket's first answer counts.
    pub(super) fn answer(&mut self, ticket: Ticket, answer: Result<(), Error>) {
        if self.is_awaited(ticket) {
            let stub = &mut self.stubs[ticket.index()];
            stub.answer = Some(answer);
            self.woken.extend(stub.waker.take());
        }
    }

    pub(super) fn fail_all(&mut self, error: &Error) {
        for (_, stub) in &mut self.stubs {
            stub.answer.get_or_insert_with(|| Err(error.clone()));
            self.woken.extend(stub.waker.take());
        }
    }

    /// Takes the answer, which ends the ticket, or arranges for `waker` to hear of it.
    pub fn poll(
        &mut self,
        ticket: Ticket,
        waker: &Waker,
        stale: &mut Option<Waker>,
    ) -> Poll<Result<(), Error>> {
        let stub = &mut self.stubs[ticket.index()];
        if let Some(answer) = stub.answer.take() {
            self.discard(ticket, stale);
            return Poll::Ready(answer);
        }
        if !stub.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            *stale = stub.waker.replace(waker.clone());
        }
        Poll::Pending
    }

    /// Ends a ticket, and gives the answer that nobody took.
    pub fn discard(
        &mut self,
        ticket: Ticket,
        stale: &mut Option<Waker>,
    ) -> Option<Result<(), Error>> {
        let stub = self.stubs.remove(ticket.index());
        *stale = stub.waker;
        stub.answer
    }
}
