//! Which server is to have which space (T4). Every server works it out from the same listing. None of
//! it bears on safety: the election decides who is active.

use crate::model::{Address, SpaceName};
use crate::record::etcd::{Listing, Plan, SpaceEntry};

/// By server, for those that take spaces: how many named ones it has or is getting.
struct Loads(Vec<(Address, usize)>);

impl Loads {
    /// Of two that are even, the one with `default` comes last.
    fn of(listing: &Listing) -> Self {
        let has_default =
            |server| home(listing, &listing.spaces[&SpaceName::DEFAULT]) == Some(server);
        let willing = listing.servers.iter().filter(|it| !it.is_draining);
        let mut loads = Self(willing.map(|it| (it.name(), 0)).collect());
        loads.0.sort_by_key(|it| has_default(it.0));
        named(listing).filter_map(|(_, it)| home(listing, it)).for_each(|it| loads.add(it));
        loads
    }

    fn has(&self, server: Address) -> bool {
        self.0.iter().any(|it| it.0 == server)
    }

    fn add(&mut self, server: Address) {
        self.0.iter_mut().filter(|it| it.0 == server).for_each(|it| it.1 += 1);
    }

    /// Takes one from that server and gives it to the lightest, if that makes them more even.
    fn relieve(&mut self, server: Address) -> Option<Address> {
        let least = self.0.iter().map(|it| it.1).min()?;
        self.0.iter_mut().find(|it| it.0 == server && it.1 > least + 1)?.1 -= 1;
        self.pick()
    }

    /// Gives the lightest one more.
    fn pick(&mut self) -> Option<Address> {
        let lightest = self.0.iter_mut().min_by_key(|it| it.1)?;
        lightest.1 += 1;
        Some(lightest.0)
    }
}

fn named(listing: &Listing) -> impl Iterator<Item = (SpaceName, &SpaceEntry)> {
    listing.spaces.iter().map(|(&name, entry)| (name, entry)).filter(|it| !it.0.is_default())
}

/// The server that its plan names, if that takes spaces.
fn heir(listing: &Listing, space: &SpaceEntry) -> Option<Address> {
    listing.server_at(space.plan?.server).filter(|it| !it.is_draining).map(|it| it.name())
}

/// Where it is, or is about to be.
fn home(listing: &Listing, space: &SpaceEntry) -> Option<Address> {
    let is_leaving = space.active.is_none() || space.plan.is_some_and(|it| it.is_move);
    heir(listing, space).filter(|_| is_leaving).or(listing.server_of(space).map(|it| it.name()))
}

/// Who is to take each named space that has no server.
pub fn first_choices(listing: &Listing) -> Vec<(SpaceName, Address)> {
    let mut loads = Loads::of(listing);
    let vacant = named(listing).filter(|it| it.1.active.is_none());
    vacant
        .filter_map(|(name, it)| Some((name, heir(listing, it).or_else(|| loads.pick())?)))
        .collect()
}

/// The plans that `own` is to change, for the spaces that it has. The followers are spread so that
/// the others would be even if it died.
pub fn new_plans(
    listing: &Listing,
    own: Address,
    needs_follower: impl Fn(SpaceName) -> bool,
    is_overdue: impl Fn(SpaceName) -> bool,
) -> Vec<(SpaceName, Option<Plan>)> {
    let is_draining = listing.server_at(own).is_some_and(|it| it.is_draining);
    let mut loads = Loads::of(listing);
    loads.0.retain(|it| it.0 != own);
    let is_own = |it: &SpaceEntry| {
        listing.server_of(it).is_some_and(|it| it.name() == own)
            && it.active.as_ref().is_some_and(|it| it.epoch > 0)
    };
    let (mut open, mut plans) = (Vec::new(), Vec::new());
    for (&name, space) in listing.spaces.iter().filter(|it| is_own(it.1)) {
        let plan = space.plan.filter(|it| loads.has(it.server));
        let is_followed = !name.is_default() && needs_follower(name);
        match plan {
            Some(Plan { is_move: true, .. }) if !is_overdue(name) => {}
            // A drain tries again at the next view.
            Some(Plan { is_move: true, .. }) => plans.push((name, None)),
            Some(Plan { server, .. }) if is_draining || is_followed => {
                loads.add(server);
                plans.push((name, Some(Plan { server, is_move: is_draining })));
            }
            _ if is_draining || is_followed => open.push(name),
            _ => plans.push((name, None)),
        }
    }
    // Followers that were chosen while a server was away are uneven. They stay so, since a change
    // leaves a moment with none, but a drain need not go by them.
    for plan in plans.iter_mut().filter_map(|it| it.1.as_mut()).filter(|it| it.is_move) {
        plan.server = loads.relieve(plan.server).unwrap_or(plan.server);
    }
    open.sort_by_key(|name| name.is_default());
    plans.extend(
        open.into_iter()
            .map(|name| (name, loads.pick().map(|server| Plan { server, is_move: is_draining }))),
    );
    plans.retain(|(name, plan)| listing.spaces[name].plan != *plan);
    plans
}

