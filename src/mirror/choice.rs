//! Finding a backup among the live nodes.

use crate::model::{Member, NodeId};

const HEADING: &str = "heirlock mirror 1";

/// What a node [publishes](crate::Client::publish) to say that it will be a backup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    group: String,
    domain: String,
    address: String,
}

/// A node to ask, as [`Offer::candidates`] found it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// Its number.
    pub node: NodeId,
    /// Where it takes calls.
    pub address: String,
    /// It is in another failure domain.
    pub is_apart: bool,
}

impl Offer {
    /// Only nodes of one `group` back each other up, such as those that reach the same storage.
    /// Nodes of one `domain` may die together, as on one host or in one rack. A node with an empty
    /// `address` is never chosen. With a line break in any of them there is no offer.
    pub fn new(group: &str, domain: &str, address: &str) -> Option<Self> {
        let offer = Self { group: group.into(), domain: domain.into(), address: address.into() };
        [group, domain, address].iter().all(|it| !it.contains('\n')).then_some(offer)
    }

    /// What to publish: a heading and the three parts, a line each.
    pub fn to_bytes(&self) -> Vec<u8> {
        [HEADING, &self.group, &self.domain, &self.address].join("\n").into()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut lines = str::from_utf8(bytes).ok()?.split('\n');
        lines.next().filter(|&it| it == HEADING)?;
        Self::new(lines.next()?, lines.next()?, lines.next()?)
    }

    /// Whom `node`, whose offer this is, should ask, best first: those in another domain, then those
    /// with the fewest primaries, then the next by number. Go on to the next if one does not answer.
    pub fn candidates(&self, node: NodeId, members: &[Member]) -> Vec<Candidate> {
        let others = || members.iter().filter(|it| it.node != node);
        let mut candidates = Vec::from_iter(others().filter_map(|member| {
            let Self { group, domain, address } = Self::from_bytes(&member.published)?;
            let is_apart = domain != self.domain;
            let is_fit = group == self.group && !address.is_empty();
            is_fit.then_some(Candidate { node: member.node, address, is_apart })
        }));
        candidates.sort_by_cached_key(|it| {
            let primaries = others().filter(|other| other.backup.node() == Some(it.node)).count();
            (!it.is_apart, primaries, it.node.wrapping_sub(node))
        });
        candidates
    }
}
