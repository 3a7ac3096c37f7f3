//! Making connections, what to make of the server's answer, and giving them up (S4, R5).

use std::time::Duration;

use super::Session;
use crate::auth::{KeyRing, Nonces};
use crate::client::core::link::Word;
use crate::client::core::{Attempt, Lane, Link, Phase};
use crate::client::{Config, Error};
use crate::model::{Address, NodeId, Refusal, SpaceName, Time, Token};
use crate::wire::{
    Fault, Features, Greeting, Hello, Receipt, Redirect, Rejection, Role, Route, Welcome,
};

/// However long the lease, a handshake gets no longer than this.
pub const HANDSHAKE_PATIENCE_MAX: Duration = Duration::from_secs(2);

/// Who the session says it is, and how it proves that.
pub struct Credentials {
    space: SpaceName,
    join: Role,
    node: Option<NodeId>,
    pub attach_key: u64,
    keys: Option<KeyRing>,
    nonces: Nonces,
    attempts: u64,
    /// Handshakes that have failed over keys since the last welcome.
    pub denials: usize,
    /// No handshake goes on until the driver has taken this.
    pub wants_keys: bool,
}

impl Credentials {
    pub fn new(config: &Config, key: u64, nonces: Nonces) -> Self {
        let Config { node, backup, lease, recall_timeout, .. } = *config;
        let join = Role::Join { node: node.unwrap_or(0), key, backup, lease, recall_timeout };
        let keys = config.keys.as_ref().map(|it| KeyRing::of(it).with(config.encryption));
        Self {
            space: config.space.clone().expect("the configuration has been checked"),
            join,
            node,
            attach_key: key,
            keys,
            nonces,
            attempts: 0,
            denials: 0,
            wants_keys: false,
        }
    }

    pub fn node(&self) -> Option<NodeId> {
        self.node
    }

    pub fn dial(&mut self, link: &mut Link, server: Address, hello: Hello, give_up_at: Time) {
        self.attempts += 1;
        link.greet(Attempt { number: self.attempts, server }, give_up_at, |output| {
            Greeting::open(hello.within(self.space), self.keys.clone(), &mut self.nonces, output)
        });
    }

    /// The next thing that a link has to say, other than that it needs keys.
    pub fn hear(&mut self, link: &mut Link, now: Time) -> Option<Word> {
        let word = (!self.wants_keys).then(|| link.hear(now))??;
        self.wants_keys = matches!(word, Word::NeedsKeys);
        (!self.wants_keys).then_some(word)
    }
}

impl Session {
    /// Whether a server takes none of the keys. If so, read their file again before the next turn.
    pub fn take_wish_for_keys(&mut self) -> bool {
        std::mem::take(&mut self.credentials.wants_keys)
    }

    pub(super) fn tend_control(&mut self) {
        loop {
            self.read_control();
            let is_over = self.standing.phase() == Phase::Ended;
            let word = self.credentials.hear(&mut self.control, self.now).filter(|_| !is_over);
            match word.map(|word| self.check_cluster(self.check_space(word))) {
                Some(Word::Welcome(welcome)) => self.handle_welcome(welcome),
                Some(word) => self.give_up_control(word),
                None if is_over => return,
                None => break,
            }
        }
        self.end_if_never_joined();
        if self.control.is_down()
            && self.control.deadline() <= self.now
            && !self.servers.is_empty()
            && self.standing.phase() != Phase::Ended
        {
            self.dial_control();
        }
        self.heartbeat(false);
    }

    /// A server that knows no spaces refuses the `Hello`, or else does not confirm the space (T1).
    fn check_space(&self, word: Word) -> Word {
        let space = self.credentials.space;
        let is_too_old = match word {
            Word::Welcome(welcome) => !welcome.confirms(space),
            Word::Rejection(Rejection { fault, .. }) | Word::Unproven(fault) => {
                fault == Fault::Malformed && !space.is_default() && !self.control.is_up()
            }
            _ => false,
        };
        let cause = "it is of a release that has no spaces; upgrade it";
        match self.servers.len() {
            _ if !is_too_old => word,
            1 => Word::Denied(cause.into()),
            // Another may be newer, and about to take the space.
            _ => Word::Failed(format!("{}: {cause}", self.servers.current())),
        }
    }

