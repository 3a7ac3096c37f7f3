//! The simulator and the fault runner drive these under faults. Here are the rules one at a time.

use super::*;
use crate::model::{Backup, LockId, Member, NodeId, Refusal, SessionId, Token};

const SESSION: SessionId = SessionId::new(100);
const LOCK: LockId = LockId::pair(7, 9);
const TOKEN: Token = Token::new(5);
const ROOM: usize = 1 << 20;

/// A primary and its backup, with a hand on each call and store.
struct Pair {
    primary: Primary<Vec<u8>, &'static str>,
    copies: Copies<Vec<u8>>,
    calls: Vec<Call<Vec<u8>>>,
    /// What the primary has asked for, but for calls.
    log: Vec<String>,
}

impl Pair {
    fn mirroring() -> Self {
        let (primary, copies) = (Primary::new(SESSION, ROOM), Copies::new(2, ROOM));
        let mut pair = Self { primary, copies, calls: Vec::new(), log: Vec::new() };
        pair.primary.open(2);
        assert_eq!(pair.deliver(), ["Name(2, 1)"]);
        pair.primary.backup_set();
        pair
    }

    fn poll(&mut self) -> Vec<String> {
        while let Some(task) = self.primary.poll() {
            match task {
                Task::Call(call) => self.calls.push(call),
                Task::Store(_, _, data) => self.log.push(format!("store {data:?}")),
                Task::Finished(tag) => self.log.push(tag.into()),
                task => self.log.push(format!("{task:?}")),
            }
        }
        std::mem::take(&mut self.log)
    }

    fn deliver(&mut self) -> Vec<String> {
        self.log = self.poll();
        for call in std::mem::take(&mut self.calls) {
            self.primary.answered(self.copies.take(call, true).unwrap());
        }
        self.poll()
    }

    fn with_a_copy() -> Self {
        let mut pair = Self::mirroring();
        pair.primary.write(LOCK, TOKEN, vec![1], "first");
        assert_eq!(pair.poll(), [""; 0]);
        assert_eq!(pair.deliver(), ["first"]);
        pair
    }

    fn duties(&mut self) -> Vec<Duty<Vec<u8>>> {
        std::iter::from_fn(|| self.copies.poll()).collect()
    }
}

#[test]
fn a_lock_goes_only_once_it_is_stored_and_its_copy_is_dropped() {
    let mut pair = Pair::with_a_copy();
    pair.primary.flush(LOCK, "flushed");
    assert_eq!(pair.deliver(), ["store [1]"]);
    pair.primary.stored(LOCK);
    assert_eq!(pair.poll(), [""; 0]);
    assert_eq!(pair.deliver(), ["flushed"]);
    assert_eq!((pair.copies.bytes(), pair.primary.unflushed_bytes()), (0, 0));
}

#[test]
fn a_write_during_a_flush_keeps_its_copy_and_holds_up_no_earlier_sync() {
    let mut pair = Pair::with_a_copy();
    pair.primary.sync("synced");
    assert_eq!(pair.poll(), ["store [1]"]);
    pair.primary.write(LOCK, TOKEN, vec![2], "second");
    pair.primary.stored(LOCK);
    assert_eq!(pair.deliver(), ["synced", "second"]);
    pair.copies.failed(SESSION, Some(1));
    pair.copies.claimed(SESSION, LOCK, Ok(TOKEN));
    assert_eq!(pair.duties().pop(), Some(Duty::Store(SESSION, LOCK, TOKEN, vec![2])));
}

#[test]
fn after_a_break_no_write_is_safe_until_the_backup_with_the_old_copy_is_unnamed() {
    let mut pair = Pair::with_a_copy();
    pair.primary.write(LOCK, TOKEN, vec![2], "second");
    pair.primary.break_stream(1);
    assert_eq!(pair.poll(), ["store [2]"]);
    pair.primary.stored(LOCK);
    assert_eq!(pair.poll(), ["Unname"]);
    pair.primary.backup_set();
    assert_eq!(pair.poll(), ["second"]);
    assert_eq!(pair.primary.open(3), Some(2));
}

#[test]
fn beyond_its_room_it_writes_through() {
    let mut pair = Pair::mirroring();
    pair.primary.write(LOCK, TOKEN, vec![0; ROOM], "large");
    assert!(pair.poll()[0].starts_with("store") && pair.calls.is_empty());
}

#[test]
fn a_backup_claims_vouches_flushes_and_settles_in_that_order() {
    let mut pair = Pair::with_a_copy();
    pair.copies.failed(SESSION, Some(1));
    pair.copies.claimed(SESSION, LOCK, Err(Refusal::Limit));
    pair.copies.claimed(SESSION, LOCK, Err(Refusal::Overlap));
    let claim = || Duty::Claim(SESSION, vec![LOCK]);
    assert_eq!(pair.duties(), [claim(), claim(), claim()]);
    pair.copies.claimed(SESSION, LOCK, Ok(TOKEN));
    assert_eq!(pair.duties(), [Duty::Done(SESSION), Duty::Store(SESSION, LOCK, TOKEN, vec![1])]);
    pair.copies.stored(SESSION, LOCK, true);
    pair.copies.left(SESSION);
    pair.copies.failed(SESSION, Some(1));
    assert_eq!(pair.duties(), [Duty::Settle(SESSION, LOCK), Duty::Done(SESSION)]);
}

