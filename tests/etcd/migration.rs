use heirlock::internals::record::FileStore;
use heirlock_harness::{Etcd, Outcome, Process, Server, heirlock, token};
use rustix::process::Signal;
use serde_json::json;

use crate::pages::{FULL, key, keys, stored, with_pages};
use crate::record::{candidate, elect};

fn migrate(server: &Server, etcd: &Etcd, flags: &str) -> Outcome {
    let words = format!("migrate --etcd {} {flags} --state-dir", etcd.url);
    Process::run(heirlock(&words).arg(server.state_dir.path()))
}

#[test]
fn sessions_keep_their_locks_across_the_move() {
    let (etcd, mut server) = (Etcd::start(), Server::start(""));
    let on_etcd = etcd.flags();
    let mut holder = server.shell("");
    let grant = holder.acquire("disk", "ex");
    migrate(&server, &etcd, "").fails(1, "another server is using");
    server.process.end_with(Signal::TERM);
    Server::attempt(server.listeners, server.state_dir.path(), &on_etcd)
        .fails(1, "heirlock migrate");

    migrate(&server, &etcd, "").succeeds();
    Server::attempt(server.listeners, server.state_dir.path(), "").fails(1, "moved to etcd");
    server.restart(&on_etcd);
    assert_eq!(holder.acquire("disk", "ex"), grant);
    let mut newcomer = server.shell("");
    assert!(token(&newcomer.acquire("other", "ex")) > token(&grant));

    // Repeating it takes nothing back.
    migrate(&server, &etcd, "").succeeds();
    server.process.end_with(Signal::TERM);
    server.restart(&on_etcd);
    server.await_status(json!({"sessions": 2, "locks": 2}));
}

#[test]
fn a_move_that_cannot_be_made_leaves_the_file_in_use() {
    let (mut etcd, mut server) = (Etcd::start(), Server::start(""));
    server.process.end_with(Signal::TERM);
    let _other_cluster = etcd.server("");
    migrate(&server, &etcd, "").fails(1, "--etcd-prefix");
    etcd.process.end_with(Signal::KILL);
    migrate(&server, &etcd, "--etcd-prefix /free").fails(1, "etcd does not answer");
    server.restart("");
}

#[tokio::test]
async fn the_marks_move_too_even_after_a_move_that_was_cut_off() {
    let (etcd, directory) = (Etcd::start(), tempfile::tempdir().unwrap());
    let record = with_pages(0..20, FULL);
    let mut store = FileStore::open(directory.path()).unwrap().0;
    store.write(&record).unwrap();
    store.retire().unwrap();
    drop(store);
    etcd.control(&format!("put {} whatever", key(0))).succeeds();

    let words = format!("migrate --etcd {} --state-dir", etcd.url);
    let migrate = || Process::run(heirlock(&words).arg(directory.path())).succeeds();
    migrate();
    assert!(stored(&etcd).await.unwrap() == record);

    // Repeating it brings back no page that a server has removed.
    let mut won = elect(&mut candidate(&etcd, 600)).await;
    won.writer.write(&with_pages([7], FULL)).await.unwrap();
    won.writer.sweep().await.unwrap();
    migrate();
    assert_eq!(keys(&etcd), [key(7)]);
}
