//! A backup's unanswered verdicts, each held back until its claims are answered (B4).

use crate::model::SessionId;
use crate::wire::Verdict;

/// `T` says who is to hear the answer.
pub struct Verdicts<T>(Vec<Unanswered<T>>);

struct Unanswered<T> {
    session: SessionId,
    verdict: Verdict,
    sent: bool,
    asker: T,
}

impl<T> Verdicts<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, session: SessionId, verdict: Verdict, asker: T) {
        self.0.push(Unanswered { session, verdict, sent: false, asker });
    }

    /// Sends, once, each verdict on a session whose claims are all answered.
    pub fn send(
        &mut self,
        claims_are_answered: impl Fn(SessionId) -> bool,
        mut send: impl FnMut(SessionId, Verdict),
    ) {
        for due in self.0.iter_mut().filter(|it| !it.sent && claims_are_answered(it.session)) {
            due.sent = true;
            send(due.session, due.verdict);
        }
    }

    /// For a new connection.
    pub fn mark_unsent(&mut self) {
        self.0.iter_mut().for_each(|it| it.sent = false);
    }

    /// A claim has ended undecided, so a `done` that waited for it would vouch for too much.
    pub fn retract_done(&mut self, session: SessionId) -> impl Iterator<Item = T> {
        let waiting = (session, Verdict::Done, false);
        let retracted =
            self.0.extract_if(.., move |it| (it.session, it.verdict, it.sent) == waiting);
        retracted.map(|it| it.asker)
    }

    pub fn take_answered(&mut self, session: SessionId, verdict: Verdict) -> Option<T> {
        let answered = (session, verdict, true);
        let position =
            self.0.iter().position(|it| (it.session, it.verdict, it.sent) == answered)?;
        Some(self.0.remove(position).asker)
    }
}
