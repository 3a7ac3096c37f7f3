//! A map from a lock's bytes, for shards and clients alike. Neighbours with one value share a *run*.
//!
//! Runs lie in order in small leaves. A standard tree would do, but cannot be told to load the leaves
//! for a batch of requests together, and with a million runs those misses are most of the cost.

use super::mapped::prefetch_all;
use crate::model::ByteRange;

/// Few in a checked build, so that the simulator's maps have many leaves.
const LEAF_RUNS: usize = if cfg!(debug_assertions) { 4 } else { 32 };

type Run<V> = (ByteRange, V);

#[derive(Clone)]
pub struct RangeMap<V> {
    /// None is empty, unless it is the only one.
    leaves: Vec<Vec<Run<V>>>,
    /// Where each leaf but the last ends.
    ends: Vec<u64>,
    runs: usize,
}

/// A leaf, and an index in it. Only in the last leaf can that be its length.
#[derive(Clone, Copy)]
struct Place(usize, usize);

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        Self { leaves: Vec::new(), ends: Vec::new(), runs: 0 }
    }
}

impl<V> RangeMap<V> {
    #[inline]
    pub fn runs(&self) -> usize {
        self.runs
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.runs == 0
    }

    /// The memory of its leaves.
    #[inline]
    pub fn bytes(&self) -> usize {
        let room = match &self.leaves[..] {
            [only] => only.capacity(),
            leaves => leaves.len() * LEAF_RUNS,
        };
        room * size_of::<Run<V>>() + self.leaves.len() * (size_of::<Vec<V>>() + size_of::<u64>())
    }

    /// The run that has this byte.
    #[inline]
    pub fn run_at(&self, offset: u64) -> Option<(ByteRange, &V)> {
        self.at(self.seek(offset)).filter(|(range, _)| range.start <= offset)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ByteRange, &V)> {
        self.leaves.iter().flatten().map(|(range, value)| (*range, value))
    }

    /// The runs in `range`, cut to it.
    #[inline]
    pub fn within(&self, range: ByteRange) -> impl Iterator<Item = (ByteRange, &V)> {
        let Place(mut leaf, mut index) = self.seek(range.start);
        std::iter::from_fn(move || {
            let (run, value) = self.at(Place(leaf, index)).filter(|it| it.0.overlaps(range))?;
            let is_last = index + 1 == self.leaves[leaf].len();
            (leaf, index) = if is_last { (leaf + 1, 0) } else { (leaf, index + 1) };
            Some((run.intersection(range), value))
        })
    }

    /// The same, from the top down.
    pub fn within_backwards(&self, range: ByteRange) -> impl Iterator<Item = (ByteRange, &V)> {
        let last = self.seek(range.end);
        let places = std::iter::successors(Some(last), |&place| self.before(place));
        let runs = places.filter_map(|place| self.at(place));
        let runs = runs.skip_while(move |(run, _)| run.start >= range.end);
        let runs = runs.take_while(move |(run, _)| run.overlaps(range));
        runs.map(move |(run, value)| (run.intersection(range), value))
    }

    #[inline]
    pub fn overlaps(&self, range: ByteRange) -> bool {
        self.at(self.seek(range.start)).is_some_and(|(run, _)| run.overlaps(range))
    }

    /// The bytes with which `range` starts, as far as they are alike, and their value if they have one.
    #[inline]
    pub fn first_stretch(&self, range: ByteRange) -> Option<(ByteRange, Option<&V>)> {
        let (end, value) = match self.at(self.seek(range.start)) {
            Some((run, value)) if run.start <= range.start => (run.end, Some(value)),
            next => (next.map_or(u64::MAX, |(run, _)| run.start), None),
        };
        (!range.is_empty()).then_some((ByteRange::new(range.start, end.min(range.end)), value))
    }

    /// The runs in `range`, and the gaps between them.
    #[inline]
    pub fn stretches(&self, mut range: ByteRange) -> impl Iterator<Item = (ByteRange, Option<&V>)> {
        let mut runs = self.within(range).peekable();
        std::iter::from_fn(move || {
            let stretch = match runs.next_if(|(run, _)| run.start == range.start) {
                Some((run, value)) => (run, Some(value)),
                None => {
                    let end = runs.peek().map_or(range.end, |(run, _)| run.start);
                    (ByteRange::new(range.start, end), None)
                }
            };
            range.start = stretch.0.end;
            (!stretch.0.is_empty()).then_some(stretch)
        })
    }

