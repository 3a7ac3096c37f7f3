//! Marks and claims, byte by byte.

use heirlock::server::Server;
use heirlock::{Backup, ByteRange, Client, Error, Guard, Inherited, Refusal, SessionId};

use crate::support::*;

/// A backup, and its failed primary, which had `10..20` in EX, `30..40` in PW and `50..60` in PR.
fn failure() -> (Server, Client, SessionId) {
    let server = server();
    let configs = [config(&server).node(1).backup(Backup::Node(2)), config(&server).node(2)];
    let [primary, backup] = configs.map(|config| Client::connect(config).unwrap());
    drop([(EX, 10..20), (PW, 30..40), (PR, 50..60)].map(|it| take_exact(&primary, it.0, it.1)));
    primary.abandon().finish();
    backup.next_notice().finish().unwrap();
    (server, backup, primary.session())
}

fn claim(
    backup: &Client,
    from: SessionId,
    range: impl Into<ByteRange>,
) -> Result<Inherited, Refusal> {
    backup.claim_ranges(from, [(LOCK, range)]).finish().unwrap().remove(0).1
}

fn take_anyway(client: &Client, range: impl Into<ByteRange>) -> Guard {
    client.lock(LOCK, EX).range(range).exact().finish().or_else(|it| it.into_guard()).unwrap()
}

fn list(ranges: Vec<ByteRange>) -> String {
    format!("{ranges:?}")
}

#[test]
fn only_the_dirty_bytes_are_marked_and_each_part_is_settled_alone() {
    let (server, backup, failed) = failure();
    backup.give_up(failed).finish().unwrap();
    let (here, there) = (client(&server), client(&server));
    drop((take_range(&here, EX, 20..30), take_range(&here, EX, 40..)));
    let mut low = here.lock(LOCK, EX).range(15..70).finish().unwrap_err().into_guard().unwrap();
    assert_eq!(list(low.unrecovered_ranges()), "[15..20, 30..40]");

    let high = low.split_off(35).unwrap();
    low.settle().unwrap();
    assert!(!low.is_unrecovered() && high.is_unrecovered());
    drop((low, high));
    assert_eq!(list(take_anyway(&there, ..).unrecovered_ranges()), "[10..15, 35..40]");
}

#[test]
fn a_claim_inherits_the_orphans_within_its_range() {
    let (server, backup, failed) = failure();
    let other = client(&server);
    drop(take_range(&other, EX, 40..));
    let [low, high] = [10..15, 35..40].map(|range| other.lock(LOCK, PR).range(range).waiting());

    let claims = backup.claim_ranges(failed, [(LOCK, 0..15), (LOCK, 15..55), (LOCK, 55..99)]);
    let mut claims = claims.finish().unwrap().into_iter().map(|(_, outcome)| outcome);
    let [first, second] = [(); 2].map(|()| claims.next().unwrap().unwrap());
    assert_eq!(claims.next().unwrap().unwrap_err(), Refusal::NotHeld);
    assert_eq!((list(first.ranges()), first.mode()), ("[10..15]".into(), EX));
    assert_eq!((list(second.ranges()), second.mode()), ("[15..20, 30..40]".into(), PW));
    assert_eq!(second.too_late(), []);
    // Until its refusal has been seen, `done` would vouch for bytes that nobody has claimed.
    let overlapping = backup.claim_ranges(failed, [(LOCK, 12..17)]);
    assert!(matches!(backup.done(failed).finish(), Err(Error::Refused(Refusal::Overlap))));
    assert!(matches!(overlapping.finish().unwrap()[..], [(_, Err(Refusal::Overlap))]));

    backup.done(failed).finish().unwrap();
    let token = first.token();
    first.release_settled().finish().unwrap();
    assert!(low.finish().unwrap().token() > token);
    let high = high.waiting();
    drop(second);
    let unsettled = high.finish().unwrap_err().into_guard().unwrap();
    assert_eq!(list(unsettled.unrecovered_ranges()), "[35..40]");
}

#[test]
fn a_whole_claim_inherits_all_of_the_ranges() {
    let (server, backup, failed) = failure();
    let heir = backup.claim(failed, LOCK).finish().unwrap();
    assert_eq!(list(heir.ranges()), "[10..20, 30..40]");
    backup.done(failed).finish().unwrap();
    let other = client(&server);
    drop(take_range(&other, EX, 20..30));
    let whole = other.lock(LOCK, EX).waiting();
    backup.next_notice().finish().unwrap();
    assert!(heir.is_recalled());
    heir.release_settled().finish().unwrap();
    drop(whole.finish().unwrap());
}

#[test]
fn a_late_claim_is_told_which_bytes_have_been_handed_on() {
    let (server, backup, failed) = failure();
    backup.give_up(failed).finish().unwrap();
    let other = client(&server);
    take_anyway(&other, 15..35).release().finish().unwrap();

    assert!(matches!(backup.claim(failed, LOCK).finish(), Err(Error::Refused(Refusal::TooLate))));
    assert_eq!(claim(&backup, failed, 15..35).unwrap_err(), Refusal::TooLate);
    let heir = claim(&backup, failed, 0..100).unwrap();
    assert_eq!(list(heir.ranges()), "[10..15, 35..40]");
    assert_eq!(list(heir.too_late()), "[15..20, 30..35]");
    heir.release_settled().finish().unwrap();
    assert_eq!(list(take_anyway(&other, ..).unrecovered_ranges()), "[15..20, 30..35]");
}

#[test]
fn an_empty_claim_is_an_error() {
    let (_server, backup, failed) = failure();
    let claims = backup.claim_ranges(failed, [(LOCK, 10..20), (LOCK, 35..35)]).finish();
    assert!(matches!(claims, Err(Error::EmptyRange(_))), "{claims:?}");
    assert_eq!(list(claim(&backup, failed, 0..20).unwrap().ranges()), "[10..20]");
}
