//! Locks with more ranges than is good for them.

use heirlock::internals::model::limits::{EXCESS_CUTS_MAX, LISTED_PIECES_MAX};
use heirlock::internals::wire::operator::{Answer, LockRow, Query, Text};
use heirlock::internals::wire::{
    Ask, Features, Lowering, Ranged, Role, Route, ShardReply, ShardRequest,
};
use heirlock::{Backup, ByteRange, LockId, Mode, NodeId, Token};
use heirlock_sim::rig::{Line, Rig, Setup, decode_all};

const LOCK: LockId = LockId::new(7);

fn join(rig: &mut Rig, node: NodeId) -> Line {
    let (session, _) = rig.join(node, Backup::None, None);
    let line = rig.attach_with(Features::RANGES, Route::Shard(0), session, node.into());
    rig.send(line, ShardRequest::Restated);
    rig.read_bytes(line);
    line
}

fn take(rig: &mut Rig, line: Line, range: ByteRange, mode: Mode) -> Token {
    rig.send(line, Ranged::new(range, ShardRequest::Acquire(LOCK, Ask::new(mode))));
    match rig.read::<Ranged<ShardReply>>(line).pop().map(|it| it.message) {
        Some(ShardReply::Granted(grant)) => grant.token,
        other => panic!("{other:?} instead of a grant"),
    }
}

fn release_byte(rig: &mut Rig, line: Line, token: Token, at: u64) {
    let lowering =
        Lowering { lock: LOCK, token, keep: None, settled: false, confirm: false, value: None };
    rig.send(line, Ranged::new(ByteRange::new(at, at + 1), ShardRequest::Lower(lowering)));
}

#[test]
fn only_the_session_that_cuts_a_lock_far_beyond_the_memory_loses_its_connection() {
    let mut rig = Rig::new(Setup { bytes_max: 1 << 20, ..Setup::default() });
    let [(cutter, its_token), (sharer, token)] = [1, 2].map(|node| {
        let line = join(&mut rig, node);
        (line, take(&mut rig, line, ByteRange::new(0, 1 << 40), Mode::ProtectedRead))
    });
    let last = (1..100_000).find(|hole| {
        release_byte(&mut rig, cutter, its_token, 2 * hole);
        rig.is_closed(cutter)
    });
    assert!(last > Some(EXCESS_CUTS_MAX.into()), "{last:?}");
    assert!(rig.shard(0).bytes_in_use() < 3 << 20);
    release_byte(&mut rig, sharer, token, 1 << 30);
    assert!(!rig.is_closed(sharer));
}

#[test]
fn a_listing_counts_the_ranges_that_it_leaves_out() {
    let (mut rig, count) = (Rig::new(Setup::default()), LISTED_PIECES_MAX + 500);
    let holder = join(&mut rig, 1);
    for index in 0..count as u64 {
        take(&mut rig, holder, ByteRange::new(2 * index, 2 * index + 1), Mode::Exclusive);
    }
    let row = |rig: &mut Rig| {
        let operator = rig.open(Route::Shard(0), Role::Operator);
        rig.send(operator, Query::Lock { lock: Text(LOCK) });
        let bytes = rig.read_bytes(operator);
        let [Answer::Row(json), Answer::End(None)] = decode_all(&bytes)[..] else { panic!() };
        serde_json::from_slice::<LockRow>(json).unwrap()
    };
    let held = row(&mut rig);
    assert_eq!((held.holders.len(), held.holder_count), (LockRow::LIST_MAX, count));

    let operator = rig.open(Route::Control, Role::Operator);
    rig.send(operator, Query::Evict { node: 1, fenced: true });
    rig.turns(count);
    let marked = row(&mut rig);
    assert_eq!((marked.marks.len(), marked.mark_count), (LockRow::LIST_MAX, count));
}