    /// Adds a run whose value no neighbour has, if its bytes have none. Says whether it did.
    #[inline]
    pub fn insert_if_vacant(&mut self, range: ByteRange, value: V) -> bool {
        let place = self.seek(range.start);
        let is_vacant = self.at(place).is_none_or(|(next, _)| next.start >= range.end);
        if is_vacant {
            self.insert_at(place, (range, value));
        }
        is_vacant
    }

    /// Takes out the run that has exactly these bytes.
    #[inline]
    pub fn remove_if(&mut self, range: ByteRange, is_meant: impl FnOnce(&V) -> bool) -> Option<V> {
        let place = self.seek(range.start);
        self.at(place).filter(|&(run, value)| run == range && is_meant(value))?;
        Some(self.remove_at(place).1)
    }

    /// Starts loading the leaves that have these bytes, so that their cache misses overlap.
    #[inline]
    pub fn prefetch<const N: usize>(&self, offsets: impl Iterator<Item = u64>) {
        let (mut found, mut count) = ([0; N], 0);
        for (leaf, offset) in found.iter_mut().zip(offsets) {
            (*leaf, count) = (self.leaf_of(offset), count + 1);
            prefetch_all(self.leaves.get(*leaf..=*leaf).unwrap_or_default());
        }
        found[..count].iter().filter_map(|&it| self.leaves.get(it)).for_each(|it| prefetch_all(it));
    }

    #[inline]
    fn leaf_of(&self, offset: u64) -> usize {
        self.ends.partition_point(|&end| end <= offset)
    }

    /// The first run that ends beyond `offset`.
    #[inline]
    fn seek(&self, offset: u64) -> Place {
        let leaf = self.leaf_of(offset);
        let runs = self.leaves.get(leaf).map_or(&[][..], |runs| runs);
        Place(leaf, runs.partition_point(|(range, _)| range.end <= offset))
    }

    #[inline]
    fn at(&self, Place(leaf, index): Place) -> Option<(ByteRange, &V)> {
        self.leaves.get(leaf)?.get(index).map(|(range, value)| (*range, value))
    }

    #[inline]
    fn before(&self, Place(leaf, index): Place) -> Option<Place> {
        let in_earlier_leaf = || leaf.checked_sub(1).map(|it| Place(it, self.leaves[it].len() - 1));
        index.checked_sub(1).map(|index| Place(leaf, index)).or_else(in_earlier_leaf)
    }

    #[inline]
    fn insert_at(&mut self, place @ Place(leaf, index): Place, run: Run<V>) {
        debug_assert!(!run.0.is_empty(), "a run has bytes");
        self.runs += 1;
        match self.leaves.get_mut(leaf) {
            Some(runs) if runs.len() < LEAF_RUNS => runs.insert(index, run),
            Some(_) => self.split_to_insert(place, run),
            None => self.leaves.push(vec![run]),
        }
    }

    /// A map that is filled in order keeps its leaves full.
    #[cold]
    fn split_to_insert(&mut self, Place(leaf, index): Place, run: Run<V>) {
        let (lower, mut upper) = (&mut self.leaves[leaf], Vec::with_capacity(LEAF_RUNS));
        // A map that is filled in order keeps its leaves nearly full. A split moves all later leaves,
        // so a little room is left for the runs that come and go in between.
        let middle = if index == LEAF_RUNS { LEAF_RUNS - LEAF_RUNS / 8 } else { LEAF_RUNS / 2 };
        upper.extend(lower.drain(middle..));
        match index.checked_sub(middle) {
            Some(index) => upper.insert(index, run),
            None => lower.insert(index, run),
        }
        self.ends.insert(leaf, lower[lower.len() - 1].0.end);
        self.leaves.insert(leaf + 1, upper);
    }

    #[inline]
    fn remove_at(&mut self, Place(leaf, index): Place) -> Run<V> {
        self.runs -= 1;
        let runs = &mut self.leaves[leaf];
        let run = runs.remove(index);
        if let (Some(end), Some(last)) = (self.ends.get_mut(leaf), runs.last()) {
            *end = last.0.end;
        }
        if runs.len() <= LEAF_RUNS / 4 && !self.ends.is_empty() {
            self.merge_around(leaf);
        }
        run
    }

