//! Going on with a session in another process, which to the server is a reconnect (S4).

use super::Session;
use crate::model::{ClusterId, Epoch, NodeId, SessionId, Token};
use crate::wire::{Features, Welcome};

/// All that takes, besides the holds. Whoever has it can speak for the session.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "server", derive(serde::Serialize, serde::Deserialize))]
pub struct Resumption {
    pub cluster: ClusterId,
    pub epoch: Epoch,
    pub shards: usize,
    pub node: NodeId,
    pub session: u64,
    pub key: u64,
    /// The highest token read from any shard.
    pub seen: u64,
    /// The last to welcome it, which is tried first.
    pub server: String,
}

impl Session {
    /// Call it before the first turn.
    #[must_use]
    pub fn resuming(mut self, resumption: &Resumption) -> Self {
        let Resumption { cluster, epoch, shards, node, session, key, .. } = *resumption;
        let (session, features) = (SessionId::new(session), Features::empty());
        self.welcome = Some(Welcome { cluster, epoch, shards, session, node, features });
        self.credentials.attach_key = key;
        if let Ok(server) = resumption.server.parse() {
            self.servers.go_to(server);
            self.servers.note_welcome();
        }
        self
    }

    pub(in crate::client::core) fn resumption(&self, seen: Token) -> Option<Resumption> {
        let Welcome { cluster, epoch, shards, session, node, .. } = self.welcome?;
        let (session, key, seen) = (session.get(), self.credentials.attach_key, seen.get());
        let server = self.servers.home()?.to_string();
        Some(Resumption { cluster, epoch, shards, node, session, key, seen, server })
    }
}
