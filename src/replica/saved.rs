//! The bytes of a table that a stopping server leaves for the next (R6). `docs/architecture.md` has
//! the layout. Later releases must read them, since an upgrade goes this way.

use std::io::{self, ErrorKind, Read, Write};

use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{PassedTable, Replica, Stamp};
use crate::model::limits::{SHARDS_MAX, STREAM_BYTES_MAX};
use crate::wire::standby::Changes;

const MAGIC: [u8; 8] = *b"HEIRLTAB";
const FORMAT: u32 = 1;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    format: U32,
    shards: U32,
    cluster: U128,
    epoch: U64,
    writes: U64,
}

/// The frames follow it, and then the CRC-32 of everything so far but for earlier checksums.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct PieceHeader {
    shard: U32,
    is_last: U32,
    length: U32,
}

/// Some of one shard's locks.
pub struct Piece {
    pub shard: usize,
    pub frames: Vec<u8>,
    /// It is that shard's last.
    pub is_last: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it is of format {0}, which this release does not know")]
    Format(u32),
    #[error("it is damaged")]
    Damaged,
    #[error("it takes more than half of the memory for locks; raise --max-memory")]
    TooLarge,
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Unusable {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof { Self::Damaged } else { Self::Io(error) }
    }
}

/// Says whether each shard has given all of its pieces.
pub fn write(
    Stamp { cluster, epoch, writes }: Stamp,
    shards: usize,
    pieces: impl IntoIterator<Item = Piece>,
    mut output: impl Write,
) -> io::Result<bool> {
    let number = |number: usize| U32::new(number as u32);
    let (format, cluster, epoch) = (FORMAT.into(), cluster.into(), epoch.into());
    let header = Header {
        magic: MAGIC,
        format,
        shards: number(shards),
        cluster,
        epoch,
        writes: writes.into(),
    };
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(header.as_bytes());
    output.write_all(header.as_bytes())?;
    let mut whole = 0;
    for Piece { shard, frames, is_last } in pieces {
        whole += usize::from(is_last);
        let [shard, is_last, length] = [shard, is_last.into(), frames.len()].map(number);
        for bytes in [PieceHeader { shard, is_last, length }.as_bytes(), &frames] {
            checksum.update(bytes);
            output.write_all(bytes)?;
        }
        output.write_all(&checksum.clone().finalize().to_le_bytes())?;
    }
    output.flush().map(|()| whole == shards)
}

/// Reads a table whole, or not at all. `seed` keys its replicas.
pub fn read(mut input: impl Read, seed: u64, bytes_max: usize) -> Result<PassedTable, Unusable> {
    let header = read_one::<Header>(&mut input)?;
    let shards = header.shards.get() as usize;
    if header.magic == MAGIC && header.format != FORMAT {
        return Err(Unusable::Format(header.format.get()));
    }
    if header.magic != MAGIC || !(1..=SHARDS_MAX).contains(&shards) {
        return Err(Unusable::Damaged);
    }
    let mut table = PassedTable {
        stamp: Stamp {
            cluster: header.cluster.get(),
            epoch: header.epoch.get(),
            writes: header.writes.get(),
        },
        shards: (0..shards).map(|_| Replica::new(seed)).collect(),
    };
    let (mut checksum, mut frames) = (crc32fast::Hasher::new(), Vec::new());
    checksum.update(header.as_bytes());
    while !table.shards.iter().all(Replica::is_whole) {
        let piece = read_one::<PieceHeader>(&mut input)?;
        frames.resize(u64::from(piece.length.get()).min(STREAM_BYTES_MAX) as usize, 0);
        input.read_exact(&mut frames)?;
        [piece.as_bytes(), &frames].into_iter().for_each(|bytes| checksum.update(bytes));
        let is_sound = read_one::<U32>(&mut input)? == checksum.clone().finalize();
        let replica = table.shards.get_mut(piece.shard.get() as usize).filter(|_| is_sound);
        let changes = Changes { frames: &frames, is_whole: piece.is_last != 0 };
        replica.and_then(|it| it.apply(changes).ok()).ok_or(Unusable::Damaged)?;
        if table.bytes() > bytes_max {
            return Err(Unusable::TooLarge);
        }
    }
    Ok(table)
}

fn read_one<T: FromBytes + IntoBytes>(input: &mut impl Read) -> io::Result<T> {
    let mut one = T::new_zeroed();
    input.read_exact(one.as_mut_bytes()).map(|()| one)
}