    /// The word of a server that is not of the session's own choice counts for nothing (R9).
    fn check_cluster(&mut self, word: Word) -> Word {
        let (Word::Welcome(Welcome { cluster, .. })
        | Word::Redirect(Redirect { cluster, .. })
        | Word::Rejection(Rejection { cluster, .. })) = word
        else {
            return word;
        };
        let Err(cause) = self.clusters.meet(self.servers.current(), cluster) else { return word };
        let is_hopeless =
            self.clusters.strangers() >= self.servers.len() && !self.names.are_awaited();
        if self.welcome.is_none() && is_hopeless {
            self.end(Error::Denied(cause.clone()));
        }
        Word::Failed(cause)
    }

    pub(super) fn dial_control(&mut self) {
        let features =
            Features::HISTORY | Features::LOOKOUT | Features::MEMBERS | Features::REASONS;
        let hello = Hello {
            features,
            receipt: self.receipt,
            label: self.label,
            tie: self.clusters.tie.filter(|_| self.welcome.is_none()).unwrap_or(0),
            ..self.hello(Route::Control, Token::new(0))
        };
        // Silent servers must leave time for the last one in the list.
        let budget =
            if self.welcome.is_none() { self.joining.timeout() } else { self.lease * 3 / 5 };
        let give_up_at = self.now + self.handshake_patience().min(self.servers.share_of(budget));
        self.credentials.dial(&mut self.control, self.servers.current(), hello, give_up_at);
    }

    pub(super) fn tend_lane(&mut self, shard: usize, lane: &mut Lane) {
        let Some(welcome) = self.welcome else { return };
        if std::mem::replace(&mut lane.epoch, welcome.epoch) != welcome.epoch {
            lane.disconnect(self.now);
            (lane.link, lane.cut_off_since) = (Link::new(self.lease), Some(self.now));
        }
        while let Some(word) = self.credentials.hear(&mut lane.link, self.now) {
            match word {
                Word::Welcome(its) if welcome == Welcome { features: welcome.features, ..its } => {
                    lane.start_restating(its.features, self.now);
                }
                word => {
                    let cause = self.explain(Route::Shard(shard), word);
                    self.complain_if_cut_off(shard, lane, &cause);
                    self.joining.handle_failure(Some(self.servers.current()), &cause, self.now);
                    lane.disconnect(self.now);
                }
            }
        }
        if let Some(Attempt { server, .. }) =
            self.control.attempt().filter(|_| self.control.is_up())
            && lane.link.is_down()
            && lane.link.deadline() <= self.now
        {
            let features =
                Features::AWAITED | Features::MEMBERS | Features::REASONS | Features::RANGES;
            let hello = Hello { features, ..self.hello(Route::Shard(shard), lane.seen) };
            let give_up_at = self.now + self.handshake_patience();
            self.credentials.dial(&mut lane.link, server, hello, give_up_at);
        }
        lane.probe_if_due(self.now);
    }

    /// Heartbeats are small and have their own connection, so they can pass where locks do not.
    fn complain_if_cut_off(&self, shard: usize, lane: &mut Lane, cause: &str) {
        if !self.control.is_up() || self.in_jeopardy {
            lane.cut_off_since = None;
        } else if lane.cut_off_since.take_if(|since| self.now - *since >= self.lease).is_some() {
            tracing::warn!(
                shard,
                cause,
                "heartbeats get through but this shard's locks do not, so the server may evict the \
                 session; check the path's MTU and any firewall"
            );
        }
    }

    fn hello(&self, route: Route, seen: Token) -> Hello {
        let Credentials { join, attach_key: key, .. } = self.credentials;
        let attach = |Welcome { session, node, cluster, epoch, .. }| Role::Attach {
            session,
            node,
            key,
            cluster,
            epoch,
            seen,
        };
        Hello::new(route, self.welcome.map_or(join, attach))
    }

    fn handshake_patience(&self) -> Duration {
        HANDSHAKE_PATIENCE_MAX.min(self.lease / 5)
    }

    fn handle_welcome(&mut self, welcome: Welcome) {
        (self.credentials.denials, self.is_unrecorded) = (0, false);
        match self.welcome {
            // A deposed server may still answer; there is no going back to it (R5).
            Some(known) if welcome.epoch < known.epoch => {
                return self.give_up_control(Word::Failed("the server has been deposed".into()));
            }
            Some(known) if welcome.epoch == known.epoch => {}
            _ => self.enter_epoch(welcome),
        }
        // A server that has a standby names it next.
        (self.lookout.standby, self.standby_heard_at) = (None, None);
        self.joining.forget_failures();
        self.servers.note_welcome();
        self.control.bring_up(self.now);
        self.restate_to_control(welcome.features);
    }

