//! Membership through `Client`. `tests/e2e/members.rs` has the rules.

use heirlock::server::Server;
use heirlock::{Backup, Client, Config, Error, Mode, Notice};

#[test]
fn a_client_lists_watches_inspects_and_is_told_of_its_backup() {
    let server = Server::start_temporary().unwrap();
    let config = |node| Config::new(server.url()).node(node);
    let watcher = Client::connect(config(1).backup(Backup::Node(2))).unwrap();
    let next = || watcher.next_notice().wait().unwrap();
    watcher.watch_backup().unwrap();
    assert!(matches!(next(), Notice::BackupAbsent { node: 2, .. }));
    watcher.watch_members().unwrap();
    assert!(matches!(next(), Notice::MemberJoined { node: 1, .. }));

    let other =
        Client::connect(config(2).program("journal").publish("here").backup(Backup::Node(1)))
            .unwrap();
    assert!(matches!(next(), Notice::MemberJoined { node: 2, .. }));
    assert!(matches!(next(), Notice::BackupPresent { node: 2, .. }));
    assert!(matches!(next(), Notice::MemberChanged { node: 2, .. }));
    for client in [&watcher, &other] {
        let member = client.members().wait().unwrap().pop().unwrap();
        assert!(member.label.starts_with(&format!("journal[{}]@", std::process::id())));
        assert_eq!((member.session, &member.published[..]), (other.session(), &b"here"[..]));
    }

    let _guard = other.lock(other.name_lock("disk"), Mode::Exclusive).wait().unwrap();
    let state = watcher.inspect("disk").wait().unwrap();
    assert_eq!(
        (state.holders[0].node, state.holders[0].mode, state.waiter_count),
        (2, Mode::Exclusive, 0)
    );

    other.name_backup(1, 40).wait().unwrap();
    assert!(matches!(next(), Notice::MemberChanged { node: 2, .. }));
    other.abandon().wait();
    assert!(matches!(next(), Notice::BackupAbsent { node: 2, .. }));
    assert!(matches!(next(), Notice::NodeFailed { naming: Some(40), .. }));
    assert!(matches!(next(), Notice::MemberLeft { node: 2, .. }));
    assert!(matches!(other.members().wait(), Err(Error::Lost | Error::Closed)));
    assert!(matches!(other.inspect("disk").wait(), Err(Error::Lost | Error::Closed)));
}
