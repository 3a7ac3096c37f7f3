//! The record's writes, without a server.

use std::time::Duration;

use heirlock::internals::model::limits::{PAST_EPOCHS_MAX, RECORD_ENTRIES_MAX, SESSIONS_MAX};
use heirlock::internals::record::etcd::{self, EtcdError, Won};
use heirlock::internals::record::{PastEpoch, Record, RecoveryEntry, SessionEntry};
use heirlock::server::EtcdConfig;
use heirlock::{Backup, SessionId};
use heirlock_harness::{Etcd, Listeners, Server, own_host};
use rustix::process::Signal;
use tokio::net::{TcpListener, TcpStream};

pub fn candidate(etcd: &Etcd, lease_seconds: u64) -> etcd::Etcd {
    etcd::Etcd::new(&EtcdConfig::new(&etcd.url).lease(Duration::from_secs(lease_seconds))).unwrap()
}

pub async fn elect(candidate: &mut etcd::Etcd) -> Won {
    candidate.campaign(&[], None).await.unwrap().expect("nobody else is active")
}

/// It has no marks.
pub fn largest_record() -> Record {
    let ids = (1..=RECORD_ENTRIES_MAX as u32).map(|node| (node, SessionId::new(node.into())));
    let (lease, backup) = (Duration::from_secs(3), Backup::Node(1));
    let session = |(node, session)| SessionEntry {
        session,
        node,
        key: 7,
        backup,
        lease,
        recall_timeout: None,
        evicted: true,
    };
    let recovery = |(node, session)| RecoveryEntry {
        session,
        node,
        backup: None,
        open: true,
        done: false,
        lost: true,
        fragile: false,
        complete: true,
    };
    let sessions = ids.clone().take(SESSIONS_MAX).map(session).collect();
    let recoveries = ids.skip(SESSIONS_MAX).map(recovery).collect();
    let (token_limit, next_session) = (0, RECORD_ENTRIES_MAX as u64 + 1);
    let past = |epoch| PastEpoch { epoch, writes: 0, next_session };
    let (line, epoch) = ((0..PAST_EPOCHS_MAX as u64).map(past).collect(), PAST_EPOCHS_MAX as u64);
    Record {
        cluster: 1,
        epoch,
        token_limit,
        next_session,
        sessions,
        recoveries,
        line,
        ..Record::default()
    }
}

#[tokio::test]
async fn the_largest_record_fits_etcds_default_limits() {
    let (etcd, mut record) = (Etcd::start(), largest_record());
    let mut first = candidate(&etcd, 600);
    let mut won = elect(&mut first).await;
    won.writer.write(&record).await.unwrap();
    record.sessions.remove(100);
    won.writer.write(&record).await.unwrap();
    first.resign().await.unwrap();
    assert!(elect(&mut candidate(&etcd, 600)).await.record == Some(record));
}

#[tokio::test]
async fn only_the_active_server_writes_and_never_out_of_order() {
    let etcd = Etcd::start();
    let record = |epoch| Record { epoch, ..Record::default() };
    let mut old = elect(&mut candidate(&etcd, 600)).await;
    assert!(candidate(&etcd, 600).campaign(&[], None).await.unwrap().is_none());
    old.writer.write(&record(1)).await.unwrap();
    // As if its third write had overtaken the second.
    etcd.control("put /heirlock/serial 00000000000000000003").succeeds();
    assert!(matches!(old.writer.write(&record(2)).await, Err(EtcdError::Deposed)));

    etcd.control("del /heirlock/active").succeeds();
    let new = elect(&mut candidate(&etcd, 600)).await;
    assert_eq!(new.record, Some(record(1)));
    assert!(matches!(old.writer.write(&record(3)).await, Err(EtcdError::Deposed)));
    assert!(matches!(old.leadership.renew().await, Err(EtcdError::Deposed)));
}

#[tokio::test]
async fn a_brief_successor_passes_on_its_predecessors_longer_lease() {
    let etcd = Etcd::start();
    let mut allowances = Vec::new();
    for lease_seconds in [600, 60, 60] {
        let mut candidate = candidate(&etcd, lease_seconds);
        let mut won = elect(&mut candidate).await;
        won.writer.write(&Record::default()).await.unwrap();
        allowances.push(won.allowance.as_secs().div_ceil(100));
        candidate.resign().await.unwrap();
    }
    assert_eq!(allowances, [0, 6, 6]);
}

#[tokio::test]
async fn the_writer_passes_over_a_member_that_a_renewal_has_found_silent() {
    let (etcd, relay) = (Etcd::start(), TcpListener::bind((own_host(), 0)).await.unwrap());
    let urls = format!("http://{},{}", relay.local_addr().unwrap(), etcd.url);
    let target = etcd.url.replace("http://", "");
    let (silence, silenced) = tokio::sync::oneshot::channel::<()>();
    tokio::spawn(async move {
        let (mut near, _) = relay.accept().await.unwrap();
        let mut far = TcpStream::connect(target).await.unwrap();
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
            _ = silenced => std::future::pending().await,
        }
    });
    let config = EtcdConfig::new(&urls).lease(Duration::from_secs(12));
    let mut won = elect(&mut etcd::Etcd::new(&config).unwrap()).await;
    won.writer.write(&Record::default()).await.unwrap();
    silence.send(()).unwrap();
    tokio::task::yield_now().await;
    assert!(matches!(won.leadership.renew().await, Err(EtcdError::Unavailable(_))));
    won.writer.write(&Record { epoch: 1, ..Record::default() }).await.unwrap();
}

#[test]
fn a_damaged_record_stops_the_start_and_is_left_untouched() {
    let (etcd, directory) = (Etcd::start(), tempfile::tempdir().unwrap());
    etcd.control("put /heirlock/record/07 nonsense").succeeds();
    Server::attempt(Listeners::fresh(), directory.path(), &format!("--etcd {}", etcd.url))
        .fails(1, "left untouched");
    let left = etcd.control("get --prefix /heirlock/record/").lines;
    assert_eq!(left, ["/heirlock/record/07", "nonsense"]);
}

#[test]
fn a_server_that_started_before_etcd_logs_the_damage_that_it_then_finds() {
    let etcd = Etcd::start();
    etcd.control("put /heirlock/record/07 nonsense").succeeds();
    etcd.process.signal(Signal::STOP);
    let server = etcd.server_with_lease("2s", "");
    etcd.process.signal(Signal::CONT);
    server.process.await_log("left untouched", 1);
}