    fn enter_epoch(&mut self, welcome: Welcome) {
        self.joining.restart(self.now);
        // The new server would take a close before the restatement for a failure.
        if self.standing.phase() == Phase::Closing {
            self.standing.set_phase(Phase::Confirming);
        }
        (self.welcome, self.receipt, self.lanes_due) = (Some(welcome), Receipt::NONE, Time(0));
    }

    /// A new connection follows, unless the session is over.
    pub(super) fn give_up_control(&mut self, word: Word) {
        match word {
            Word::Rejection(Rejection { fault: Fault::NodeInUse, patience, .. })
                if self.welcome.is_none() =>
            {
                self.joining.handle_node_in_use(patience, self.now);
            }
            word => {
                let active =
                    if let Word::Redirect(it) = &word { it.active.clone() } else { Vec::new() };
                let cause = self.explain(Route::Control, word);
                self.joining.handle_failure(Some(self.servers.current()), &cause, self.now);
                self.names.doubt(self.now);
                if self.control.is_up() {
                    tracing::info!(cause, "the connection to the server is lost");
                } else {
                    self.servers.move_on(&active);
                }
            }
        }
        self.control.bring_down(self.now);
    }

    /// Says why a connection is no good, and ends the session if no other would be.
    fn explain(&mut self, route: Route, word: Word) -> String {
        let server = self.servers.current();
        match word {
            Word::Failed(cause) => cause,
            Word::Unproven(fault) => fault.to_string(),
            Word::Welcome(_) => Fault::WrongEpoch.to_string(),
            Word::Redirect(redirect) => {
                self.standby_heard_at = Some(self.now);
                format!("{server}: {redirect}")
            }
            Word::NeedsKeys => unreachable!("the credentials see to that"),
            Word::Denied(cause) => {
                let cause = format!("{server}: {cause}");
                self.handle_denial(&cause);
                cause
            }
            Word::Rejection(rejection) => {
                self.is_unrecorded |= rejection.fault == Fault::Unrecorded;
                self.end_by(route, rejection).into_iter().for_each(|error| self.end(error));
                rejection.fault.to_string()
            }
        }
    }

    fn end_by(&self, route: Route, Rejection { fault, patience, .. }: Rejection) -> Option<Error> {
        let (is_joining, lease) = (self.welcome.is_none(), self.lease);
        Some(match fault {
            // With everything released and confirmed, only the answer to `Close` went missing.
            Fault::UnknownSession if route == Route::Control => match self.standing.phase() {
                Phase::Closing => Error::Closed,
                _ => Error::Lost,
            },
            Fault::OtherCluster => Error::Lost,
            Fault::Limit if is_joining => Error::Refused(Refusal::Limit),
            Fault::Banned => Error::Banned(self.credentials.node.unwrap_or(0)),
            Fault::BadLease if is_joining && !patience.is_zero() => {
                let limit = match self.credentials.space {
                    space if space.is_default() => "the server's --max-lease".into(),
                    space => format!("the --max-lease of the space `{space}`"),
                };
                Error::Config(format!(
                    "a lease of {lease:?} is above {limit}; use {patience:?} or less"
                ))
            }
            Fault::UnknownSpace if is_joining => Error::Config(format!(
                "there is no space `{}`; see `heirlock space list`, or make it with `heirlock space create`",
                self.credentials.space
            )),
            Fault::UnknownSession
            | Fault::UnknownSpace
            | Fault::WrongEpoch
            | Fault::Limit
            | Fault::Version
            | Fault::Unrecorded => {
                return None;
            }
            // The server has found fault with what was said, and saying it again would not help.
            _ => Error::Protocol(fault.to_string()),
        })
    }

    /// One that is joining gives each server a chance. One that has joined keeps trying, since
    /// someone may be about to mend the keys.
    fn handle_denial(&mut self, cause: &str) {
        self.credentials.denials += 1;
        let have_all_had_one =
            self.credentials.denials >= self.servers.len() && !self.names.are_awaited();
        if self.welcome.is_none() && have_all_had_one {
            self.end(Error::Denied(cause.into()));
        } else if self.credentials.denials == 1 {
            tracing::warn!(cause, "turned away");
        }
    }
}
