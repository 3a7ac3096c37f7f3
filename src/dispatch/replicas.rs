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
}

#[derive(Default)]
pub struct Replicas {
    followed: Vec<Followed>,
    /// Reads that have brought changes.
    pub reads: u64,
}

impl Replicas {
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
        self.followed.push(Followed { shard, link, replica, applied: 0 });
    }

    /// Takes a connection's bytes if it is one of these, and says whether it is.
    #[inline]
    pub fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) -> bool {
        let Some(followed) = self.followed.iter_mut().find(|it| it.is_on(peer)) else {
            return false;
        };
        self.reads += 1;
        if let Err(cause) = followed.hear(bytes, out.to(peer)) {
            tracing::warn!(shard = followed.shard, cause, "cannot follow a shard");
            followed.link = None;
            out.close(peer);
        }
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

    fn hear(&mut self, bytes: &[u8], output: &mut Vec<u8>) -> Result<(), String> {
        let link = self.link.as_mut().expect("it was found by its link");
        link.hear(bytes, output)?;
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
            StandbyWord::Applied(self.applied).encode(output);
        }
        Ok(())
    }
}
