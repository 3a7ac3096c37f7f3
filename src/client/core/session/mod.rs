//! The session as a whole: its lease, its servers, its backup and verdicts, and its end.

mod closing;
mod clusters;
mod control;
mod dialing;
mod joining;
mod lookout;
mod marks;
mod members;
mod names;
mod resumption;
mod servers;
mod verdicts;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::{Lane, Lanes, Line, Link, Part, Phase, Standing, Ticket};
use crate::auth::Nonces;
use crate::client::{Config, Error, Event};
use crate::model::{Address, Backup, ClusterId, Epoch, Label, NodeId, SessionId, Time};
use crate::wire::{Features, Receipt, Route, Welcome};
use clusters::Clusters;
use dialing::Credentials;
use joining::Joining;
use lookout::Lookout;
use marks::MarkReview;
use members::Members;
use names::Names;
pub use names::{LookedUp, Url, keeping_order};
pub use resumption::Resumption;
use servers::Servers;
use verdicts::Verdicts;

/// Everything happens in a [`turn`](Self::turn), which is due after input on its own two links, at
/// its [`deadline`](Self::deadline), and at that of any lane.
pub struct Session {
    now: Time,
    standing: Arc<Standing>,
    lease: Duration,
    /// As its events have it.
    in_jeopardy: bool,
    /// A session that is closed before it is ready has no lease to speak of.
    was_ready: bool,
    joining: Joining,
    /// The server has refused to renew a lease that had not run out.
    pub is_evicted_by_operator: Option<bool>,
    /// Since its last welcome, a server has turned it away for want of a record.
    pub is_unrecorded: bool,

    credentials: Credentials,
    names: Names,
    servers: Servers,
    clusters: Clusters,
    /// When a standby last answered, unless an active server has since.
    pub standby_heard_at: Option<Time>,
    /// The newest server's welcome.
    welcome: Option<Welcome>,
    /// What the last control connection has accepted.
    features: Option<Features>,
    pub control: Link,
    pub lookout: Lookout,
    /// When a lane or its link next needed a turn, as of the last.
    lanes_due: Time,

    verdicts: Verdicts,
    mark_review: MarkReview,
    /// As it was last confirmed.
    backup: Backup,
    backup_change: Option<(Backup, Option<Ticket>)>,
    /// The number of the last naming that it has asked for (B8).
    naming: u64,
    label: Label,
    members: Members,
    /// The last one in this epoch.
    receipt: Receipt,

    pub(super) events: VecDeque<Event>,
    pub woken: Vec<Waker>,
}

impl Session {
    /// One that is to join one of `servers`. `key` ties its connections together, and is to be random.
    pub fn new(
        config: &Config,
        servers: Vec<Address>,
        key: u64,
        nonces: Nonces,
        now: Time,
    ) -> Self {
        Self {
            now,
            standing: Arc::default(),
            lease: config.lease,
            in_jeopardy: false,
            was_ready: false,
            joining: Joining::new(config.connect_timeout, now),
            is_evicted_by_operator: None,
            is_unrecorded: false,
            clusters: Clusters::tied_to(config.cluster),
            standby_heard_at: None,
            credentials: Credentials::new(config, key, nonces),
            names: Names::default(),
            servers: Servers::new(servers),
            welcome: None,
            features: None,
            control: Link::new(config.lease),
            lookout: Lookout::new(),
            lanes_due: Time::NEVER,
            verdicts: Verdicts::default(),
            mark_review: MarkReview::default(),
            backup: config.backup,
            backup_change: None,
            naming: config.backup.node().is_some().into(),
            label: Label::NONE,
            members: Members::new(config.published.clone()),
            receipt: Receipt::NONE,
            events: VecDeque::new(),
            woken: Vec::new(),
        }
    }

    /// Call it before the first turn.
    #[must_use]
    pub fn labelled(self, label: Label) -> Self {
        Self { label, ..self }
    }

    /// The only one, until a server has said how many shards it has. `seed` keys its table.
    pub fn first_lane(&self, seed: u64) -> Lane {
        Lane::new(self.standing.clone(), self.lease, seed)
    }

    /// Its own, as against those of its lanes.
    pub fn links(&mut self) -> [(Line, &mut Link); 2] {
        [(Line::Lookout, &mut self.lookout.link), (Route::Control.into(), &mut self.control)]
    }

    pub fn lease(&self) -> Duration {
        self.lease
    }

    pub fn standing(&self) -> &Arc<Standing> {
        &self.standing
    }

    pub fn identity(&self) -> Option<(NodeId, SessionId)> {
        self.welcome.map(|welcome| (welcome.node, welcome.session))
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        self.welcome.map(|welcome| welcome.cluster)
    }

    /// That it has met two clusters, in words.
    pub fn mixture(&self) -> Option<&str> {
        self.clusters.mixture.as_deref()
    }

