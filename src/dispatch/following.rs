//! On a standby's control thread: one spell of following the active server, which may end in a
//! takeover (R7).

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::uplink::{Rebuff, Uplink};
use super::{FromControl, Handshakes, ToShard, ToWriter};
use crate::model::limits::STANDBY_PATIENCE;
use crate::model::{Address, ClusterId, Epoch, Life, SpaceName, Time};
use crate::replica::{PassedTable, Replica, Stamp};
use crate::transport::{Outbox, PeerId};
use crate::wire::standby::{ActiveWord, StandbyWord};
use crate::wire::{Hello, Message, Role, Route, Welcome, split_frame};

/// A standby waits this many times as long as the active server does. So when only the link
/// between them is cut, the active server is first to etcd, and stays.
const PATIENCES: u32 = 2;

enum Stage {
    /// It has no replicas.
    Cold,
    Following,
    /// It acknowledges no more, and waits for so many of its own shards' threads.
    Gathering(usize, BTreeMap<usize, Replica>),
    Over,
}

pub struct Following {
    space: SpaceName,
    life: Life,
    epoch: Epoch,
    active: SocketAddr,
    /// How many threads it has for replicas.
    own_shards: usize,
    link: Option<Uplink>,
    welcome: Option<Welcome>,
    stage: Stage,
    patience: Duration,
    /// Of the record, as last heard.
    writes: u64,
    /// None if that was in this turn.
    heard: Option<Time>,
    /// Why the active server cannot be followed, for the caller to take.
    pub trouble: Option<Rebuff>,
}

type Output = VecDeque<FromControl>;

impl Following {
    pub fn start(
        space: SpaceName,
        life: Life,
        epoch: Epoch,
        active: SocketAddr,
        own_shards: usize,
        output: &mut Output,
    ) -> Self {
        let following = Self {
            space,
            life,
            epoch,
            active,
            own_shards,
            link: None,
            welcome: None,
            stage: Stage::Cold,
            patience: STANDBY_PATIENCE,
            writes: 0,
            heard: None,
            trouble: None,
        };
        following.dial(Route::Control, Route::Control, output);
        following
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        self.welcome.map(|welcome| welcome.cluster)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }

    pub fn is_on(&self, peer: PeerId) -> bool {
        self.link.as_ref().is_some_and(|link| link.peer == peer)
    }

    pub fn handle_dialed(
        &mut self,
        peer: PeerId,
        hello: Hello,
        handshakes: &mut Handshakes,
        out: &mut Outbox,
    ) {
        if hello.role == self.role() {
            self.link = Some(Uplink::new(peer, handshakes.greet(hello, out.to(peer))));
        } else {
            out.close(peer);
        }
    }

    /// `own` is where this server's clients are to go.
    pub fn hear(&mut self, bytes: &[u8], own: &[Address], output: &mut Output, out: &mut Outbox) {
        let mut link = self.link.take().expect("the caller has checked");
        match link.hear(bytes, out) {
            Ok(None) => {}
            Ok(welcome) => {
                self.welcome = welcome;
                StandbyWord::Offer(own.into()).encode(out.to(link.peer));
            }
            Err(cause) => {
                (self.trouble, self.stage) = (Some(cause), Stage::Over);
                return out.close(link.peer);
            }
        }
        let mut rest = &link.unread[..];
        while let Some(Welcome { shards, .. }) = self.welcome
            && let Some((frame, body)) = split_frame(&mut rest)
        {
            self.heard = None;
            match (ActiveWord::decode(frame, body), &self.stage) {
                (Ok(ActiveWord::Beat(patience, writes)), _) => {
                    (self.patience, self.writes) = (patience, writes);
                    StandbyWord::Beat.encode(out.to(link.peer));
                }
                (Ok(ActiveWord::Follow), Stage::Cold) => {
                    self.stage = Stage::Following;
                    for shard in 0..shards {
                        self.dial(
                            Route::Shard(shard),
                            Route::Shard(shard % self.own_shards),
                            output,
                        );
                    }
                }
                (Ok(ActiveWord::Yield), _) => self.gather(output),
                // A later release may have more to say.
                _ => {}
            }
        }
        link.unread.drain(..link.unread.len() - rest.len());
        self.link = Some(link);
    }

    /// For when this server's addresses have changed since its welcome.
    pub fn offer_again(&self, own: &[Address], out: &mut Outbox) {
        if let (Some(link), Some(_), false) = (&self.link, self.welcome, self.is_over()) {
            StandbyWord::Offer(own.into()).encode(out.to(link.peer));
        }
    }

    /// That is no cause to take over yet: a live server removes it first.
    pub fn handle_closed(&mut self) {
        self.link = None;
    }

    pub fn handle_time(&mut self, now: Time, output: &mut Output) {
        self.heard.get_or_insert(now);
        match self.stage {
            _ if now < self.deadline() => {}
            Stage::Following => {
                tracing::warn!(epoch = self.epoch, "the active server is silent");
                self.gather(output);
            }
            _ => {
                self.trouble = self.welcome.is_none().then_some(Rebuff::Silence);
                self.stage = Stage::Over;
            }
        }
    }

    pub fn deadline(&self) -> Time {
        match (&self.stage, self.heard) {
            (Stage::Cold | Stage::Following, Some(heard)) => heard + PATIENCES * self.patience,
            _ => Time::NEVER,
        }
    }

    /// With all of the table it asks etcd, which knows whether it is still in step. Its link stays
    /// up meanwhile, since a server that has yielded waits for its end.
    pub fn handle_replicas(
        &mut self,
        life: Life,
        replicas: Vec<(usize, Replica)>,
        output: &mut Output,
    ) {
        let Stage::Gathering(awaited, all) = &mut self.stage else { return };
        if life != self.life {
            return;
        }
        all.extend(replicas);
        *awaited -= 1;
        if *awaited == 0 {
            let Welcome { cluster, epoch, shards, .. } = self.welcome.expect("it has followed");
            if all.len() == shards {
                let shards = std::mem::take(all).into_values().collect();
                let table = Arc::new(PassedTable {
                    stamp: Stamp { cluster, epoch, writes: self.writes },
                    shards,
                });
                output.push_back(FromControl::ToWriter(ToWriter::TakeOver(life, table)));
            }
            self.stage = Stage::Over;
        }
    }

    /// Ends it with no takeover.
    pub fn drop_links(mut self, output: &mut Output, out: &mut Outbox) {
        self.link.take().inspect(|link| out.close(link.peer));
        self.gather(output);
    }

    /// If its threads have replicas, they are to acknowledge no more, and hand them in.
    pub fn gather(&mut self, output: &mut Output) {
        if matches!(self.stage, Stage::Following) {
            self.stage = Stage::Gathering(self.own_shards, BTreeMap::new());
            output.push_back(FromControl::ToEveryShard(ToShard::StopFollowing(self.life)));
        }
    }

    fn dial(&self, route: Route, thread: Route, output: &mut Output) {
        output.push_back(FromControl::Dial(
            self.active,
            thread,
            Hello::new(route, self.role()).within(self.space),
        ));
    }

    fn role(&self) -> Role {
        Role::Standby { life: self.life, epoch: self.epoch }
    }
}
