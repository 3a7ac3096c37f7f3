//! What holds after each change of the roster. A failed check prints the state and panics, which
//! aborts the server.

use super::Roster;
use super::mail::RecoveryState;
use super::recovery::Recovery;
use crate::record::Record;

impl Recovery {
    pub fn check_new(&self) {
        let state = self.state();
        assert_eq!(state.open, state.backup.is_some(), "it opens for a backup alone: {state:?}");
        assert!(self.blind || !state.lost, "only a blind recovery starts lost: {state:?}");
    }

    pub fn check_change_from(&self, old: RecoveryState) {
        let new = self.state();
        assert!(old.open || !new.open, "a closed recovery reopens: {old:?} to {new:?}");
        let is_retracted = old.done && !new.done;
        assert!(!is_retracted || self.blind && new.open, "`done` is lost: {old:?} to {new:?}");
        let is_closing_blind = old.open && !new.open && self.may_have_unnamed_marks();
        assert!(!is_closing_blind || new.lost, "knowledge is lost in silence: {old:?} to {new:?}");
    }
}

impl Roster {
    /// A record that the next server would refuse must never replace one that it would not.
    pub(super) fn check_record(&self, record: &Record) {
        let live = record.sessions.iter().map(|it| it.session);
        let highest = live.chain(record.recoveries.iter().map(|it| it.session)).max();
        self.require(highest.is_none_or(|it| it.get() < record.next_session), "ids only rise");
        let has_failed = record.sessions.iter().any(|it| self.recoveries.contains_key(&it.session));
        self.require(!has_failed, "no session is both live and failed");
    }

    /// Too slow for a release build.
    pub(super) fn check_everything(&self) {
        let connected = self.sessions.iter().filter(|it| it.peer.is_some()).count();
        let is_named = |(id, peer)| self.sessions.get(id).is_some_and(|it| it.peer == Some(peer));
        let is_mutual = self.peers.of_sessions().all(is_named);
        let is_mutual = is_mutual && connected == self.peers.of_sessions().count();
        self.require(is_mutual, "a session and its connection name each other");
        let has_a_purpose = |it: &Recovery| it.is_timed() || it.lost || it.may_have_marks();
        self.require(self.recoveries.values().all(has_a_purpose), "a finished recovery is gone");
    }

    #[track_caller]
    fn require(&self, holds: bool, invariant: &str) {
        // These rows leave out the sessions' keys.
        assert!(
            holds,
            "not so: {invariant}\n{:?}\n{:?}",
            Vec::from_iter(self.sessions.iter().map(|it| self.node_row(it))),
            Vec::from_iter(self.recoveries.values().map(Recovery::row)),
        );
    }
}