    /// Why no server has answered since the last that did.
    pub fn excuses(&self) -> String {
        self.joining.excuses()
    }

    /// Says that the host will wait for the join until this time.
    pub fn outlast(&mut self, hosts_timer: Time) {
        self.joining.outlast(hosts_timer);
    }

    /// The newest epoch and count of the record's writes that it knows of.
    pub fn witnessed(&self) -> Option<(Epoch, u64)> {
        self.welcome.map(|welcome| (welcome.epoch, self.receipt.writes))
    }

    /// How many lanes it needs. While it has another number, it leaves them alone.
    pub fn shards(&self) -> usize {
        self.welcome.map_or(1, |welcome| welcome.shards)
    }

    /// In jeopardy a grant stays unread: the lock may be someone else's by now (S3).
    #[inline]
    pub(super) fn reads_answers(&self) -> bool {
        self.trusts_lease() && !self.in_jeopardy
    }

    #[inline]
    fn trusts_lease(&self) -> bool {
        (Phase::Open..=Phase::Confirming).contains(&self.standing.phase())
    }

    pub fn deadline(&self) -> Time {
        let own = match self.standing.phase() {
            Phase::Ended => return Time::NEVER,
            _ if self.credentials.wants_keys => Time(0),
            // There is nothing to dial until a name has been looked up.
            _ if self.servers.is_empty() => return self.joining.deadline().min(self.lanes_due),
            Phase::Joining => self.joining.deadline(),
            _ if self.reads_answers() => self.standing.valid_until(),
            _ => Time::NEVER,
        };
        own.min(self.control.deadline()).min(self.lookout.deadline()).min(self.lanes_due)
    }

    pub fn turn(&mut self, now: Time, lanes: &mut impl Lanes) {
        self.keep_alive(now);
        if lanes.count() == self.shards() && self.standing.phase() != Phase::Ended {
            self.lanes_due = Time::NEVER;
            (0..lanes.count()).for_each(|shard| lanes.with(shard, |part| self.visit(shard, part)));
            self.check_ready(lanes);
            self.send_verdicts(lanes);
            self.review_marks(lanes);
            self.continue_closing(lanes);
        }
        if self.standing.has_halted() {
            self.halt(lanes);
        }
    }

    /// The part of a turn that needs no lane: enough to renew the lease.
    pub fn keep_alive(&mut self, now: Time) {
        self.advance(now);
        if self.standing.phase() != Phase::Ended {
            self.tend_lookout();
            self.tend_control();
        }
        if self.standing.phase() == Phase::Joining && self.now >= self.joining.deadline() {
            self.end(self.joining.error(self.credentials.node()));
        }
    }

    fn visit(&mut self, shard: usize, part: &mut impl Part) {
        self.tend_lane(shard, part.lane_mut());
        part.work(self.now, &mut self.events);
        let lane = part.lane_mut();
        for (failed, reason) in lane.undecided.drain(..) {
            self.retract_done(failed, reason);
        }
        lane.calls = false;
        self.mark_review.note_lane(lane.unsettled.len());
        // Only the control connection finds out which server is the active one.
        let has_timer = self.control.is_up() || !lane.link.is_down();
        let link_due = if has_timer { lane.link.deadline() } else { Time::NEVER };
        self.lanes_due = self.lanes_due.min(link_due).min(part.deadline());
    }

    fn check_ready(&mut self, lanes: &mut impl Lanes) {
        if let (Phase::Joining, Some((node, session))) = (self.standing.phase(), self.identity())
            && self.now < self.standing.valid_until()
            && lanes.all(|part| part.lane().link.is_up())
        {
            self.standing.set_phase(Phase::Open);
            self.was_ready = true;
            // Notices that came with the welcome make sense only after this one.
            self.events.push_front(Event::Ready { node, session });
        }
    }

    /// Enters or leaves jeopardy (S3).
    fn advance(&mut self, now: Time) {
        // A driver may hand in a reading from before a pause, which must not revive the lease.
        self.now = self.now.max(now);
        let is_over = self.now >= self.standing.valid_until();
        let has_changed =
            self.trusts_lease() && std::mem::replace(&mut self.in_jeopardy, is_over) != is_over;
        if has_changed && self.was_ready {
            if is_over {
                tracing::warn!("the lease has run out, so no lock is valid until it is renewed");
            } else {
                tracing::info!("the lease is renewed, and the locks are valid again");
            }
            self.events.push_back(if is_over { Event::Jeopardy } else { Event::Resumed });
        }
    }

    fn end(&mut self, error: Error) {
        if self.was_ready && !self.standing.has_halted() && !matches!(error, Error::Closed) {
            tracing::error!("{error}");
        }
        self.standing.end(error);
    }
}
