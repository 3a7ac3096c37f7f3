//! On a standby's control thread: idle connections on which clients wait for word of the next
//! active server, since one that goes silent tells them nothing (R5).

use std::collections::BTreeMap;

use crate::model::limits::LOOKOUTS_MAX;
use crate::model::{ClusterId, Epoch, NodeId};
use crate::transport::{Outbox, PeerId};
use crate::wire::{Features, Message, Redirect};

#[derive(Default)]
pub struct Lookouts {
    /// The one that this server last served or followed. Another's epochs would mislead a client.
    pub cluster: Option<ClusterId>,
    /// Of the last active server that it has known.
    epoch: Epoch,
    /// Each with its number in order of arrival.
    kept: BTreeMap<PeerId, (u64, NodeId)>,
    arrivals: u64,
}

impl Lookouts {
    /// A client that dies in silence leaves its lookout behind, so older ones make way.
    pub fn keep(&mut self, peer: PeerId, node: NodeId, out: &mut Outbox) {
        let own = self.kept.iter().find(|(_, it)| it.1 == node);
        let is_full = self.kept.len() >= LOOKOUTS_MAX;
        let oldest = || self.kept.iter().min_by_key(|(_, it)| it.0);
        if let Some((&older, _)) = own.or_else(|| is_full.then(oldest)?) {
            self.kept.remove(&older);
            out.close(older);
        }
        self.arrivals += 1;
        self.kept.insert(peer, (self.arrivals, node));
    }

    /// Says whether the connection was a lookout.
    pub fn forget(&mut self, peer: PeerId) -> bool {
        self.kept.remove(&peer).is_some()
    }

    /// If this names a new active server, it is each lookout's last word. One that has won but not
    /// yet written the record has epoch zero, which would move no client.
    pub fn tell(&mut self, redirect: &Redirect, out: &mut Outbox) {
        if redirect.active.is_empty() || [0, self.epoch].contains(&redirect.epoch) {
            return;
        }
        self.epoch = redirect.epoch;
        self.dismiss(redirect, out);
    }

    pub fn dismiss(&mut self, redirect: &Redirect, out: &mut Outbox) {
        for peer in std::mem::take(&mut self.kept).into_keys() {
            redirect.within(Features::empty()).encode(out.to(peer));
            out.close(peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookouts_are_kept_until_the_winner_has_an_epoch() {
        let (mut lookouts, mut out, peer) = (Lookouts::default(), Outbox::default(), PeerId(0));
        let active = vec!["tcp://127.0.0.1:1".parse().unwrap()];
        let of = |epoch| Redirect { epoch, active: active.clone(), ..Redirect::default() };
        out.reset(peer);
        lookouts.tell(&of(1), &mut out);
        lookouts.keep(peer, 1, &mut out);
        lookouts.tell(&of(0), &mut out);
        assert!(!out.is_closing(peer));
        lookouts.tell(&of(2), &mut out);
        assert!(out.is_closing(peer));
    }

    #[test]
    fn a_nodes_earlier_lookout_makes_way_or_else_the_oldest() {
        let (mut lookouts, mut out) = (Lookouts::default(), Outbox::default());
        let nodes = (1..=LOOKOUTS_MAX as NodeId).chain([7, NodeId::MAX]);
        // Numbers are reused, so the lowest need not be the oldest.
        let peers = (0..LOOKOUTS_MAX + 2).rev().map(PeerId);
        for (peer, node) in peers.clone().zip(nodes) {
            out.reset(peer);
            lookouts.keep(peer, node, &mut out);
        }
        let closed = peers.enumerate().filter(|&(_, peer)| out.is_closing(peer)).map(|it| it.0);
        assert_eq!((Vec::from_iter(closed), lookouts.kept.len()), (vec![0, 6], LOOKOUTS_MAX));
    }
}
