//! On a standby's shard thread: the replicas of some of the active server's shards (R7).

use super::Handshakes;
use super::uplink::Uplink;
use crate::replica::Replica;
use crate::transport::{Outbox, PeerId};
use crate::wire::standby::{Changes, StandbyWord};
use crate::wire::{Hello, Message, Route};

struct Followed {
    shard: usize,
    /// None once it has ended. The replica is as good as it was then.
    link: Option<Uplink>,
    replica: Replica,
    applied: u64,
    /// How many shards the active server has, once it has said.
    shards: usize,
    has_warned: bool,
}

pub struct Replicas {
    followed: Vec<Followed>,
    /// This server takes over with no larger table, over all of its threads.
    pub table_bytes_max: usize,
    /// Reads that have brought changes.
    pub reads: u64,
}

impl Replicas {
    pub fn new(table_bytes_max: usize) -> Self {
        Self { followed: Vec::new(), table_bytes_max, reads: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.followed.iter().map(|it| it.replica.bytes()).sum()
    }

    pub fn follow(
        &mut self,
        peer: PeerId,
        hello: Hello,
        handshakes: &mut Handshakes,
        out: &mut Outbox,
    ) {
        let Route::Shard(shard) = hello.route else { unreachable!("control has its own link") };
        let link = Some(Uplink::new(peer, handshakes.greet(hello, out.to(peer))));
        let replica = Replica::new(handshakes.draw());
        self.followed.push(Followed {
            shard,
            link,
            replica,
            applied: 0,
            shards: 1,
            has_warned: false,
        });
    }

    /// Takes a connection's bytes if it is one of these, and says whether it is.
    #[inline]
    pub fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) -> bool {
        let Some(followed) = self.followed.iter_mut().find(|it| it.is_on(peer)) else {
            return false;
        };
        self.reads += 1;
        if let Err(cause) = followed.hear(bytes, out) {
            tracing::warn!(shard = followed.shard, cause, "cannot follow a shard");
            followed.link = None;
            out.close(peer);
        }
        followed.warn_if_too_large(self.table_bytes_max);
        true
    }

    pub fn handle_closed(&mut self, peer: PeerId) -> bool {
        self.followed.iter_mut().find(|it| it.is_on(peer)).map(|it| it.link = None).is_some()
    }

    /// Acknowledges nothing more, and hands over those that have caught up, each with its shard.
    pub fn stop(&mut self, out: &mut Outbox) -> Vec<(usize, Replica)> {
        self.followed.iter().flat_map(|it| &it.link).for_each(|link| out.close(link.peer));
        let whole = self.followed.drain(..).filter(|it| it.replica.is_whole());
        whole.map(|it| (it.shard, it.replica)).collect()
    }
}

impl Followed {
    fn is_on(&self, peer: PeerId) -> bool {
        self.link.as_ref().is_some_and(|link| link.peer == peer)
    }

    /// The shards are about equally full, so each speaks for the table. It warns again only after
    /// shrinking by a quarter, so that a table at the limit does not flood the log.
    fn warn_if_too_large(&mut self, table_bytes_max: usize) {
        let bytes = self.replica.bytes().saturating_mul(self.shards);
        if bytes > table_bytes_max && !self.has_warned {
            self.has_warned = true;
            tracing::error!(
                shard = self.shard,
                limit = table_bytes_max,
                "the table is outgrowing half of this standby's memory for locks, so a takeover \
                 would have a grace even if it is in step; raise its --max-memory"
            );
        } else if bytes < table_bytes_max - table_bytes_max / 4 {
            self.has_warned = false;
        }
    }

    fn hear(&mut self, bytes: &[u8], out: &mut Outbox) -> Result<(), String> {
        let link = self.link.as_mut().expect("it was found by its link");
        if let Some(welcome) = link.hear(bytes, out).map_err(|it| it.to_string())? {
            self.shards = welcome.shards;
        }
        let mut rest = &link.unread[..];
        while link.is_up()
            && let Some(changes) = Changes::split(&mut rest).map_err(|it| it.to_string())?
        {
            self.replica.apply(changes).map_err(|it| it.to_string())?;
        }
        let count = link.unread.len() - rest.len();
        if count > 0 {
            link.unread.drain(..count);
            self.applied += count as u64;
            StandbyWord::Applied(self.applied).encode(out.to(link.peer));
        }
        Ok(())
    }
}
