//! One thread's spaces: which connection is whose, and which have work. An idle one costs a turn
//! nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use slab::Slab;

use super::shares::{Rivalry, Share};
use crate::model::{SpaceName, Time};
use crate::transport::{Group, Outbox, PeerId};

/// A server's number for a space. It is not used again, so late mail finds no successor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpaceId(pub u64);

impl SpaceId {
    pub const DEFAULT: Self = Self(0);
}

/// Where a space lies on this thread, for as long as it is open.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(u16);

struct Entry<T> {
    id: SpaceId,
    name: SpaceName,
    is_awake: bool,
    deadline: Time,
    share: Share,
    space: T,
}

pub struct Spaces<T> {
    entries: Slab<Box<Entry<T>>>,
    by_id: BTreeMap<SpaceId, Place>,
    by_name: BTreeMap<SpaceName, Place>,
    /// By connection. One that its space has closed stays until its number is used again.
    homes: Vec<Option<Place>>,
    /// Those that are to finish this turn.
    awake: VecDeque<Place>,
    deadlines: BTreeSet<(Time, Place)>,
    rivalry: Rivalry,
}

impl<T> Spaces<T> {
    pub fn new(default: T) -> Self {
        let (entries, by_id, by_name, homes, awake, deadlines, rivalry) = Default::default();
        let mut spaces = Self { entries, by_id, by_name, homes, awake, deadlines, rivalry };
        spaces.open(SpaceId::DEFAULT, SpaceName::DEFAULT, default);
        spaces
    }

    pub fn open(&mut self, id: SpaceId, name: SpaceName, space: T) {
        let entry = Entry {
            id,
            name,
            is_awake: false,
            deadline: Time::NEVER,
            share: Share::default(),
            space,
        };
        let place = Place(self.entries.insert(entry.into()).try_into().expect("there are few"));
        let is_new = self.by_id.insert(id, place).or(self.by_name.insert(name, place)).is_none();
        assert!(is_new, "a space is closed before its name is used again");
    }

    /// Ends its connections too.
    pub fn close(&mut self, place: Place, out: &mut Outbox) {
        self.enter(place, out);
        out.abort_all();
        let Entry { id, name, deadline, .. } = *self.entries.remove(place.0.into());
        self.by_id.remove(&id);
        self.by_name.remove(&name);
        self.deadlines.remove(&(deadline, place));
        self.awake.retain(|&it| it != place);
        self.homes.iter_mut().for_each(|home| _ = home.take_if(|it| *it == place));
    }

    pub fn find(&self, id: SpaceId) -> Option<Place> {
        self.by_id.get(&id).copied()
    }

    pub fn named(&self, name: SpaceName) -> Option<Place> {
        self.by_name.get(&name).copied()
    }

    /// In order of their names.
    pub fn all(&self) -> Vec<(SpaceName, Place)> {
        self.by_name.iter().map(|(&name, &place)| (name, place)).collect()
    }

    #[inline]
    pub fn id(&self, place: Place) -> SpaceId {
        self.entries[place.0.into()].id
    }

    #[inline]
    pub fn get(&self, place: Place) -> &T {
        &self.entries[place.0.into()].space
    }

    pub fn default_space(&self) -> &T {
        self.get(Place(0))
    }

    /// For a change that calls for no turn.
    #[inline]
    pub fn get_mut(&mut self, place: Place) -> &mut T {
        &mut self.entries[place.0.into()].space
    }

    /// For a change after which it is to finish the turn.
    #[inline]
    pub fn wake(&mut self, place: Place) -> &mut T {
        let entry = &mut self.entries[place.0.into()];
        if !std::mem::replace(&mut entry.is_awake, true) {
            self.awake.push_back(place);
        }
        &mut entry.space
    }

    /// Wakes it, and keeps what it does to all of its connections from those of other spaces.
    #[inline]
    pub fn enter(&mut self, place: Place, out: &mut Outbox) -> &mut T {
        out.address(Group(place.0 + 1));
        self.wake(place)
    }

    /// Gives it a connection, and enters it.
    pub fn settle(&mut self, peer: PeerId, place: Place, out: &mut Outbox) -> &mut T {
        if self.homes.len() <= peer.0 {
            self.homes.resize(peer.0 + 1, None);
        }
        self.homes[peer.0] = Some(place);
        let space = self.enter(place, out);
        out.enrol(peer);
        space
    }

    #[inline]
    pub fn home_of(&self, peer: PeerId) -> Option<Place> {
        *self.homes.get(peer.0)?
    }

    /// Enters it for some input, unless that is put off for [`resume`](Self::resume).
    #[inline]
    pub fn offer(
        &mut self,
        place: Place,
        peer: PeerId,
        bytes: &[u8],
        out: &mut Outbox,
    ) -> Option<&mut T> {
        let is_admitted =
            self.entries[place.0.into()].share.admits(peer, bytes, self.rivalry.is_on, out);
        Some(self.enter(place, out)).filter(|_| is_admitted)
    }

    /// Input that it is to handle before it finishes the turn.
    #[inline]
    pub fn resume(&mut self, place: Place, out: &mut Outbox) -> Option<(PeerId, Vec<u8>)> {
        let share = &mut self.entries[place.0.into()].share;
        share.is_behind().then(|| share.resume(|peer| self.homes[peer.0] == Some(place), out))?
    }

    /// Counts work other than reading against its share.
    pub fn charge(&mut self, place: Place, bytes: usize) {
        self.entries[place.0.into()].share.used_bytes += bytes;
    }

    /// Says whose the connection was.
    pub fn forget(&mut self, peer: PeerId) -> Option<Place> {
        self.homes.get_mut(peer.0)?.take()
    }

    /// Wakes those whose deadline has come, and says how many are to finish the turn.
    #[inline]
    pub fn wake_due(&mut self, now: Time) -> usize {
        while let Some(&(_, place)) = self.deadlines.first().filter(|it| it.0 <= now) {
            self.set_deadline(place, Time::NEVER);
            self.wake(place);
        }
        self.awake.len()
    }

    /// The next that is to finish the turn. It sleeps afterwards, unless it is woken again.
    #[inline]
    pub fn next_awake(&mut self, out: &mut Outbox) -> Place {
        let place = self.awake.pop_front().expect("the caller has counted them");
        self.entries[place.0.into()].is_awake = false;
        out.address(Group(place.0 + 1));
        place
    }

    #[inline]
    pub fn is_any_awake(&self) -> bool {
        !self.awake.is_empty()
    }

    /// It has finished the turn. It stays awake if it has input left.
    #[inline]
    pub fn rest(&mut self, place: Place, deadline: Time, now: Time) {
        self.set_deadline(place, deadline);
        let Entry { id, share, .. } = &mut *self.entries[place.0.into()];
        if std::mem::take(&mut share.used_bytes) > 0 {
            self.rivalry.note_input(*id, now);
        }
        if share.is_behind() {
            self.wake(place);
        }
    }

    #[inline]
    fn set_deadline(&mut self, place: Place, deadline: Time) {
        let old = std::mem::replace(&mut self.entries[place.0.into()].deadline, deadline);
        if old != deadline {
            self.deadlines.remove(&(old, place));
            self.deadlines.extend((deadline != Time::NEVER).then_some((deadline, place)));
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.deadlines.first().map_or(Time::NEVER, |it| it.0)
    }
}
