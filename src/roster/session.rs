//! Joining, resuming and renewing (S1, S5).

use std::time::Duration;

use tracing::field::{debug, display};

use super::Roster;
use super::ending::{Cause, Ending};
use super::journal::Effect;
use super::mail::{Joined, News};
use super::peers::PendingReply;
use super::watch::Watch;
use crate::auth::Scope;
use crate::model::limits::{
    FAILURES_PER_KEY_MAX, LEASE_MIN, RECORD_ENTRIES_MAX, SESSIONS_MAX, TEMPORARY_SESSIONS_MAX,
};
use crate::model::{Backup, Label, NodeId, Origin, SessionId, TEMPORARY_NODES, Time};
use crate::record::SessionEntry;
use crate::transport::{Outbox, PeerId};
use crate::wire::{ControlReply, Fault, Features, Message, Rejection};

pub enum Stage {
    /// Its join is not durable yet.
    Joining,
    Live,
    /// The shards are saying what it leaves.
    Ending(Ending),
    /// Its end is not durable yet.
    Departed,
}

pub struct Session {
    pub entry: SessionEntry,
    pub stage: Stage,
    /// The number under which it has named its backup, or 0 (B8).
    pub naming: u64,
    pub label: Label,
    /// None until a recorded session has said it to this server.
    pub published: Option<Vec<u8>>,
    pub peer: Option<PeerId>,
    /// Of its last control connection.
    pub origin: Option<Origin>,
    /// When its lease ends. None after a heartbeat, until the next tick: that is later than the
    /// heartbeat's arrival for certain, which the time of the last tick is not.
    pub expires: Option<Time>,
    /// Why its lease is renewed no more.
    pub evicted: Option<Cause>,
    pub watch: Watch,
    /// Replies that it waits for. Counted here, so that connecting again does not start afresh.
    pub owed: usize,
    /// Operators who wait for it to be gone.
    pub evict_waiters: Vec<PendingReply>,
}

impl Session {
    pub fn new(entry: SessionEntry, stage: Stage) -> Self {
        Self {
            entry,
            stage,
            naming: 0,
            label: Label::NONE,
            published: Some(Vec::new()),
            peer: None,
            origin: None,
            expires: None,
            evicted: None,
            watch: Watch::default(),
            owed: 0,
            evict_waiters: Vec::new(),
        }
    }

    pub fn advance(&mut self, next: Stage) {
        use Stage::{Departed, Ending, Joining, Live};
        let is_next = matches!(
            (&self.stage, &next),
            (Joining, Live) | (Live, Ending(_)) | (Ending(_), Departed)
        );
        assert!(is_next, "a session skips a stage or goes back: {}", self.entry.session);
        self.stage = next;
    }

    pub fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Live)
    }

    pub fn is_recorded(&self) -> bool {
        !matches!(self.stage, Stage::Departed)
    }

    pub fn lease_left(&self, now: Time) -> Duration {
        self.expires.map_or(self.entry.lease, |expires| expires - now)
    }

    pub fn joined(&self) -> Joined {
        let SessionEntry { session, node, key, backup, lease, recall_timeout, .. } = self.entry;
        Joined { session, node, key, backup, lease, has_recall_timeout: recall_timeout.is_some() }
    }

    pub fn evict(&mut self, cause: Cause) {
        if self.evicted.is_none() {
            let SessionEntry { session, node, .. } = self.entry;
            let (label, from) = (self.label.given().map(debug), self.origin.map(display));
            tracing::warn!(node, %session, %cause, label, from, "its lease is renewed no more");
            self.evicted = Some(cause);
        }
    }

    /// An operator's eviction, which a restart must not undo. It says whether the record changes.
    pub fn evict_on_record(&mut self) -> bool {
        self.evict(Cause::Evicted);
        !std::mem::replace(&mut self.entry.evicted, true)
    }

    pub fn heartbeat(&mut self, stamp: u64, gives_reason: bool) -> ControlReply {
        if !self.is_live() || self.evicted.is_some() {
            let is_own =
                self.evicted.is_some_and(|it| !matches!(it, Cause::Evicted | Cause::Fenced));
            return ControlReply::NotRenewed { is_own_verdict: is_own && gives_reason };
        }
        self.expires = None;
        ControlReply::Renewed(stamp)
    }
}

