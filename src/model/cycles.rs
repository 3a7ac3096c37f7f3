//! Finds the cycles among sessions that wait for each other (X8).

use std::collections::BTreeMap;

use super::SessionId;

/// Cycles that have no wait in common, and leave none behind. `ends` says who waits, and for whom.
pub fn cycles<W>(waits: Vec<W>, ends: impl Fn(&W) -> (SessionId, SessionId)) -> Vec<Vec<W>> {
    let mut unfollowed: BTreeMap<SessionId, Vec<W>> = BTreeMap::new();
    waits
        .into_iter()
        .rev()
        .for_each(|wait| unfollowed.entry(ends(&wait).0).or_default().push(wait));
    let mut cycles = Vec::new();
    for first in Vec::from_iter(unfollowed.keys().copied()) {
        // Each session on the path, with the place of its wait there.
        let (mut path, mut places) = (Vec::new(), BTreeMap::new());
        loop {
            let session = path.last().map_or(first, |wait| ends(wait).1);
            if let Some(&place) = places.get(&session) {
                let cycle = path.split_off(place);
                cycle.iter().for_each(|wait| _ = places.remove(&ends(wait).0));
                cycles.push(cycle);
            } else if let Some(wait) = unfollowed.get_mut(&session).and_then(Vec::pop) {
                places.insert(session, path.len());
                path.push(wait);
            } else if let Some(dead_end) = path.pop() {
                places.remove(&ends(&dead_end).0);
            } else {
                break;
            }
        }
    }
    cycles
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_cycles_that_share_a_session_and_leaves_out_those_who_only_wait_behind() {
        let waits = vec![(1, 2), (2, 9), (2, 3), (3, 2), (3, 4), (4, 5), (5, 3), (6, 7), (7, 8)];
        let found = cycles(waits, |&(one, other)| (SessionId::new(one), SessionId::new(other)));
        assert_eq!(found, [vec![(2, 3), (3, 2)], vec![(3, 4), (4, 5), (5, 3)]]);
    }
}
