//! Who else is there: what the session publishes, its list of the members, and its backup (M1 to M3).

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use super::Session;
use crate::client::config::check_published;
use crate::client::core::Ticket;
use crate::client::{Error, Event};
use crate::model::limits::INQUIRIES_MAX;
use crate::model::{Member, NodeId, Refusal, SessionId};
use crate::wire::{Features, MemberNews, MemberRequest};

/// With no ticket, the answer is an event.
type Asker = Option<Ticket<Vec<Member>>>;

#[derive(Default)]
pub struct Members {
    published: Vec<u8>,
    is_watching: bool,
    /// This connection has been asked to tell of every change.
    is_subscribed: bool,
    /// Some connection has been.
    has_watched: bool,
    /// It outlasts a list only in a session that watches.
    view: BTreeMap<NodeId, Member>,
    /// Those of the view that the list which is arriving has yet to name.
    unlisted: BTreeSet<NodeId>,
    /// Who waits for that list, and who has asked since.
    listing: Option<Vec<Asker>>,
    next_askers: Vec<Asker>,

    is_watching_backup: bool,
    backup: Option<(NodeId, Option<SessionId>)>,
}

impl Members {
    pub fn new(published: Vec<u8>) -> Self {
        Self { published, ..Self::default() }
    }

    pub fn forget_backup(&mut self) {
        self.backup = None;
    }

    fn take_askers(&mut self) -> Vec<Asker> {
        self.listing.take().into_iter().flatten().chain(take(&mut self.next_askers)).collect()
    }
}

impl Session {
    pub fn publish(&mut self, bytes: &[u8]) -> Result<(), Error> {
        check_published(bytes)?;
        self.check_membership()?;
        self.members.published = bytes.into();
        self.control.send(MemberRequest::Publish(bytes));
        Ok(())
    }

    pub fn list_members(&mut self, asker: Asker) -> Result<(), Error> {
        self.check_membership()?;
        let askers = &mut self.members.next_askers;
        if askers.len() >= INQUIRIES_MAX {
            askers.retain(|it| it.as_ref().is_none_or(Ticket::is_awaited));
        }
        if askers.len() >= INQUIRIES_MAX {
            return Err(Error::Refused(Refusal::Limit));
        }
        askers.push(asker);
        self.ask_for_list();
        Ok(())
    }

    pub fn watch_members(&mut self) -> Result<(), Error> {
        self.check_membership()?;
        self.members.is_watching = true;
        self.ask_for_list();
        Ok(())
    }

    pub fn watch_backup(&mut self) -> Result<(), Error> {
        self.check_membership()?;
        if let (false, Some((node, None))) = (self.members.is_watching_backup, self.members.backup)
        {
            self.events.push_back(Event::BackupAbsent { node });
        }
        self.members.is_watching_backup = true;
        Ok(())
    }

    /// Until a server has answered, it may be one that has it.
    pub fn check_membership(&self) -> Result<(), Error> {
        match self.features.is_none_or(|it| it.contains(Features::MEMBERS)) {
            true => Ok(()),
            false => Err(Error::Unsupported),
        }
    }

    pub(super) fn restate_membership(&mut self) {
        self.members.next_askers = self.members.take_askers();
        self.members.is_subscribed = false;
        // Part of a list for which it did not yet watch has been told to nobody.
        if !self.members.has_watched {
            self.members.view.clear();
        }
        if let Err(error) = self.check_membership() {
            return self.refuse_lists(&error);
        }
        self.control.send(MemberRequest::Publish(&self.members.published));
        self.ask_for_list();
    }

    pub(super) fn refuse_lists(&mut self, error: &Error) {
        for asker in self.members.take_askers() {
            self.answer_list(asker, Err(error.clone()));
        }
    }

    fn ask_for_list(&mut self) {
        let members = &mut self.members;
        let is_due =
            !members.next_askers.is_empty() || members.is_watching && !members.is_subscribed;
        if !is_due || members.listing.is_some() || !self.control.is_up() {
            return;
        }
        if !std::mem::replace(&mut members.is_subscribed, members.is_watching) {
            members.unlisted = members.view.keys().copied().collect();
        }
        members.has_watched |= members.is_watching;
        members.listing = Some(take(&mut members.next_askers));
        self.control.send(MemberRequest::List { watch: members.is_watching });
    }

    pub(super) fn handle_member_news(&mut self, news: MemberNews) {
        match news {
            MemberNews::Member { member, is_back } => self.handle_member(member, is_back),
            MemberNews::Left(_, node) => self.remove_member(node),
            MemberNews::Listed => self.handle_listed(),
            MemberNews::BackupSession(node, session) => self.handle_backup_session(node, session),
        }
    }

    fn handle_member(&mut self, mut member: Member, is_back: bool) {
        let node = member.node;
        self.members.unlisted.remove(&node);
        if self.members.view.get(&node).is_some_and(|it| it.session != member.session) {
            self.remove_member(node);
        }
        let known = self.members.view.remove(&node);
        if let Some(known) = known.as_ref().filter(|_| !is_back) {
            (member.label, member.published) = (known.label.clone(), known.published.clone());
        }
        self.members.view.insert(node, member.clone());
        match known {
            _ if !self.members.is_subscribed => {}
            None => self.events.push_back(Event::MemberJoined { member }),
            Some(known) if known != member => {
                self.events.push_back(Event::MemberChanged { member })
            }
            Some(_) => {}
        }
    }

    fn remove_member(&mut self, node: NodeId) {
        let member = self.members.view.remove(&node).filter(|_| self.members.is_subscribed);
        self.events.extend(member.map(|member| Event::MemberLeft { member }));
    }

    fn handle_listed(&mut self) {
        take(&mut self.members.unlisted).into_iter().for_each(|node| self.remove_member(node));
        for asker in self.members.listing.take().into_iter().flatten() {
            self.answer_list(asker, Ok(self.members.view.values().cloned().collect()));
        }
        if !self.members.is_subscribed {
            self.members.view.clear();
        }
        self.ask_for_list();
    }

    fn answer_list(&mut self, asker: Asker, result: Result<Vec<Member>, Error>) {
        match asker {
            Some(ticket) => ticket.answer(result, &mut self.woken),
            None => self.events.push_back(Event::Members { result }),
        }
    }

    /// A backup that has joined again between two frames has been absent all the same.
    fn handle_backup_session(&mut self, node: NodeId, session: Option<SessionId>) {
        let known = self.members.backup.replace((node, session)).filter(|it| it.0 == node);
        let (has_gone, has_come) = match known.map(|it| it.1) {
            Some(earlier) if earlier == session => return,
            Some(earlier) => (earlier.is_some(), session.is_some()),
            None => (session.is_none(), false),
        };
        if has_gone {
            tracing::warn!(backup = node, "the backup has no session");
        }
        if self.members.is_watching_backup {
            self.events.extend(has_gone.then_some(Event::BackupAbsent { node }));
            self.events.extend(has_come.then_some(Event::BackupPresent { node }));
        }
    }
}
