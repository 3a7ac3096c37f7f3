//! One key: what it is for, how others follow from it, and its line in a key file.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::model::{NodeId, SpaceName, TEMPORARY_NODES};

/// The last character is the version.
const PREFIX: &str = "heirlock1";

/// Names a cluster key and all that is derived from it. It is no secret.
pub type KeyId = [u8; 8];
pub type Digest = [u8; 32];

/// What a key lets its holder do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Everything, since every other key of its space can be derived from it. That of `default` also
    /// gives those of all other spaces.
    Cluster,
    Node(NodeId),
    Temporary,
    Operator,
    /// Look as an operator does, and give no order. It is derived from the operator's.
    Observer,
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
        let scopes = [Self::Cluster, Self::Temporary, Self::Operator, Self::Observer, Self::Volume];
        scopes.into_iter().chain(node).find(|scope| scope.to_string() == text)
    }

    /// The command that makes such a key.
    pub fn remedy(self, space: SpaceName) -> String {
        let space = if space.is_default() { String::new() } else { format!(" --space {space}") };
        let flag = match self {
            Self::Cluster if space.is_empty() => return "`heirlock keygen`".into(),
            Self::Cluster => String::new(),
            Self::Node(node) => format!(" --node {node}"),
            other => format!(" --{other}"),
        };
        format!("`heirlock keygen --key-file CLUSTER_KEY{space}{flag}`")
    }

    /// As a key file has it.
    pub(super) fn within(self, space: SpaceName) -> String {
        if space.is_default() { self.to_string() } else { format!("{space}/{self}") }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => write!(formatter, "cluster"),
            Self::Node(node) => write!(formatter, "node-{node}"),
            Self::Temporary => write!(formatter, "temporary"),
            Self::Operator => write!(formatter, "operator"),
            Self::Observer => write!(formatter, "observer"),
            Self::Volume => write!(formatter, "volume"),
        }
    }
}

#[derive(Clone)]
pub struct Key {
    pub(super) space: SpaceName,
    pub(super) scope: Scope,
    pub(super) id: KeyId,
    secret: Digest,
}

impl Key {
    pub fn generate() -> Self {
        Self::cluster(random())
    }

    fn cluster(secret: Digest) -> Self {
        let mut key =
            Self { space: SpaceName::DEFAULT, scope: Scope::Cluster, id: KeyId::default(), secret };
        key.id = *key.sign(&[b"heirlock id"]).first_chunk().expect("a digest is longer");
        key
    }

    /// Whether it is a server's, from which all others follow.
    pub(super) fn is_root(&self) -> bool {
        self.scope == Scope::Cluster && self.space.is_default()
    }

    /// This key if it is of that space, or else the space's cluster key, if this gives it.
    pub fn for_space(&self, space: SpaceName) -> Option<Self> {
        if self.space == space {
            return Some(self.clone());
        }
        let secret = self.sign(&[b"heirlock space ", space.as_str().as_bytes()]);
        self.is_root().then_some(Self { space, secret, ..*self })
    }

    /// The key for `scope` in the same space, if this is it or gives it.
    pub fn for_scope(&self, scope: Scope) -> Option<Self> {
        let parent = match scope {
            _ if self.scope == scope => return Some(self.clone()),
            Scope::Cluster => return None,
            Scope::Observer => self.for_scope(Scope::Operator)?,
            _ => self.for_scope(Scope::Cluster)?,
        };
        let secret = parent.sign(&[b"heirlock key ", scope.to_string().as_bytes()]);
        Some(Self { scope, secret, ..parent })
    }

    /// Its line in a key file. Not `Display`, so that it cannot slip into a log.
    pub fn reveal(&self) -> String {
        format!(
            "{PREFIX}:{}:{}:{}",
            self.scope.within(self.space),
            hex::encode(self.id),
            hex::encode(self.secret)
        )
    }

    pub(super) fn parse(line: &str) -> Option<Self> {
        let [PREFIX, scope, id, secret] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (id, secret) = (hex::FromHex::from_hex(id).ok()?, hex::FromHex::from_hex(secret).ok()?);
        let (space, scope) = match scope.split_once('/') {
            Some((space, scope)) => (space.parse().ok()?, scope),
            None => (SpaceName::DEFAULT, scope),
        };
        let key = Self { space, scope: Scope::parse(scope)?, id, secret };
        (!key.is_root() || Self::cluster(secret).id == id).then_some(key)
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