impl Roster {
    /// Finds the session that an earlier try with this key started, or starts one. The id in
    /// `terms` is ignored, and node zero asks for a temporary node.
    pub(super) fn join(
        &mut self,
        mut terms: SessionEntry,
        peer: PeerId,
    ) -> Result<SessionId, Rejection> {
        let knows_members = self.peers.has_feature(peer, Features::MEMBERS);
        if self.banned.contains(&terms.node) {
            if self.turned_away.insert(terms.node) {
                let from = self.peers.origin(peer).map(display);
                tracing::warn!(node = terms.node, from, "turned away a banned node");
            }
            return Err(if knows_members { Fault::Banned } else { Fault::Limit }.into());
        }
        // The key can be overheard, so it leads only to a node that the sender may be.
        let is_same = |node| node == terms.node || terms.node == 0 && node >= TEMPORARY_NODES;
        let is_retry = |it: &&Session| it.entry.key == terms.key && is_same(it.entry.node);
        if let Some(session) = self.sessions.iter().find(is_retry) {
            return Ok(session.entry.session);
        }
        if !(LEASE_MIN..=self.config.max_lease).contains(&terms.lease) {
            return Err(Rejection { patience: self.config.max_lease, ..Fault::BadLease.into() });
        }
        if let Some(rival) = self.sessions.of_node(terms.node) {
            let may_live = rival.is_live() && rival.evicted.is_none() && !rival.watch.is_absent();
            let patience = if may_live { rival.entry.lease } else { Duration::ZERO };
            return Err(Rejection { patience, ..Fault::NodeInUse.into() });
        }
        if !self.has_room_for(terms.node) {
            return Err(Fault::Limit.into());
        }
        terms.session = self.sessions.take_id();
        if terms.node == 0 {
            terms.node = self.temporary_node(terms.session);
        }
        let naming = u64::from(knows_members && terms.backup.node().is_some());
        self.sessions.insert(Session { naming, ..Session::new(terms, Stage::Joining) });
        self.journal.change();
        self.journal.then(Effect::Admit(terms.session));
        Ok(terms.session)
    }

    /// Nobody can fill the record with one key alone. Node zero is a temporary one.
    fn has_room_for(&self, node: NodeId) -> bool {
        let key = if node == 0 { Scope::Temporary } else { Scope::of_member(node) };
        let failures = self.recoveries.values().filter(|it| Scope::of_member(it.node) == key);
        self.sessions.len() < SESSIONS_MAX
            && self.sessions.len() + self.recoveries.len() < RECORD_ENTRIES_MAX
            && self.sessions.next_id() < u64::MAX
            && failures.count() < FAILURES_PER_KEY_MAX
            && (key != Scope::Temporary || self.sessions.temporary() < TEMPORARY_SESSIONS_MAX)
    }

    /// A number that no session has, or is a backup under.
    fn temporary_node(&self, session: SessionId) -> NodeId {
        let is_free = |&node: &NodeId| {
            self.sessions.of_node(node).is_none()
                && self.sessions.iter().all(|it| it.entry.backup != Backup::Node(node))
                && self.recoveries.values().all(|it| it.backup != Some(node))
        };
        let candidates = (0..).map(|step| (session.get() as NodeId).wrapping_add(step));
        candidates.map(|it| it | TEMPORARY_NODES).find(is_free).expect("the record is bounded")
    }

    pub(super) fn admit(&mut self, id: SessionId, out: &mut Outbox) {
        let session = &mut self.sessions[id];
        session.advance(Stage::Live);
        let (news, SessionEntry { node, backup, .. }) =
            (News::Joined(session.joined()), session.entry);
        let (label, from) = (session.label.given().map(debug), session.origin.map(display));
        tracing::info!(node, session = %id, backup = backup.node(), label, from, "joined");
        self.totals.joins += 1;
        self.news.push_back(news);
        self.welcome(id, out);
        self.tell_of_member(id, node, out);
    }

    /// Makes `peer` the session's control connection; an older one is dead from now on.
    pub(super) fn attach(&mut self, id: SessionId, peer: PeerId, label: Label, out: &mut Outbox) {
        let now = self.clock.serving();
        let session = &mut self.sessions[id];
        session.origin = self.peers.origin(peer);
        // The record may have had no room for it.
        session.label = session.label.given().unwrap_or(label);
        session.watch.note_return(now);
        let is_admitted = !matches!(session.stage, Stage::Joining);
        if let Some(older) = session.peer.replace(peer) {
            self.peers.close(older, out);
        }
        if is_admitted {
            self.welcome(id, out);
        }
    }

    fn welcome(&mut self, id: SessionId, out: &mut Outbox) {
        let Session { peer: Some(peer), entry: SessionEntry { node, .. }, .. } = self.sessions[id]
        else {
            return;
        };
        self.welcome_for(peer, id, node).encode(out.to(peer));
        self.peers.send_receipt(peer, self.history.receipt, out);
        if self.standbys.is_announced() {
            self.tell_of_standby(peer, out);
        }
        for recovery in self.recoveries.values() {
            recovery.notices_for(node).for_each(|notice| self.peers.notify(peer, &notice, out));
        }
        self.tell_of_backup(&self.sessions[id], out);
    }

    pub(super) fn set_backup(&mut self, id: SessionId, backup: Backup, naming: u64) {
        let session = &mut self.sessions[id];
        let naming = backup.node().map_or(0, |_| naming);
        if (session.entry.backup, session.naming) != (backup, naming) {
            self.peers.audience.note_change(id);
            (session.entry.backup, session.naming) = (backup, naming);
            tracing::info!(node = session.entry.node, session = %id, ?backup, "changed its backup");
            self.journal.change();
            self.journal.then(Effect::Tell(News::BackupChanged(id, backup)));
        }
    }

    pub(super) fn expire_leases(&mut self) {
        let now = self.clock.now();
        let mut expired = Vec::new();
        for session in self.sessions.iter_mut().filter(|session| session.is_live()) {
            if *session.expires.get_or_insert(now + session.entry.lease) <= now {
                expired
                    .push((session.entry.session, session.evicted.unwrap_or(Cause::LeaseRanOut)));
            }
        }
        expired.into_iter().for_each(|(session, cause)| self.end(session, cause));
    }
}
