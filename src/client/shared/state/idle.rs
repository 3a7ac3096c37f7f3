//! The cached locks that nobody uses, in the order in which they are evicted.

use super::Slot;

/// A ring through `nodes`. Node 0 is its anchor, and a slot's node is the slot plus one. A node
/// outside the ring points at itself.
pub struct IdleList {
    nodes: Vec<Neighbours>,
    len: usize,
    capacity: usize,
}

#[derive(Clone, Copy)]
struct Neighbours {
    older: u32,
    newer: u32,
}

impl Neighbours {
    fn alone(node: usize) -> Self {
        Self { older: node as u32, newer: node as u32 }
    }
}

impl IdleList {
    pub fn new(capacity: usize) -> Self {
        Self { nodes: vec![Neighbours::alone(0)], len: 0, capacity }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.len < self.capacity
    }

    pub fn stop_caching(&mut self) {
        self.capacity = 0;
    }

    /// The oldest, if there are too many.
    #[inline]
    pub fn next_to_evict(&self) -> Option<Slot> {
        (self.len > self.capacity).then(|| self.nodes[0].newer as usize - 1)
    }

    /// Makes room for a slot, so that the other calls need not.
    pub fn reserve(&mut self, slot: Slot) {
        let known = self.nodes.len();
        self.nodes.extend((known..=slot + 1).map(Neighbours::alone));
    }

    /// Adds a slot as the newest, unless it is listed.
    #[inline]
    pub fn insert(&mut self, slot: Slot) {
        let node = slot + 1;
        if self.nodes[node].newer as usize == node {
            let older = std::mem::replace(&mut self.nodes[0].older, node as u32);
            self.nodes[older as usize].newer = node as u32;
            self.nodes[node] = Neighbours { older, newer: 0 };
            self.len += 1;
        }
    }

    /// Removes a slot, if it is listed.
    #[inline]
    pub fn remove(&mut self, slot: Slot) {
        let node = slot + 1;
        let Neighbours { older, newer } = self.nodes[node];
        if newer as usize != node {
            self.nodes[older as usize].newer = newer;
            self.nodes[newer as usize].older = older;
            self.nodes[node] = Neighbours::alone(node);
            self.len -= 1;
        }
    }
}
