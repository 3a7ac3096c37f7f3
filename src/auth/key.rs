//! One key: what it is for, how others follow from it, and its line in a key file.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::model::{NodeId, TEMPORARY_NODES};

/// The last character is the version.
const PREFIX: &str = "heirlock1";

/// Names a cluster key and all that is derived from it. It is no secret.
pub type KeyId = [u8; 8];
pub type Digest = [u8; 32];

/// What a key lets its holder do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Everything, since every other key can be derived from it.
    Cluster,
    Node(NodeId),
    Temporary,
    Operator,
    /// Use the reference store and the cache nodes' mirrors.
    Volume,
}

impl Scope {
    /// The scope for the connections of a session that has joined as `node`.
    pub fn of_member(node: NodeId) -> Self {
        if node >= TEMPORARY_NODES { Self::Temporary } else { Self::Node(node) }
    }

    fn parse(text: &str) -> Option<Self> {
        let node = text.strip_prefix("node-").and_then(|it| it.parse().ok()).map(Self::Node);
        let scopes = [Self::Cluster, Self::Temporary, Self::Operator, Self::Volume];
        scopes.into_iter().chain(node).find(|scope| scope.to_string() == text)
    }

    /// The command that makes such a key.
    pub fn remedy(self) -> String {
        let flag = match self {
            Self::Cluster => return "`heirlock keygen`".into(),
            Self::Node(node) => format!("node {node}"),
            other => other.to_string(),
        };
        format!("`heirlock keygen --key-file CLUSTER_KEY --{flag}`")
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => write!(formatter, "cluster"),
            Self::Node(node) => write!(formatter, "node-{node}"),
            Self::Temporary => write!(formatter, "temporary"),
            Self::Operator => write!(formatter, "operator"),
            Self::Volume => write!(formatter, "volume"),
        }
    }
}

#[derive(Clone)]
pub struct Key {
    pub(super) scope: Scope,
    pub(super) id: KeyId,
    secret: Digest,
}

impl Key {
    pub fn generate() -> Self {
        Self::cluster(random())
    }

    fn cluster(secret: Digest) -> Self {
        let mut key = Self { scope: Scope::Cluster, id: KeyId::default(), secret };
        key.id = *key.sign(&[b"heirlock id"]).first_chunk().expect("a digest is longer");
        key
    }

    /// The key for `scope`, if this is it or the cluster key.
    pub fn for_scope(&self, scope: Scope) -> Option<Self> {
        if self.scope == scope {
            return Some(self.clone());
        }
        let secret = self.sign(&[b"heirlock key ", scope.to_string().as_bytes()]);
        (self.scope == Scope::Cluster).then_some(Self { scope, id: self.id, secret })
    }

    /// Its line in a key file. Not `Display`, so that it cannot slip into a log.
    pub fn reveal(&self) -> String {
        format!("{PREFIX}:{}:{}:{}", self.scope, hex::encode(self.id), hex::encode(self.secret))
    }

    pub(super) fn parse(line: &str) -> Option<Self> {
        let [PREFIX, scope, id, secret] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (id, secret) = (hex::FromHex::from_hex(id).ok()?, hex::FromHex::from_hex(secret).ok()?);
        let key = Self { scope: Scope::parse(scope)?, id, secret };
        (key.scope != Scope::Cluster || Self::cluster(secret).id == id).then_some(key)
    }

    pub(super) fn sign(&self, parts: &[&[u8]]) -> Digest {
        self.mac(parts).finalize().into_bytes().into()
    }

    pub(super) fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.secret).expect("HMAC takes any length");
        parts.iter().fold(mac, Mac::chain_update)
    }
}

pub(super) fn random() -> Digest {
    let mut bytes = Digest::default();
    getrandom::fill(&mut bytes).expect("the kernel has random numbers");
    bytes
}
