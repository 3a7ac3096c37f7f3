//! A saved table, and the stream of changes to a standby. What applies must survive being saved.
#![no_main]

use heirlock::internals::replica::saved::{self, Piece};
use heirlock::internals::replica::{Replica, Stamp};
use heirlock::internals::wire::standby::Changes;

const STAMP: Stamp = Stamp { cluster: 1, epoch: 2, writes: 3 };

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = saved::read(input, 0, usize::MAX);
    let (mut stream, mut standby) = (input, Replica::new(0));
    while let Ok(Some(changes)) = Changes::split(&mut stream)
        && standby.apply(changes).is_ok()
    {}

    // No mutation would get past the checksums, so the input also serves as a file's changes.
    let mut replica = Replica::new(0);
    let applied = replica.apply(Changes { frames: input, is_whole: true });
    let mut file = Vec::new();
    let piece = Piece { shard: 0, frames: input.into(), is_last: true };
    assert!(saved::write(STAMP, 1, [piece], &mut file).unwrap());
    let table = saved::read(&file[..], 0, usize::MAX);
    assert_eq!(table.is_ok(), applied.is_ok());
    if let Ok(table) = table {
        let (read, ours) = (&table.shards[0], &replica);
        assert!(table.stamp == STAMP && read.holds().eq(ours.holds()));
        assert_eq!((&read.remnants, &read.queues), (&ours.remnants, &ours.queues));
        assert!(read.values == ours.values && read.sessions().eq(ours.sessions()));
    }

    let at = crc32fast::hash(input) as usize % file.len();
    assert!(saved::read(&file[..at], 0, usize::MAX).is_err());
    file[at] ^= 1;
    assert!(saved::read(&file[..], 0, usize::MAX).is_err());
});