#[test]
fn an_heir_that_was_lost_before_it_could_settle_does_so_next_time_and_stores_nothing() {
    let mut pair = Pair::with_a_copy();
    pair.copies.failed(SESSION, Some(1));
    pair.copies.claimed(SESSION, LOCK, Ok(TOKEN));
    pair.duties();
    pair.copies.stored(SESSION, LOCK, true);
    pair.copies.session_ended();
    pair.copies.failed(SESSION, Some(1));
    assert_eq!(pair.duties(), [Duty::Claim(SESSION, vec![LOCK])]);
    pair.copies.claimed(SESSION, LOCK, Ok(TOKEN));
    assert_eq!(pair.duties(), [Duty::Settle(SESSION, LOCK), Duty::Done(SESSION)]);
    assert!(pair.copies.is_needed(&[]));
    pair.copies.settled(SESSION, LOCK);
    assert!(!pair.copies.is_needed(&[]) && pair.copies.primaries().count() == 0);
}

#[test]
fn a_backup_that_was_replaced_or_has_restarted_gives_up_and_writes_nothing() {
    for (copies, has_any) in [(Pair::with_a_copy().copies, true), (Copies::new(2, ROOM), false)] {
        let mut pair = Pair { copies, ..Pair::mirroring() };
        assert_eq!(pair.copies.failed(SESSION, Some(2)), has_any);
        assert_eq!((pair.duties(), pair.copies.bytes()), (vec![Duty::GiveUp(SESSION)], 0));
    }
}

#[test]
fn nothing_changes_copies_after_a_gap_a_later_stream_or_a_failure() {
    let mut copies = Pair::with_a_copy().copies;
    let call = |naming, number, order| Call { session: SESSION, naming, number, order };
    let keep = |naming, number| call(naming, number, Order::Keep(LOCK, vec![9]));
    assert_eq!(copies.take(keep(1, 3), true), Err(Declined::Gap));
    assert_eq!(copies.take(keep(1, 2), false), Err(Declined::CannotClaim));
    assert_eq!(copies.take(call(1, 0, Order::Open(2)), true), Err(Declined::Gap));
    assert_eq!(
        copies.take(call(2, 0, Order::Open(3)), true),
        Err(Declined::OtherNode { own: 2, wanted: 3 })
    );
    copies.failed(SESSION, None);
    assert_eq!(copies.take(keep(1, 2), true), Err(Declined::Sealed));
    assert_eq!(copies.take(call(2, 0, Order::Open(2)), true), Err(Declined::Sealed));
    assert_eq!(copies.bytes(), weight(&vec![1]));
}

fn member(node: NodeId, backup: NodeId, published: Vec<u8>) -> Member {
    let (session, backup) = (SessionId::new(200 + u64::from(node)), Backup::Node(backup));
    Member {
        node,
        session,
        backup,
        naming: 1,
        is_being_recovered: false,
        label: String::new(),
        published,
    }
}

#[test]
fn the_copies_of_a_session_that_went_with_no_notice_are_dropped() {
    let mut copies = Pair::with_a_copy().copies;
    copies.retain(&[Member { session: SessionId::new(99), ..member(2, 1, Vec::new()) }]);
    assert_eq!(copies.primaries().count(), 1, "it may have joined after that list was made");
    copies.retain(&[member(2, 1, Vec::new())]);
    assert_eq!(copies.primaries().count(), 0);
}

#[test]
fn so_are_those_of_one_that_has_moved_on_and_of_a_failure_that_is_over() {
    let mut copies = Pair::with_a_copy().copies;
    for (naming, primaries) in [(0, 1), (1, 1), (2, 0)] {
        copies.retain(&[Member { session: SESSION, naming, ..member(1, 3, Vec::new()) }]);
        assert_eq!(copies.primaries().count(), primaries);
    }
    let mut copies = Pair::with_a_copy().copies;
    copies.failed(SESSION, Some(1));
    copies.retain(&[]);
    assert!(copies.bytes() > 0);
    copies.session_ended();
    copies.retain(&[]);
    assert_eq!(copies.bytes(), 0);
}

#[test]
fn another_domain_comes_first_then_the_least_used_then_the_next() {
    let offer = |group, domain, address| Offer::new(group, domain, address).unwrap();
    let members = [
        member(1, 4, offer("v", "b", "one").to_bytes()),
        member(2, 1, offer("v", "a", "own").to_bytes()),
        member(3, 9, offer("v", "a", "three").to_bytes()),
        member(4, 9, offer("v", "b", "four").to_bytes()),
        member(5, 9, offer("v", "c", "five").to_bytes()),
        member(6, 9, offer("other", "c", "six").to_bytes()),
        member(7, 9, offer("v", "c", "").to_bytes()),
        member(8, 9, b"\xff".into()),
    ];
    let candidates = offer("v", "a", "own").candidates(2, &members);
    assert_eq!(Vec::from_iter(candidates.iter().map(|it| it.node)), [5, 1, 4, 3]);
    assert_eq!(Offer::new("v", "a\nb", ""), None);
}
