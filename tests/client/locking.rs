//! Modes, order, recalls and conversions.

use std::time::Duration;

use heirlock::{Error, Mode, Refusal};

use crate::support::*;

#[test]
fn the_mode_table_holds_within_a_session_and_between_sessions() {
    let (_server, [here, there]) = server_and_clients();
    let mut locks = 10_u64..;
    for asker in [&here, &there] {
        for (held, wanted) in Mode::ALL.into_iter().flat_map(|a| Mode::ALL.map(|b| (a, b))) {
            let lock = locks.next().unwrap();
            let _guard = take(&here, lock, held);
            match asker.lock(lock, wanted).nowait().wait() {
                Ok(guard) => assert!(held.fits(wanted) && guard.mode() == wanted),
                refused => {
                    assert!(!held.fits(wanted), "{held} {wanted}");
                    assert_eq!(refusal(refused), Refusal::WouldBlock);
                }
            }
        }
    }
}

#[test]
fn a_local_reader_does_not_pass_a_waiting_writer() {
    let (_server, [client]) = server_and_clients();
    let first = take(&client, LOCK, PR);
    let writer = client.lock(LOCK, EX).waiting();
    let reader = client.lock(LOCK, PR).waiting();
    drop(first);
    let writer = writer.finish().unwrap();
    let reader = reader.waiting();
    drop(writer);
    assert!(reader.finish().is_ok());
}

#[test]
fn a_timeout_removes_the_request() {
    let (_server, [here, there]) = server_and_clients();
    for (lock, asker) in [(LOCK, &here), (OTHER, &there)] {
        let _reader = take(&here, lock, PR);
        let writer = asker.lock(lock, EX).timeout(Duration::from_millis(20));
        assert_eq!(refusal(writer.finish()), Refusal::Timeout);
        assert!(asker.lock(lock, PR).nowait().finish().is_ok());
    }
}

#[test]
fn a_recalled_hold_admits_nobody_new() {
    let server = server();
    let (client, mut peer) = (client(&server), Peer::new(&server));
    let reader = take(&client, LOCK, PR);
    let recalled = reader.recalled().waiting();
    assert!(!reader.is_recalled());
    peer.queue(LOCK, EX);
    recalled.finish();
    assert!(reader.is_recalled() && reader.is_valid());

    assert_eq!(refusal(client.lock(LOCK, PR).nowait().finish()), Refusal::WouldBlock);
    let late = client.lock(LOCK, PR).waiting();
    let token = reader.token();
    drop(reader);
    peer.await_grant();
    let late = late.waiting();
    peer.release(LOCK);
    assert!(late.finish().unwrap().token() > token);
}

#[test]
fn a_fresh_grant_serves_all_who_waited_for_it_despite_a_recall() {
    let server = server();
    let (client, mut holder, mut next) = (client(&server), Peer::new(&server), Peer::new(&server));
    assert!(holder.is_granted_at_once(LOCK, EX));
    let [first, second, third] = [EX, PR, EX].map(|mode| client.lock(LOCK, mode).waiting());
    sync(&client, LOCK);
    next.queue(LOCK, EX);
    holder.release(LOCK);

    let first = first.finish().unwrap();
    first.recalled().finish();
    let (token, late) = (first.token(), client.lock(LOCK, EX).waiting());
    drop(first);
    assert_eq!(second.finish().unwrap().token(), token);
    assert_eq!(third.finish().unwrap().token(), token);
    next.await_grant();
    drop(late.waiting());
}

#[test]
fn a_guard_that_blocks_nobody_stays_while_the_hold_comes_down_around_it() {
    let (_server, [here, there]) = server_and_clients();
    for (lock, (staying, wanted)) in (10_u64..).zip([(PR, PR), (PW, CR), (CR, PW), (NL, EX)]) {
        drop(take(&here, lock, EX));
        let guard = take(&here, lock, staying);
        let _other = take(&there, lock, wanted);
        assert!(!guard.is_recalled());
    }
}

#[test]
fn a_cached_hold_crosses_between_pr_and_cw() {
    let (_server, [client]) = server_and_clients();
    let _bystander = take(&client, LOCK, CR);
    let tokens = [PR, CW, PR].map(|mode| take(&client, LOCK, mode).token());
    assert!(tokens.is_sorted_by(|a, b| a < b));
}

#[test]
fn an_upgrade_waits_for_other_readers_and_goes_ahead_of_new_requests() {
    let (_server, [here, there]) = server_and_clients();
    let (mut guard, local, remote) =
        (take(&here, LOCK, PR), take(&here, LOCK, PR), take(&there, LOCK, PR));
    let token = guard.token();
    let newcomer = here.lock(LOCK, EX).waiting();
    let refused = guard.upgrade(EX).nowait().wait();
    assert!(matches!(refused, Err(Error::Refused(Refusal::WouldBlock))));

    let upgrade = guard.upgrade(EX).waiting();
    drop(local);
    remote.recalled().finish();
    let upgrade = upgrade.waiting();
    drop(remote);
    upgrade.finish().unwrap();
    assert!(guard.mode() == EX && guard.token() > token);
    let newcomer = newcomer.waiting();
    drop(guard);
    assert!(newcomer.finish().is_ok());
}

#[test]
fn the_second_of_two_upgrades_is_a_deadlock() {
    let (_server, [here, there]) = server_and_clients();
    for (lock, rival) in [(LOCK, &here), (OTHER, &there)] {
        let (mut first, mut second) = (take(&here, lock, PR), take(rival, lock, PR));
        let upgrade = first.upgrade(EX).waiting();
        sync(&here, lock);
        assert!(matches!(second.upgrade(EX).finish(), Err(Error::Refused(Refusal::Deadlock))));
        assert_eq!(second.mode(), PR);
        drop(second);
        upgrade.finish().unwrap();
    }
}

#[test]
fn a_downgrade_lets_readers_in_here_and_elsewhere() {
    let (_server, [here, there]) = server_and_clients();
    let mut guard = take(&here, LOCK, EX);
    let (local, remote) = (here.lock(LOCK, PR).waiting(), there.lock(LOCK, PR).waiting());
    guard.recalled().finish();
    guard.downgrade(PR).unwrap();
    assert!(local.finish().is_ok() && remote.finish().is_ok());
    assert!(!guard.is_recalled());
}

#[test]
fn conversions_and_writes_that_make_no_sense_are_errors() {
    let server = server();
    let mut guard = take(&client(&server), LOCK, PR);
    assert!(matches!(guard.downgrade(EX), Err(Error::NotADowngrade { .. })));
    assert!(matches!(guard.upgrade(CW).wait(), Err(Error::NotAnUpgrade { .. })));
    assert!(matches!(guard.set_value([1; 32]), Err(Error::NotAWriter(PR))));
    assert!(matches!(guard.settle(), Err(Error::NotAWriter(PR))));
    guard.upgrade(CR).wait().unwrap();
    assert!(guard.mode() == PR && guard.is_valid());
}

#[test]
fn the_value_block_travels_with_the_lock() {
    let (_server, [here, there]) = server_and_clients();
    let mut writer = take(&here, LOCK, PW);
    assert_eq!(writer.value(), None);
    writer.set_value([7; 32]).unwrap();
    writer.upgrade(EX).wait().unwrap();
    drop(writer);
    assert_eq!(take(&here, LOCK, PR).value(), Some([7; 32]));
    assert_eq!(take(&there, LOCK, PR).value(), Some([7; 32]));
    take(&there, LOCK, EX).set_value([8; 32]).unwrap();
    assert_eq!(take(&here, LOCK, EX).value(), Some([8; 32]));
}
