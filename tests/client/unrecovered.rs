//! Grants of locks whose last writer failed.

use heirlock::server::Server;
use heirlock::{Client, Error, Guard, LockError, Mode};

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
