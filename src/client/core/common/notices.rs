//! What the application is told unasked.

use std::collections::{HashSet, VecDeque};
use std::task::Waker;

use crate::client::core::Ticket;
use crate::model::limits::{MEMBER_NOTICES_MAX, RECALL_NOTICES_MAX};
use crate::model::{ByteRange, LockId, NodeId, SessionId};

/// News from [`Client::next_notice`](crate::Client::next_notice).
///
/// A notice is not queued again while it is unread, and of several unread spells of jeopardy only
/// the last is reported. Failures are never dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Notice {
    /// A session that named this node as its backup has failed: claim its locks. Repeated after
    /// each reconnect while its recovery is open or has marks.
    ///
    /// Copies are good only if they were taken for this [`naming`](crate::Client::name_backup). There
    /// is none if that session or the server is of the first release.
    #[non_exhaustive]
    NodeFailed { node: NodeId, session: SessionId, naming: Option<u64> },
    /// The server cannot name the locks that this session's failure marked. Repeated after each
    /// reconnect until an operator acknowledges it. Node 0 stands for a restore of its record.
    #[non_exhaustive]
    KnowledgeLost { node: NodeId, session: SessionId },
    /// The lease has run out by this side's count: guards are invalid, and requests wait.
    Jeopardy,
    /// The session lives, with all of its locks.
    Resumed,
    /// Someone waits for these bytes of the hold inherited from `session`: flush it next. These come
    /// after all other notices, and beyond 65,536 unread ones they are dropped;
    /// [`Inherited::is_recalled`](crate::Inherited::is_recalled) always knows.
    #[non_exhaustive]
    InheritedRecalled { session: SessionId, lock: LockId, range: ByteRange },
    /// With [`watch_members`](crate::Client::watch_members): a session is there.
    #[non_exhaustive]
    MemberJoined { node: NodeId, session: SessionId },
    /// It has another backup, or has published something else.
    #[non_exhaustive]
    MemberChanged { node: NodeId, session: SessionId },
    /// It has closed or failed. Its backup has had any `NodeFailed` before this.
    #[non_exhaustive]
    MemberLeft { node: NodeId, session: SessionId },
    /// With [`watch_backup`](crate::Client::watch_backup): this session's backup has no session.
    #[non_exhaustive]
    BackupAbsent { node: NodeId },
    /// It has one again.
    #[non_exhaustive]
    BackupPresent { node: NodeId },
}

#[derive(Default)]
pub struct Notices {
    /// At most two per failed session or backup, two about the lease, and those about members.
    news: VecDeque<Notice>,
    unread_news: HashSet<Notice>,
    recalls: VecDeque<Notice>,
    listeners: Vec<Ticket>,
}

impl Notices {
    pub fn listen(&mut self) -> Ticket {
        Ticket::listed_in(&mut self.listeners)
    }

    pub fn wake_listeners(&mut self, woken: &mut Vec<Waker>) {
        super::answer_all(&mut self.listeners, Ok(()), woken);
    }

    pub fn push(&mut self, notice: Notice, woken: &mut Vec<Waker>) {
        self.wake_listeners(woken);
        if matches!(notice, Notice::InheritedRecalled { .. }) {
            if self.recalls.len() < RECALL_NOTICES_MAX {
                self.recalls.push_back(notice);
            }
            return;
        }
        if notice == Notice::Jeopardy && self.unread_news.remove(&Notice::Resumed) {
            // The reader's last word must be the present state, so the earlier spell goes.
            self.unread_news.remove(&Notice::Jeopardy);
            self.news.retain(|it| !matches!(it, Notice::Jeopardy | Notice::Resumed));
        }
        match notice {
            // It moves to the back, so that here too the last word is the present state.
            Notice::BackupAbsent { .. } | Notice::BackupPresent { .. } => self.withdraw(&[notice]),
            Notice::MemberLeft { node, session } if self.news.len() >= MEMBER_NOTICES_MAX => {
                let joined = Notice::MemberJoined { node, session };
                if self.unread_news.contains(&joined) {
                    return self.withdraw(&[joined, Notice::MemberChanged { node, session }]);
                }
            }
            _ => {}
        }
        if self.unread_news.insert(notice) {
            self.news.push_back(notice);
        }
    }

    fn withdraw(&mut self, notices: &[Notice]) {
        for notice in notices.iter().filter(|notice| self.unread_news.remove(notice)) {
            self.news.iter().rposition(|it| it == notice).and_then(|at| self.news.remove(at));
        }
    }

    pub fn pop(&mut self) -> Option<Notice> {
        let news = self.news.pop_front().inspect(|notice| _ = self.unread_news.remove(notice));
        news.or_else(|| self.recalls.pop_front())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_drops_recalls_and_old_jeopardy_but_no_failure() {
        let session = SessionId::new(1);
        let failure = |node| Notice::NodeFailed { node, session, naming: None };
        let mut notices = Notices::default();
        for lock in 0..RECALL_NOTICES_MAX as u64 + 9 {
            notices.push(
                Notice::InheritedRecalled { session, lock: lock.into(), range: ByteRange::WHOLE },
                &mut Vec::new(),
            );
        }
        for node in [1, 2, 1] {
            for notice in [Notice::Jeopardy, Notice::Resumed, failure(node)] {
                notices.push(notice, &mut Vec::new());
            }
        }
        let read: Vec<_> = std::iter::from_fn(|| notices.pop()).collect();
        assert_eq!(read[..4], [failure(1), failure(2), Notice::Jeopardy, Notice::Resumed]);
        assert_eq!(read.len(), 4 + RECALL_NOTICES_MAX);
    }

    #[test]
    fn members_that_come_and_go_unread_fill_nothing_and_those_that_stay_are_told() {
        let (mut notices, node) = (Notices::default(), 1);
        let sessions = (1..=3 * MEMBER_NOTICES_MAX as u64).map(SessionId::new);
        let changes = sessions.flat_map(|session| {
            [Notice::MemberJoined { node, session }, Notice::MemberLeft { node, session }]
        });
        let last = Notice::MemberJoined { node, session: SessionId::new(u64::MAX) };
        changes.chain([last]).for_each(|notice| notices.push(notice, &mut Vec::new()));
        let read: Vec<_> = std::iter::from_fn(|| notices.pop()).collect();
        assert_eq!(read[MEMBER_NOTICES_MAX..], [last]);
    }
}
