//! Grants of locks whose last writer failed.

use heirlock::server::Server;
use heirlock::{Backup, Client, Error, Guard, LockError, Mode};

use crate::support::*;

fn fail_while_writing(server: &Server, mode: Mode) {
    let writer = client(server);
    let _guard = take(&writer, LOCK, mode);
    writer.abandon().finish();
}

#[track_caller]
fn take_unrecovered(client: &Client, mode: Mode) -> Guard {
    match client.lock(LOCK, mode).finish() {
        Err(error @ LockError::Unrecovered(_)) => error.into_guard().unwrap(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn every_local_user_is_told_until_one_settles() {
    let server = server();
    fail_while_writing(&server, EX);
    let (here, there) = (client(&server), client(&server));
    let (mut repairer, reader) = (take_unrecovered(&here, PR), take_unrecovered(&here, CR));
    assert!(reader.is_unrecovered() && !reader.is_suspect());
    assert!(matches!(repairer.upgrade(PW).finish(), Err(Error::Unrecovered(LOCK))));
    assert_eq!(repairer.mode(), PW);

    repairer.settle().unwrap();
    assert!(!reader.is_unrecovered());
    drop(take(&here, LOCK, CR));
    // The server has it while the repairer's guard still stands.
    sync(&here, LOCK);
    drop(take(&there, LOCK, CR));
}

#[test]
fn the_library_neither_settles_nor_caches_such_a_lock() {
    let server = server();
    fail_while_writing(&server, EX);
    let here = Client::builder(config(&server)).on_flush(|_| Ok(())).connect().unwrap();
    let tokens = [EX, EX].map(|mode| take_unrecovered(&here, mode).token());
    assert!(tokens[0] < tokens[1]);
    drop(take_unrecovered(&here, CR));

    let there = client(&server);
    take_unrecovered(&there, EX).settle().unwrap();
    drop(take(&here, LOCK, CR));
}

#[test]
fn an_upgrade_tells_of_a_failure_since_the_grant() {
    let server = server();
    let mut guard = take(&client(&server), LOCK, CR);
    fail_while_writing(&server, PW);
    assert!(matches!(guard.upgrade(PR).finish(), Err(Error::Unrecovered(LOCK))));
}

#[test]
fn a_hold_beside_which_a_writer_may_fail_says_what_a_fresh_grant_would() {
    for (mode, is_in_use) in [(CR, false), (CR, true), (NL, false)] {
        let (server, [here, there]) = server_and_clients();
        let _user = [(); 3].map(|()| take(&here, LOCK, mode)).into_iter().find(|_| is_in_use);
        let writer = take(&there, LOCK, PW);
        writer.set_value([7; 32]).unwrap();
        writer.release().wait().unwrap();
        assert_eq!(take(&here, LOCK, mode).value(), Some([7; 32]));
        fail_while_writing(&server, PW);
        drop(take_unrecovered(&there, PW));
        assert_eq!(take_unrecovered(&here, mode).value(), None);
    }
}

#[test]
fn such_a_hold_waits_for_the_backup_as_a_fresh_request_does() {
    let (server, [here]) = server_and_clients();
    let backup = Client::connect(config(&server).node(2)).unwrap();
    let primary = Client::connect(config(&server).backup(Backup::Node(2))).unwrap();
    drop((take(&here, LOCK, CR), take(&primary, LOCK, PW)));
    primary.abandon().wait();
    let heir = backup.claim(primary.session(), LOCK).wait().unwrap();
    let reader = here.lock(LOCK, CR).waiting();
    heir.release_settled().wait().unwrap();
    backup.done(primary.session()).wait().unwrap();
    assert!(!reader.finish().unwrap().is_unrecovered());
}

#[test]
fn the_error_that_main_prints_names_the_remedy() {
    let server = server();
    fail_while_writing(&server, EX);
    let error: Box<dyn std::error::Error> =
        client(&server).lock(LOCK, EX).wait().unwrap_err().into();
    assert!(format!("{error:?}").ends_with("repair it, then settle"), "{error:?}");

    let client = client(&server);
    let _guard = take(&client, OTHER, EX);
    let error = client.lock(OTHER, EX).nowait().wait().unwrap_err();
    assert!(format!("{error:?}").ends_with("wait or try again"), "{error:?}");
    assert!(format!("{:?}", "rw".parse::<heirlock::Mode>()).contains("use nl, cr"));
}
