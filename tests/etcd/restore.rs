//! `heirlock record restored` on a snapshot of etcd, and a restore without it.

use heirlock::internals::record::Record;
use heirlock::internals::record::etcd::EtcdError;
use heirlock_harness::restores::{self, Site, Step};
use heirlock_harness::{Etcd, Process, heirlock};
use rustix::process::Signal;

use crate::pages::{FULL, stored, with_pages};
use crate::record::{candidate, elect};

fn site() -> Site {
    Site::start(Some(Etcd::start()))
}

#[test]
fn a_backup_named_after_the_copy_is_not_forgotten_in_silence() {
    restores::a_backup_named_after_the_copy(site(), Step::Taken);
}

#[test]
fn a_node_that_has_named_a_backup_proves_the_copy_old() {
    restores::a_backup_named_after_the_copy(site(), Step::Forgotten);
}

#[test]
fn a_session_that_failed_after_the_copy_does_not_resume() {
    restores::a_session_that_failed_after_the_copy(site(), Step::Taken);
}

#[test]
fn the_node_that_got_its_lock_proves_the_copy_old() {
    restores::a_session_that_failed_after_the_copy(site(), Step::Forgotten);
}

#[test]
fn the_step_is_refused_while_a_server_runs() {
    restores::a_running_server_is_left_alone(site(), "stop every server");
}

#[test]
fn a_dead_servers_key_delays_neither_the_step_nor_the_start_but_its_lease_is_outwaited() {
    let mut site = site();
    site.flags = site.etcd.as_ref().unwrap().flags();
    site.restart();
    site.take_copy();
    site.restore(Step::Taken);
    let status = site.server.await_roles(&["active"]);
    assert!(status["restore_wait_ms"].as_u64() > Some(300_000), "{status}");
    site.server.process.end_with(Signal::TERM).succeeds();
}

#[tokio::test]
async fn the_step_keeps_the_marks_and_deposes_a_server_that_it_cannot_reach() {
    let (etcd, mut record) = (Etcd::start(), with_pages(0..3, FULL));
    let declare = |flags| {
        Process::run(&mut heirlock(&format!("record restored --etcd {} {flags}", etcd.url)))
    };
    let mut won = elect(&mut candidate(&etcd, 600)).await;
    won.writer.write(&record).await.unwrap();
    declare("--etcd-prefix /typo").fails(1, "has no record");
    declare("").succeeds();
    assert!(matches!(won.writer.write(&record).await, Err(EtcdError::Deposed)));
    record.declare_restored();
    assert!(stored(&etcd).await.unwrap() == record);
}

#[tokio::test]
async fn a_server_does_not_write_its_changed_parts_over_an_older_record() {
    let etcd = Etcd::start();
    let mut won = elect(&mut candidate(&etcd, 600)).await;
    for writes in 1..=2 {
        won.writer.write(&Record { writes, ..Record::default() }).await.unwrap();
    }
    // As in a snapshot from between the two.
    etcd.control("put /heirlock/serial 00000000000000000001").succeeds();
    assert!(matches!(won.writer.write(&Record::default()).await, Err(EtcdError::Deposed)));
}
