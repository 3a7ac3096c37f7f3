//! The cached locks that nobody uses, in the order in which they are evicted.

use super::Slot;

/// A ring through `links`. Node 0 is its anchor, and a slot's node is the slot plus one. A node
/// outside the ring points at itself.
pub struct IdleList {
    links: Vec<Links>,
    len: usize,
}

#[derive(Clone, Copy)]
struct Links {
    older: u32,
    newer: u32,
}

impl Links {
    fn alone(node: usize) -> Self {
        Self { older: node as u32, newer: node as u32 }
    }
}

impl IdleList {
    pub fn new() -> Self {
        Self { links: vec![Links::alone(0)], len: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn oldest(&self) -> Option<Slot> {
        (self.links[0].newer as usize).checked_sub(1)
    }

    /// Makes room for a slot, so that the other calls need not.
    pub fn reserve(&mut self, slot: Slot) {
        let known = self.links.len();
        self.links.extend((known..=slot + 1).map(Links::alone));
    }

    /// Adds a slot as the newest, unless it is listed.
    #[inline]
    pub fn insert(&mut self, slot: Slot) {
        let node = slot + 1;
        if self.links[node].newer as usize == node {
            let older = std::mem::replace(&mut self.links[0].older, node as u32);
            self.links[older as usize].newer = node as u32;
            self.links[node] = Links { older, newer: 0 };
            self.len += 1;
        }
    }

    /// Removes a slot, if it is listed.
    #[inline]
    pub fn remove(&mut self, slot: Slot) {
        let node = slot + 1;
        let Links { older, newer } = self.links[node];
        if newer as usize != node {
            self.links[older as usize].newer = newer;
            self.links[newer as usize].older = older;
            self.links[node] = Links::alone(node);
            self.len -= 1;
        }
    }
}
