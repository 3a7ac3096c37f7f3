//! What a session's local users have in common: its notices, its batches of claims, and its end.

mod batches;
mod notices;

use std::collections::BTreeMap;
use std::task::Waker;

use super::{Cache, Lanes, Phase, Session, Ticket};
use crate::client::{Error, Event};
use crate::model::limits::CLIENT_VERDICTS_MAX;
use crate::model::{Backup, Grant, Member, Refusal, SessionId, Time};
use crate::wire::Verdict;
pub use batches::BatchId;
use batches::Batches;
pub use notices::Notice;
use notices::Notices;

/// An operation gives a [`Ticket`], and needs a [`turn`](Self::turn) soon afterwards.
pub struct Common {
    pub session: Session,
    notices: Notices,
    batches: Batches,
    joiners: Vec<Ticket>,
    closers: Vec<Ticket>,
    /// They wait for the end, whichever it is.
    abandoners: Vec<Ticket>,
    /// By time and ticket.
    alarms: BTreeMap<(Time, usize), Ticket>,
    /// Nobody waits for the close, so it gets only this long.
    give_up_at: Time,
}

impl Common {
    pub fn new(session: Session) -> Self {
        Self {
            session,
            notices: Notices::default(),
            batches: Batches::default(),
            joiners: Vec::new(),
            closers: Vec::new(),
            abandoners: Vec::new(),
            alarms: BTreeMap::new(),
            give_up_at: Time::NEVER,
        }
    }

    /// Those to wake, once no mutex is held.
    pub fn woken(&mut self) -> &mut Vec<Waker> {
        &mut self.session.woken
    }

    pub fn deadline(&self) -> Time {
        if self.batches.have_work() && !self.session.standing().has_halted() {
            return Time(0);
        }
        let alarm = self.alarms.keys().next().map_or(Time::NEVER, |it| it.0);
        self.session.deadline().min(alarm).min(self.give_up_at)
    }

    /// How many caches the session needs, if not so many. Reshard them, and take another turn.
    pub fn wants_resharding(&self, caches: usize) -> Option<usize> {
        // Even one that is abandoning does, or its lanes would call for turns and get none.
        let has_ended = self.session.standing().is(Phase::Ended);
        Some(self.session.shards()).filter(|&shards| shards != caches && !has_ended)
    }

    /// It includes the session's. Afterwards ask whether it [wants resharding](Self::wants_resharding).
    pub fn turn(&mut self, now: Time, caches: &mut impl Lanes<Part = Cache>) {
        if now >= self.give_up_at {
            self.session.standing().end(Error::Lost);
        }
        if !self.session.standing().has_halted() {
            self.work_on_claims(caches);
        }
        self.session.turn(now, caches);
        while let Some(event) = self.session.events.pop_front() {
            self.handle_event(event);
        }
        while let Some(alarm) = self.alarms.first_entry().filter(|it| it.key().0 <= now) {
            alarm.remove().answer(Ok(()), &mut self.session.woken);
        }
        let has_halted = self.session.standing().has_halted();
        caches.each(|cache| match cache.take_chore_failure() {
            _ if has_halted => cache.halt(),
            Some(error) => answer_all(&mut self.closers, Err(error), &mut self.session.woken),
            None => {}
        });
        self.answer_by_phase();
    }

    fn handle_event(&mut self, event: Event) {
        let notice = match event {
            Event::NodeFailed { node, session, naming } => {
                Notice::NodeFailed { node, session, naming }
            }
            Event::MemberJoined { member: Member { node, session, .. } } => {
                Notice::MemberJoined { node, session }
            }
            Event::MemberChanged { member: Member { node, session, .. } } => {
                Notice::MemberChanged { node, session }
            }
            Event::MemberLeft { member: Member { node, session, .. } } => {
                Notice::MemberLeft { node, session }
            }
            Event::BackupAbsent { node } => Notice::BackupAbsent { node },
            Event::BackupPresent { node } => Notice::BackupPresent { node },
            Event::KnowledgeLost { node, session } => Notice::KnowledgeLost { node, session },
            Event::Jeopardy => Notice::Jeopardy,
            Event::Resumed => Notice::Resumed,
            Event::Recall { lock, inherited_from: Some(session), range, .. } => {
                Notice::InheritedRecalled { session, lock, range }
            }
            Event::Granted { grant: Grant { lock, inherited_from: Some(from), .. }, .. }
            | Event::Refused { lock, inherited_from: Some(from), .. } => {
                return self.batches.unpark(from, lock);
            }
            _ => return,
        };
        self.notices.push(notice, &mut self.session.woken);
    }

