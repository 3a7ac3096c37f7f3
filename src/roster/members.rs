//! Tells sessions who else is there, and whether their backups are (M1 to M3).

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use super::Roster;
use super::recovery::Recovery;
use super::session::{Session, Stage};
use crate::model::{Member, NodeId, SessionId};
use crate::transport::{Outbox, PeerId};
use crate::wire::{Fault, Features, MemberNews, MemberRequest, Message};

/// Requests take effect at the end of a turn, so that a burst of them costs as much as one.
#[derive(Default)]
pub struct Audience {
    watchers: BTreeSet<PeerId>,
    /// Each that has asked for the list, and whether to go on watching.
    askers: Vec<(PeerId, bool)>,
    changed: BTreeSet<SessionId>,
    left: Vec<MemberNews>,
}

impl Audience {
    pub fn forget(&mut self, peer: PeerId) {
        self.watchers.remove(&peer);
        self.askers.retain(|it| it.0 != peer);
    }

    pub fn note_change(&mut self, session: SessionId) {
        self.changed.insert(session);
    }

    fn tell(&self, news: impl FnOnce() -> MemberNews, out: &mut Outbox) {
        if !self.watchers.is_empty() {
            let mut bytes = Vec::new();
            news().encode(&mut bytes);
            self.watchers.iter().for_each(|&peer| out.to(peer).extend_from_slice(&bytes));
        }
    }
}

impl Session {
    fn is_member(&self) -> bool {
        !matches!(self.stage, Stage::Joining)
    }

    fn news(&self, being_recovered: &BTreeSet<NodeId>) -> MemberNews {
        let member = Member {
            node: self.entry.node,
            session: self.entry.session,
            backup: self.entry.backup,
            naming: self.naming,
            is_being_recovered: being_recovered.contains(&self.entry.node),
            label: self.label.as_str().into(),
            published: self.published.clone().unwrap_or_default(),
        };
        MemberNews::Member { member, is_back: self.published.is_some() }
    }
}

fn being_recovered(recoveries: &BTreeMap<SessionId, Recovery>) -> BTreeSet<NodeId> {
    recoveries.values().filter(|it| it.is_under_way()).map(|it| it.node).collect()
}

impl Roster {
    pub(super) fn handle_member_request(
        &mut self,
        peer: PeerId,
        id: SessionId,
        request: MemberRequest,
    ) -> Result<(), Fault> {
        let audience = &mut self.peers.audience;
        match request {
            _ if !self.sessions[id].is_member() => return Err(Fault::OutOfOrder),
            MemberRequest::Publish(bytes) => {
                if self.sessions[id].published.replace(bytes.into()).as_deref() != Some(bytes) {
                    audience.note_change(id);
                }
            }
            MemberRequest::List { .. } if audience.askers.iter().any(|it| it.0 == peer) => {
                return Err(Fault::OutOfOrder);
            }
            MemberRequest::List { watch } => audience.askers.push((peer, watch)),
        }
        Ok(())
    }

    pub(super) fn tell_audience(&mut self, out: &mut Outbox) {
        let audience = &mut self.peers.audience;
        let changed = std::mem::take(&mut audience.changed);
        let recovered = LazyCell::new(|| being_recovered(&self.recoveries));
        for session in changed.into_iter().filter_map(|id| self.sessions.get(id)) {
            audience.tell(|| session.news(&recovered), out);
        }
        std::mem::take(&mut audience.left).into_iter().for_each(|news| audience.tell(|| news, out));
        let mut list = Vec::new();
        for (peer, watch) in audience.askers.drain(..) {
            if !audience.watchers.contains(&peer) {
                if list.is_empty() {
                    let members = self.sessions.by_node().filter(|it| it.is_member());
                    members.for_each(|it| it.news(&recovered).encode(&mut list));
                }
                out.to(peer).extend_from_slice(&list);
            }
            MemberNews::Listed.encode(out.to(peer));
            audience.watchers.extend(watch.then_some(peer));
        }
    }

    /// Call it when a session has been admitted, or has gone.
    pub(super) fn tell_of_member(&mut self, id: SessionId, node: NodeId, out: &mut Outbox) {
        match self.sessions.get(id) {
            Some(session) => {
                self.peers.audience.tell(|| session.news(&being_recovered(&self.recoveries)), out)
            }
            // Not yet, since its backup is to hear of any failure first.
            None => self.peers.audience.left.push(MemberNews::Left(id, node)),
        }
        let primaries = self.sessions.iter().filter(|it| it.entry.backup.node() == Some(node));
        let primaries = primaries.filter(|it| it.entry.session != id);
        primaries.for_each(|primary| self.tell_of_backup(primary, out));
    }

    pub(super) fn tell_of_backup(&self, primary: &Session, out: &mut Outbox) {
        if let (Some(peer), Some(node)) = (primary.peer, primary.entry.backup.node())
            && primary.is_member()
            && self.peers.has_feature(peer, Features::MEMBERS)
        {
            MemberNews::BackupSession(node, self.session_of(node)).encode(out.to(peer));
        }
    }

    pub(super) fn lacks_its_backup(&self, primary: &Session) -> bool {
        primary.is_member()
            && primary.entry.backup.node().is_some_and(|node| self.session_of(node).is_none())
    }

    pub(super) fn session_of(&self, node: NodeId) -> Option<SessionId> {
        self.sessions.of_node(node).filter(|it| it.is_member()).map(|it| it.entry.session)
    }
}