    /// Joins a leaf that has become small to a neighbour, if that leaves room for a few more.
    #[cold]
    fn merge_around(&mut self, leaf: usize) {
        if self.leaves[leaf].is_empty() {
            self.leaves.remove(leaf);
            self.ends.remove(leaf.min(self.ends.len() - 1));
            return;
        }
        let fits = |&lower: &usize| {
            let upper = self.leaves.get(lower + 1);
            upper.is_some_and(|it| it.len() + self.leaves[lower].len() <= LEAF_RUNS * 3 / 4)
        };
        if let Some(lower) = (leaf.saturating_sub(1)..=leaf).find(fits) {
            let upper = self.leaves.remove(lower + 1);
            self.leaves[lower].extend(upper);
            self.ends.remove(lower);
        }
    }
}

impl<V: Clone + PartialEq> RangeMap<V> {
    #[inline]
    pub fn set(&mut self, range: ByteRange, value: Option<V>) {
        self.set_counting(range, value, |_, _, _| {});
    }

    /// The same, telling `count` of each run that comes (`true`) or goes.
    pub fn set_counting(
        &mut self,
        mut range: ByteRange,
        value: Option<V>,
        mut count: impl FnMut(ByteRange, &V, bool),
    ) {
        let mut place = self.seek(range.start);
        while self.at(place).is_some_and(|(run, _)| run.overlaps(range)) {
            let (run, old) = self.remove_at(place);
            for rest in run.without(range) {
                count(rest, &old, true);
                self.insert_at(self.seek(rest.start), (rest, old.clone()));
            }
            count(run, &old, false);
            if run == range && value.is_none() {
                return;
            }
            place = self.seek(range.start);
        }
        let Some(value) = value else { return };
        for is_above in [true, false] {
            let neighbour = if is_above { Some(place) } else { self.before(place) };
            let touches = |run: ByteRange| run.start == range.end || run.end == range.start;
            let joins = |&it: &Place| self.at(it).is_some_and(|it| touches(it.0) && *it.1 == value);
            if let Some(neighbour) = neighbour.filter(joins) {
                let (run, old) = self.remove_at(neighbour);
                count(run, &old, false);
                range = range.hull(run);
                place = self.seek(range.start);
            }
        }
        count(range, &value, true);
        self.insert_at(place, (range, value));
    }

    /// Lets `change` say what each stretch of `range` is to have.
    pub fn update(
        &mut self,
        mut range: ByteRange,
        mut change: impl FnMut(ByteRange, Option<&V>) -> Option<V>,
    ) {
        while let Some((stretch, old)) = self.first_stretch(range) {
            let new = change(stretch, old);
            if new.as_ref() != old {
                self.set(stretch, new);
            }
            range.start = stretch.end;
        }
    }
}

impl<V: std::fmt::Debug> std::fmt::Debug for RangeMap<V> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: u64 = 200;

    fn by_byte<'a>(runs: impl Iterator<Item = (ByteRange, Option<&'a u8>)>) -> Vec<Option<u8>> {
        runs.flat_map(|(run, value)| (run.start..run.end).map(move |_| value.copied())).collect()
    }

    #[test]
    fn it_agrees_with_an_array_and_keeps_no_two_runs_that_could_be_one() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut map, mut array) = (RangeMap::default(), [None; BYTES as usize]);
            let mut counted = 0_isize;
            for step in 0..300 {
                let mut draw = || {
                    let (start, longest) = (random.u64(..BYTES), [2, 4, 40][random.usize(..3)]);
                    ByteRange::new(start, BYTES.min(start + random.u64(1..longest)))
                };
                let (changed, read) = (draw(), draw());
                let value = (random.u32(..300) > step).then(|| random.u8(..5));
                map.set_counting(changed, value, |_, _, comes| {
                    counted += if comes { 1 } else { -1 }
                });
                array[changed.start as usize..changed.end as usize].fill(value);

                let expected = &array[read.start as usize..read.end as usize];
                assert_eq!(by_byte(map.stretches(read)), expected, "seed {seed}");
                let mut backwards = Vec::from_iter(map.within_backwards(read));
                backwards.reverse();
                assert_eq!(backwards, Vec::from_iter(map.within(read)), "seed {seed}");
                assert_eq!(map.first_stretch(read), map.stretches(read).next(), "seed {seed}");
                let runs = array.chunk_by(|one, next| one == next).filter(|it| it[0].is_some());
                assert_eq!([map.runs(), counted as usize], [runs.count(); 2], "seed {seed}");
            }
        }
    }
}