    fn answer_by_phase(&mut self) {
        let standing = self.session.standing().clone();
        let phase = standing.phase();
        if phase > Phase::Open {
            self.refuse_claims(&standing.error());
        }
        let woken = &mut self.session.woken;
        if phase > Phase::Joining {
            answer_all(&mut self.joiners, standing.check_open(), woken);
        }
        if phase >= Phase::Abandoning {
            let failure = Some(standing.error()).filter(|it| !matches!(it, Error::Closed));
            answer_all(&mut self.closers, failure.map_or(Ok(()), Err), woken);
        }
        if phase == Phase::Ended {
            answer_all(&mut self.abandoners, Ok(()), woken);
            self.notices.wake_listeners(woken);
        }
    }

    /// A ticket that is answered when the session is ready.
    pub fn joined(&mut self) -> Ticket {
        let ticket = Ticket::listed_in(&mut self.joiners);
        self.answer_by_phase();
        ticket
    }

    /// Starts closing (S6).
    pub fn close(&mut self) -> Ticket {
        self.session.close();
        let ticket = Ticket::listed_in(&mut self.closers);
        self.answer_by_phase();
        ticket
    }

    /// The same for a session that nobody wants any longer.
    pub fn close_by(&mut self, deadline: Time) {
        self.session.close();
        self.give_up_at = deadline;
    }

    /// The ticket is answered when the session has ended.
    pub fn abandon(&mut self) -> Ticket {
        self.session.abandon();
        let ticket = Ticket::listed_in(&mut self.abandoners);
        self.answer_by_phase();
        ticket
    }

    pub fn set_backup(&mut self, backup: Backup, naming: Option<u64>) -> Result<Ticket, Error> {
        self.session.standing().check_alive()?;
        let ticket = Ticket::new();
        self.session.set_backup(backup, naming, Some(ticket.clone()))?;
        Ok(ticket)
    }

    pub fn list_members(&mut self) -> Result<Ticket<Vec<Member>>, Error> {
        self.session.standing().check_alive()?;
        let ticket = Ticket::new();
        self.session.list_members(Some(ticket.clone()))?;
        Ok(ticket)
    }

    pub fn conclude(&mut self, failed: SessionId, verdict: Verdict) -> Result<Ticket, Error> {
        self.session.standing().check_alive()?;
        // The caller cannot know yet that one of its claims went undecided (B4).
        if let (Verdict::Done, Some(reason)) = (verdict, self.batches.undecided(failed)) {
            return Err(Error::Refused(reason));
        }
        if self.session.verdicts_unanswered() >= CLIENT_VERDICTS_MAX {
            return Err(Error::Refused(Refusal::Limit));
        }
        let ticket = Ticket::new();
        self.session.conclude(failed, verdict, Some(ticket.clone()));
        Ok(ticket)
    }

    /// The next notice or the session's end; failing that, a ticket that says when to look again.
    pub fn take_notice(&mut self) -> Result<Result<Notice, Error>, Ticket> {
        match self.notices.pop() {
            Some(notice) => Ok(Ok(notice)),
            None if self.session.standing().is(Phase::Ended) => {
                Ok(Err(self.session.standing().error()))
            }
            None => Err(self.notices.listen()),
        }
    }

    /// A ticket that is answered at this time, unless the session has ended by then.
    pub fn set_alarm(&mut self, time: Time) -> Ticket {
        let ticket = Ticket::new();
        self.alarms.insert((time, ticket.id()), ticket.clone());
        ticket
    }

    pub fn clear_alarm(&mut self, time: Time, ticket: &Ticket) {
        self.alarms.remove(&(time, ticket.id()));
    }
}

fn answer_all(tickets: &mut Vec<Ticket>, answer: Result<(), Error>, woken: &mut Vec<Waker>) {
    tickets.drain(..).for_each(|ticket| ticket.answer(answer.clone(), woken));
}
