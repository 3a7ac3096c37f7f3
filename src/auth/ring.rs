//! Keys that are in memory. No I/O.

use std::sync::{Arc, PoisonError, RwLock};

use super::{Key, Scope};

/// What a handshake draws on. Clones share the keys, so a rotation reaches every thread at once.
#[derive(Clone)]
pub struct KeyRing(Arc<RwLock<Vec<Key>>>);

impl KeyRing {
    pub fn new(keys: Vec<Key>) -> Self {
        Self(Arc::new(keys.into()))
    }

    /// The key for `scope` from each cluster key that the ring has one from.
    pub fn for_scope(&self, scope: Scope) -> Vec<Key> {
        self.all().iter().filter_map(|key| key.for_scope(scope)).collect()
    }

    /// Refuses to lose the last cluster key, since a server without one could let nobody back in.
    pub fn replace(&self, new: Vec<Key>) -> Result<(), &'static str> {
        let has_cluster_key = |keys: &[Key]| keys.iter().any(|key| key.scope == Scope::Cluster);
        let mut keys = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if has_cluster_key(&keys) && !has_cluster_key(&new) {
            return Err("there is no cluster key any more; put one back");
        }
        *keys = new;
        Ok(())
    }

    pub(super) fn all(&self) -> Vec<Key> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
