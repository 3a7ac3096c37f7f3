//! Notices, claims and verdicts.

use heirlock::server::Server;
use heirlock::{Backup, Client, Error, LockError, Notice, Refusal};

use crate::support::*;

/// A primary that has written under `LOCK` and `OTHER`, and its backup.
fn pair() -> (Server, Client, Client) {
    let server = server();
    let configs = [config(&server).node(1).backup(Backup::Node(2)), config(&server).node(2)];
    let [primary, backup] = configs.map(|config| Client::connect(config).unwrap());
    drop([LOCK, OTHER].map(|lock| take(&primary, lock, EX)));
    (server, primary, backup)
}

fn fail(primary: &Client, backup: &Client) {
    primary.abandon().finish();
    let notice = backup.next_notice().finish().unwrap();
    let expected = primary.session();
    assert!(matches!(notice, Notice::NodeFailed { node: 1, session, .. } if session == expected));
}

#[test]
fn the_backup_goes_first_and_settles() {
    let (server, primary, backup) = pair();
    let reader = client(&server);
    let token = take(&primary, LOCK, EX).token();
    fail(&primary, &backup);
    let read = reader.lock(LOCK, PR).waiting();
    sync(&reader, LOCK);

    let heir = backup.claim(primary.session(), LOCK).wait().unwrap();
    assert!(heir.token() > token && heir.is_valid() && !heir.is_unverified());
    assert_eq!((heir.lock_id(), heir.mode(), heir.inherited_from()), (LOCK, EX, primary.session()));
    assert!(!heir.is_recalled());
    backup.done(primary.session()).wait().unwrap();
    let notice = backup.next_notice().finish().unwrap();
    assert!(matches!(notice, Notice::InheritedRecalled { lock: LOCK, .. }));
    assert!(heir.is_recalled());

    let (read, token) = (read.waiting(), heir.token());
    heir.release_settled().wait().unwrap();
    assert!(read.finish().unwrap().token() > token);
    drop(take(&reader, OTHER, PR));
}

#[test]
fn a_dropped_heir_and_giving_up_leave_the_marks() {
    let (_server, primary, backup) = pair();
    fail(&primary, &backup);
    drop(backup.claim(primary.session(), LOCK).finish().unwrap());
    backup.give_up(primary.session()).finish().unwrap();
    for lock in [LOCK, OTHER] {
        assert!(matches!(backup.lock(lock, PR).finish(), Err(LockError::Unrecovered(_))));
    }
}

#[test]
fn each_claim_has_its_own_outcome_and_repeats_share_a_hold() {
    let (server, primary, backup) = pair();
    let stranger = client(&server);
    fail(&primary, &backup);
    let session = primary.session();
    let refused = stranger.claim(session, LOCK).finish();
    assert!(matches!(refused, Err(Error::Refused(Refusal::NotBackup))));
    assert!(backup.claim_all(session, [0_u64; 0]).finish().unwrap().is_empty());

    let claimed = backup.claim_all(session, [LOCK, 9.into(), LOCK]).finish().unwrap();
    let [(LOCK, Ok(first)), (_, Err(Refusal::NotHeld)), (LOCK, Ok(second))] =
        <[_; 3]>::try_from(claimed).unwrap()
    else {
        panic!("wrong outcomes");
    };
    assert_eq!(first.token(), second.token());
    backup.done(session).finish().unwrap();
    first.release_settled().finish().unwrap();
    assert_eq!(refusal(stranger.lock(LOCK, PR).nowait().finish()), Refusal::WouldBlock);
    drop(second);
    drop(take(&stranger, LOCK, PR));
}

#[test]
fn an_early_claim_waits_and_done_falls_with_a_withdrawn_one() {
    let (_server, primary, backup) = pair();
    let session = primary.session();
    let withdrawn = backup.claim(session, LOCK);
    let done = backup.done(session);
    sync(&backup, LOCK);
    drop(withdrawn.waiting());
    assert!(matches!(done.finish(), Err(Error::Refused(Refusal::Cancelled))));

    let claim = backup.claim(session, LOCK).waiting();
    fail(&primary, &backup);
    assert!(claim.finish().is_ok());
}

#[test]
fn claims_in_bulk() {
    let count = 20_000_u64;
    let (server, primary, backup) = pair();
    for start in (10..10 + count).step_by(1000) {
        let mut requests: Vec<_> =
            (start..start + 1000).map(|lock| primary.lock(lock, EX)).collect();
        // Never unlocked, so that none is evicted.
        requests.retain_mut(|it| it.poll_once().map(std::mem::forget).is_pending());
        requests.into_iter().for_each(|request| std::mem::forget(request.finish().unwrap()));
    }
    fail(&primary, &backup);
    // The verdict must not overtake claims that have yet to be sent.
    let claims = backup.claim_all(primary.session(), 10..10 + count);
    backup.done(primary.session()).finish().unwrap();
    let claimed = claims.finish().unwrap();
    assert!(claimed.iter().map(|(lock, _)| lock.halves().1).eq(10..10 + count));
    claimed.into_iter().for_each(|(_, heir)| drop(heir.unwrap().release_settled()));
    backup.close().finish().unwrap();
    drop(take(&client(&server), 9 + count, EX));
}

#[test]
fn a_backup_can_be_named_later() {
    let server = server();
    let [primary, backup] = [1, 2].map(|node| Client::connect(config(&server).node(node)).unwrap());
    assert!(matches!(primary.set_backup(Backup::Node(0)).wait(), Err(Error::Config(_))));
    primary.set_backup(Backup::Node(2)).wait().unwrap();
    drop(take(&primary, LOCK, EX));
    fail(&primary, &backup);
}