/// The fewest moves after which no server has two named spaces more than another.
pub fn balancing_moves(listing: &Listing) -> Vec<(SpaceName, Address)> {
    let (mut loads, mut moves) = (Loads::of(listing), Vec::<(SpaceName, Address)>::new());
    loop {
        let lightest = loads.0.iter().copied().min_by_key(|it| it.1);
        let Some((heaviest, (to, least))) = loads.0.iter_mut().max_by_key(|it| it.1).zip(lightest)
        else {
            return moves;
        };
        let may_go = |(name, it): &(SpaceName, &SpaceEntry)| {
            home(listing, it) == Some(heaviest.0) && moves.iter().all(|it| it.0 != *name)
        };
        // One that is followed there already has the least to catch up.
        let next = named(listing).filter(may_go).min_by_key(|it| heir(listing, it.1) != Some(to));
        let Some((name, _)) = next.filter(|_| heaviest.1 > least + 1) else { return moves };
        heaviest.1 -= 1;
        loads.add(to);
        moves.push((name, to));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::etcd::{Holder, ServerEntry};

    fn server(number: u16) -> Address {
        Address::Tcp(([127, 0, 0, 1], number).into())
    }

    /// Servers 1 to 3, and a space for each of `homes`. Zero is none.
    fn listing(homes: &[u16]) -> Listing {
        let entry = |number| ServerEntry {
            lease: i64::from(number),
            addresses: vec![server(number)],
            is_draining: false,
        };
        let space = |(index, &home): (usize, &u16)| {
            let holder =
                Holder { lease: home.into(), epoch: 1, addresses: vec![server(home)], revision: 1 };
            (
                format!("s{index:03}").parse().unwrap(),
                SpaceEntry { active: (home > 0).then_some(holder), ..SpaceEntry::default() },
            )
        };
        let spaces = homes.iter().enumerate().map(space).chain([Default::default()]).collect();
        Listing { servers: (1..=3).map(entry).collect(), spaces, ..Listing::default() }
    }

    fn counts(servers: impl Iterator<Item = Address> + Clone) -> [usize; 3] {
        [1, 2, 3].map(|number| servers.clone().filter(|&it| it == server(number)).count())
    }

    #[test]
    fn vacant_spaces_fill_the_lightest_servers() {
        let choices = first_choices(&listing(&[1, 1, 2, 0, 0, 0]));
        assert_eq!(counts(choices.iter().map(|it| it.1)), [0, 1, 2]);
    }

    #[test]
    fn followers_are_spread_for_their_servers_death_and_then_stay() {
        let mut listing = listing(&[1, 1, 1, 1, 2, 2]);
        let plans = new_plans(&listing, server(1), |_| true, |_| false);
        assert_eq!(counts(plans.iter().map(|it| it.1.unwrap().server)), [0, 1, 3]);
        plans.iter().for_each(|(name, plan)| listing.spaces.get_mut(name).unwrap().plan = *plan);
        assert_eq!(new_plans(&listing, server(1), |_| true, |_| false), []);

        listing.servers[0].is_draining = true;
        let moves = new_plans(&listing, server(1), |_| true, |_| false);
        assert_eq!(
            moves,
            Vec::from_iter(
                plans.iter().map(|&(name, it)| (name, it.map(|it| Plan { is_move: true, ..it })))
            )
        );
    }

    #[test]
    fn a_drain_leaves_the_others_even_wherever_the_followers_are() {
        let mut listing = listing(&[1, 1, 1, 1]);
        let plan = Some(Plan { server: server(2), is_move: false });
        listing.spaces.values_mut().for_each(|it| it.plan = plan);
        listing.servers[0].is_draining = true;
        let moves = new_plans(&listing, server(1), |_| true, |_| false);
        assert_eq!(counts(moves.iter().map(|it| it.1.unwrap().server)), [0, 2, 2]);
    }

    #[test]
    fn a_move_is_called_off_if_it_is_overdue_or_its_server_has_gone() {
        let (mut listing, name) = (listing(&[1]), "s000".parse().unwrap());
        listing.spaces.get_mut(&name).unwrap().plan =
            Some(Plan { server: server(3), is_move: true });
        assert_eq!(new_plans(&listing, server(1), |_| false, |_| false), []);
        assert_eq!(new_plans(&listing, server(1), |_| false, |_| true), [(name, None)]);
        listing.servers.pop();
        assert_eq!(new_plans(&listing, server(1), |_| false, |_| false), [(name, None)]);
    }

    #[test]
    fn balancing_makes_the_fewest_moves_that_leave_the_servers_even() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let homes = Vec::from_iter(
                (0..random.usize(..20)).map(|_| random.u16(1..=3).min(random.u16(1..=3))),
            );
            let (listing, before) = (listing(&homes), counts(homes.iter().map(|&it| server(it))));
            let moves = balancing_moves(&listing);
            let moved = |name| moves.iter().find(|it| it.0 == name).map(|it| it.1);
            let after = Vec::from_iter(
                named(&listing).filter_map(|(name, it)| moved(name).or(home(&listing, it))),
            );
            let after = counts(after.into_iter());
            assert!(after.iter().max().unwrap() - after.iter().min().unwrap() <= 1, "{homes:?}");
            let given_up: usize =
                before.iter().zip(after).map(|(old, new)| old.saturating_sub(new)).sum();
            assert_eq!(moves.len(), given_up, "{homes:?}");
        }
    }
}
