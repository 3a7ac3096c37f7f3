//! Which link serves which route, and which lock.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::link::Link;
use crate::model::{LockId, Token};
use crate::wire::Route;

pub struct Routes {
    control: Link,
    /// There is none before the first welcome.
    shards: Vec<Link>,
    /// The shard whose input is being read.
    reading: usize,
}

impl Routes {
    pub fn new(lease: Duration) -> Self {
        let control = Link::new(Route::Control, lease, Token::new(0));
        Self { control, shards: Vec::new(), reading: 0 }
    }

    pub fn shards(&self) -> &[Link] {
        &self.shards
    }

    #[inline]
    pub fn link_of(&mut self, lock: LockId) -> Option<&mut Link> {
        let shard = lock.shard(self.shards.len());
        self.shards.get_mut(shard)
    }

    /// Stays with one shard until its input is used up.
    #[inline]
    pub fn shard_with_input(&mut self) -> Option<usize> {
        if !self.shards[self.reading].has_frame() {
            let mut turn = (self.reading..self.shards.len()).chain(0..self.reading);
            self.reading = turn.find(|&shard| self.shards[shard].has_frame())?;
        }
        Some(self.reading)
    }

    /// Makes ready for a new server's shards, once the old links are down.
    pub fn reshard(&mut self, shards: usize, lease: Duration) {
        let seen = self.shards.iter().map(|link| link.seen).max().unwrap_or(Token::new(0));
        let fresh = (0..shards).map(|shard| Link::new(Route::Shard(shard), lease, seen)).collect();
        let old = std::mem::replace(&mut self.shards, fresh);
        for lowering in old.into_iter().flat_map(|link| link.unconfirmed) {
            self.shards[lowering.key.lock.shard(shards)].unconfirmed.push_back(lowering);
        }
        self.reading = 0;
    }
}

impl Index<Route> for Routes {
    type Output = Link;

    #[inline]
    fn index(&self, route: Route) -> &Link {
        if let Route::Shard(shard) = route { &self.shards[shard] } else { &self.control }
    }
}

impl IndexMut<Route> for Routes {
    #[inline]
    fn index_mut(&mut self, route: Route) -> &mut Link {
        if let Route::Shard(shard) = route { &mut self.shards[shard] } else { &mut self.control }
    }
}
