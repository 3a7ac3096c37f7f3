//! Some bytes of one stripe: what is cached of it, has been written to it, or is on its way.

use std::ops::Range;

use bytes::Bytes;
use heirlock::mirror::Writes;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use super::STRIPE_BYTES;

/// With each byte an extent of its own.
pub const ENCODED_BYTES_MAX: usize = STRIPE_BYTES * (1 + size_of::<Header>());
/// What an extent counts for beside its data.
const EXTENT_BYTES: usize = 96;
static ZEROS: [u8; STRIPE_BYTES] = [0; STRIPE_BYTES];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Data(Bytes),
    /// So many zeros, which are to take room in the store.
    Zeros(usize),
    /// So many that need not.
    Hole(usize),
}

impl Content {
    pub fn len(&self) -> usize {
        match *self {
            Self::Data(ref data) => data.len(),
            Self::Zeros(length) | Self::Hole(length) => length,
        }
    }

    /// A copy, so that keeping a part does not keep the whole.
    pub fn part(&self, range: Range<usize>) -> Self {
        match self {
            Self::Data(data) => Self::Data(Bytes::copy_from_slice(&data[range])),
            Self::Zeros(_) => Self::Zeros(range.len()),
            Self::Hole(_) => Self::Hole(range.len()),
        }
    }

    /// It is no longer than a stripe.
    pub fn to_bytes(&self) -> Bytes {
        match *self {
            Self::Data(ref data) => data.clone(),
            Self::Zeros(length) | Self::Hole(length) => Bytes::from_static(&ZEROS[..length]),
        }
    }
}

/// Extents by their start. None is empty, and none overlaps another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Patch(Vec<(usize, Content)>);

/// Starts an extent on the wire. Any data follows.
#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    start: U32,
    length: U32,
    kind: u8,
}

impl Patch {
    pub fn new(start: usize, content: Content) -> Self {
        assert!(
            content.len() > 0 && start + content.len() <= STRIPE_BYTES,
            "it is within a stripe"
        );
        Self(vec![(start, content)])
    }

    pub fn extents(&self) -> &[(usize, Content)] {
        &self.0
    }

    pub fn end(&self) -> usize {
        self.0.last().map_or(0, |(start, content)| start + content.len())
    }

    /// The pieces that make up a range, if it has all of it.
    pub fn read(&self, range: Range<usize>) -> Option<Vec<Bytes>> {
        let (mut pieces, mut at) = (Vec::new(), range.start);
        for (start, content) in &self.0[self.touching(&range)] {
            let end = range.end.min(start + content.len());
            pieces.push(content.to_bytes().slice(at.checked_sub(*start)?..end - start));
            at = end;
        }
        (at == range.end).then_some(pieces)
    }

    fn touching(&self, range: &Range<usize>) -> Range<usize> {
        let first = self.0.partition_point(|(start, content)| start + content.len() <= range.start);
        first..self.0.partition_point(|(start, _)| *start < range.end)
    }

    fn lay(&mut self, start: usize, content: Content) {
        let end = start + content.len();
        let covered = self.touching(&(start..end));
        let (first, last) = (self.0[covered.clone()].first(), self.0[covered.clone()].last());
        let head = first.filter(|it| it.0 < start).map(|(at, old)| (*at, old.part(0..start - at)));
        let tail = last.filter(|(at, old)| at + old.len() > end);
        let tail = tail.map(|(at, old)| (end, old.part(end - at..old.len())));
        self.0.splice(covered, head.into_iter().chain([(start, content)]).chain(tail));
    }

    pub fn encoded_bytes(&self) -> usize {
        self.0.len() * size_of::<Header>() + self.data_bytes()
    }

    fn data_bytes(&self) -> usize {
        let data = self.0.iter().filter(|it| matches!(it.1, Content::Data(_)));
        data.map(|it| it.1.len()).sum()
    }

    /// Hands out each header with its data.
    pub fn encode(&self, mut put: impl FnMut(&[u8], Bytes)) {
        for (start, content) in &self.0 {
            let (kind, data) = match content {
                Content::Data(data) => (0, data.clone()),
                Content::Zeros(_) => (1, Bytes::new()),
                Content::Hole(_) => (2, Bytes::new()),
            };
            let [start, length] = [*start, content.len()].map(|it| U32::new(it as u32));
            put(Header { start, length, kind }.as_bytes(), data);
        }
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut patch = Self::default();
        while !bytes.is_empty() {
            let header;
            (header, bytes) = Header::read_from_prefix(bytes).ok()?;
            let (start, length) = (header.start.get() as usize, header.length.get() as usize);
            if length == 0 || start < patch.end() || start + length > STRIPE_BYTES {
                return None;
            }
            let content = match header.kind {
                0 => Content::Data(Bytes::copy_from_slice(bytes.split_off(..length)?)),
                1 => Content::Zeros(length),
                2 => Content::Hole(length),
                _ => return None,
            };
            patch.0.push((start, content));
        }
        Some(patch)
    }
}

impl Writes for Patch {
    fn absorb(&mut self, later: Self) {
        later.0.into_iter().for_each(|(start, content)| self.lay(start, content));
    }

    fn bytes(&self) -> usize {
        self.0.len() * EXTENT_BYTES + self.data_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_as_an_array_with_gaps_would_and_survives_the_wire() {
        for seed in 0..200 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let range = |random: &mut fastrand::Rng| {
                let start = random.usize(..63);
                start..random.usize(start + 1..=64.min(start + 20))
            };
            let (mut patch, mut plain) = (Patch::default(), [None; 64]);
            for byte in 1..20 {
                let written = range(random);
                let content = match random.u8(..4) {
                    0 => Content::Zeros(written.len()),
                    1 => Content::Hole(written.len()),
                    _ => Content::Data(written.clone().map(|at| byte + at as u8).collect()),
                };
                let bytes = content.to_bytes();
                plain[written.clone()].iter_mut().zip(bytes).for_each(|(it, new)| *it = Some(new));
                patch.absorb(Patch::new(written.start, content));

                let (read, mut wire) = (range(random), Vec::new());
                let expected: Option<Vec<u8>> = plain[read.clone()].iter().copied().collect();
                assert_eq!(patch.read(read).map(|it| it.concat()), expected, "seed {seed}");
                patch.encode(|header, data| wire.extend([header, &data].concat()));
                assert_eq!(wire.len(), patch.encoded_bytes());
                assert_eq!(Patch::decode(&wire).as_ref(), Some(&patch), "seed {seed}");
                assert_eq!(Patch::decode(&wire[..wire.len() - 1]), None, "seed {seed}");
            }
        }
    }
}
