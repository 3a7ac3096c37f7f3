//! Keys that are in memory. No I/O.

use std::sync::{Arc, PoisonError, RwLock};

use super::{Encryption, Key, Scope};
use crate::model::SpaceName;

/// What a handshake draws on. Clones share the keys, so a rotation reaches every thread at once.
#[derive(Clone)]
pub struct KeyRing {
    keys: Arc<RwLock<Vec<Key>>>,
    /// The one whose keys it gives out.
    pub(super) space: SpaceName,
    /// What handshakes with these keys ask for.
    pub encryption: Encryption,
}

impl KeyRing {
    pub fn new(keys: Vec<Key>) -> Self {
        Self {
            keys: Arc::new(keys.into()),
            space: SpaceName::DEFAULT,
            encryption: Encryption::default(),
        }
    }

    /// The same keys, for use in another space.
    #[must_use]
    pub fn within(&self, space: SpaceName) -> Self {
        Self { space, ..self.clone() }
    }

    #[must_use]
    pub fn with(self, encryption: Encryption) -> Self {
        Self { encryption, ..self }
    }

    /// The key for `scope` from each cluster key that the ring has one from.
    pub fn for_scope(&self, scope: Scope) -> Vec<Key> {
        self.all().iter().filter_map(|key| key.for_space(self.space)?.for_scope(scope)).collect()
    }

    /// Refuses to lose the last cluster key, since a server without one could let nobody back in.
    pub fn replace(&self, new: Vec<Key>) -> Result<(), &'static str> {
        let has_cluster_key = |keys: &[Key]| keys.iter().any(Key::is_root);
        let mut keys = self.keys.write().unwrap_or_else(PoisonError::into_inner);
        if has_cluster_key(&keys) && !has_cluster_key(&new) {
            return Err("there is no cluster key any more; put one back");
        }
        *keys = new;
        Ok(())
    }

    pub(super) fn all(&self) -> Vec<Key> {
        self.keys.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
