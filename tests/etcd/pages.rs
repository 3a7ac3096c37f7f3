//! The pages of marks in etcd, without a server.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use heirlock::internals::model::limits::{
    MARK_PAGES_MAX, MARK_PAGES_PER_WRITE_MAX, RECORDED_MARKS_MAX,
};
use heirlock::internals::record::etcd::{self, EtcdError};
use heirlock::internals::record::{Damage, Mark, MarkPage, PageName, Record};
use heirlock::server::EtcdConfig;
use heirlock::{LockId, SessionId};
use heirlock_harness::{Etcd, Listeners, Server, eventually, own_host};

use crate::record::{candidate, elect, largest_record};

pub const FULL: u64 = (RECORDED_MARKS_MAX / MARK_PAGES_MAX) as u64;

pub fn page(count: u64, marks: u64) -> Arc<MarkPage> {
    let mark = |it| Mark {
        from: SessionId::new(1),
        lock: LockId::pair(count, it),
        range: heirlock::ByteRange::WHOLE,
    };
    let (provisional, marks) = (marks as usize / 2, (0..marks).map(mark).collect());
    Arc::new(MarkPage { version: (2, count), marks, provisional })
}

pub fn with_pages(counts: impl IntoIterator<Item = u64>, marks: u64) -> Record {
    let marks = counts.into_iter().map(|count| page(count, marks)).collect();
    Record { cluster: 1, epoch: 2, next_session: 2, marks, ..Record::default() }
}

pub fn key(count: u64) -> String {
    format!("/heirlock/marks/{}", PageName(2, count))
}

pub fn keys(etcd: &Etcd) -> Vec<String> {
    let lines = etcd.control("get --keys-only --prefix /heirlock/marks/").lines;
    lines.into_iter().filter(|line| !line.is_empty()).collect()
}

/// What the next server would find.
pub async fn stored(etcd: &Etcd) -> Result<Record, EtcdError> {
    etcd.control("del /heirlock/active").succeeds();
    let mut next = candidate(etcd, 600);
    let won = next.campaign(&[], None).await;
    next.resign().await.unwrap();
    Ok(won?.unwrap().record.unwrap())
}

#[tokio::test]
async fn every_limit_at_once_fits_etcds_defaults() {
    let (etcd, mut record) = (Etcd::start(), largest_record());
    let mut writer = elect(&mut candidate(&etcd, 600)).await.writer;
    let counts = Vec::from_iter(0..MARK_PAGES_MAX as u64);
    let (early, last) = counts.split_at(MARK_PAGES_MAX - MARK_PAGES_PER_WRITE_MAX);
    for counts in early.chunks(MARK_PAGES_PER_WRITE_MAX) {
        record.marks.extend(counts.iter().map(|&count| page(2 * count + 1, FULL)));
        writer.write(&record).await.unwrap();
    }
    // It changes all the parts too, and leaves a range to sweep on each side of every page.
    record.marks.extend(last.iter().map(|&count| page(2 * count + 1, FULL)));
    record.sessions.iter_mut().for_each(|it| it.key += 1);
    record.token_limit += 1;
    writer.write(&record).await.unwrap();
    for litter in [0, 2, 510, 512] {
        etcd.control(&format!("put {} litter", key(litter))).succeeds();
    }
    writer.sweep().await.unwrap();
    assert_eq!(keys(&etcd).len(), MARK_PAGES_MAX);

    etcd.control("del /heirlock/active").succeeds();
    let mut won = elect(&mut candidate(&etcd, 600)).await;
    assert!(won.record.as_ref() == Some(&record));
    // These would not fit if it wrote the pages again.
    won.writer.write(&record).await.unwrap();
    record.marks = last.iter().map(|&count| page(2 * count, FULL)).collect();
    won.writer.write(&record).await.unwrap();
    won.writer.sweep().await.unwrap();
    assert_eq!(keys(&etcd), Vec::from_iter(last.iter().map(|&count| key(2 * count))));
    assert!(stored(&etcd).await.unwrap() == record);
}

#[tokio::test]
async fn a_page_is_written_once_and_an_empty_one_never() {
    let (etcd, mut record) = (Etcd::start(), with_pages([1], 3));
    record.marks.push(page(2, 0));
    let mut writer = elect(&mut candidate(&etcd, 600)).await.writer;
    for _ in 0..2 {
        record.next_session += 1;
        writer.write(&record).await.unwrap();
        writer.sweep().await.unwrap();
    }
    assert_eq!(keys(&etcd), [key(1)]);
    let fields = etcd.control(&format!("get --write-out fields {}", key(1))).lines;
    assert!(fields.contains(&r#""Version" : 1"#.into()), "{fields:?}");
    assert_eq!(stored(&etcd).await.unwrap(), record);
}

/// A way to etcd for two connections, which loses the answers while `is_deaf`.
fn relay(etcd: &Etcd, is_deaf: Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind((own_host(), 0)).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let member = etcd.url.trim_start_matches("http://").to_string();
    std::thread::spawn(move || {
        for near in listener.incoming().take(2) {
            let (near, far) =
                (Arc::new(near.unwrap()), Arc::new(TcpStream::connect(&member).unwrap()));
            let (from, to, is_deaf) = (near.clone(), far.clone(), is_deaf.clone());
            std::thread::spawn(move || io::copy(&mut &*from, &mut &*to));
            std::thread::spawn(move || {
                let mut bytes = [0; 4096];
                while let count @ 1.. = (&*far).read(&mut bytes)? {
                    if !is_deaf.load(Ordering::SeqCst) {
                        (&*near).write_all(&bytes[..count])?;
                    }
                }
                io::Result::Ok(())
            });
        }
    });
    url
}

#[tokio::test]
async fn a_write_that_fails_and_lands_costs_the_next_one_no_page() {
    let (etcd, is_deaf) = (Etcd::start(), Arc::new(AtomicBool::new(false)));
    let config = EtcdConfig::new(&relay(&etcd, is_deaf.clone())).lease(Duration::from_secs(600));
    let mut writer = elect(&mut etcd::Etcd::new(&config).unwrap()).await.writer;
    writer.write(&with_pages([1], 3)).await.unwrap();
    writer.sweep().await.unwrap();

    is_deaf.store(true, Ordering::SeqCst);
    writer.write(&with_pages([2], 3)).await.unwrap_err();
    is_deaf.store(false, Ordering::SeqCst);
    writer.sweep().await.unwrap();
    assert_eq!(keys(&etcd), [key(1), key(2)]);

    writer.write(&with_pages([1, 3], 3)).await.unwrap();
    writer.sweep().await.unwrap();
    assert_eq!(keys(&etcd), [key(1), key(3)]);
    assert_eq!(stored(&etcd).await.unwrap(), with_pages([1, 3], 3));
}

#[tokio::test]
async fn a_late_sweep_removes_nothing() {
    let etcd = Etcd::start();
    let mut old = elect(&mut candidate(&etcd, 600)).await.writer;
    old.write(&with_pages([1], 3)).await.unwrap();
    // As if its next write had overtaken the sweep.
    etcd.control("put /heirlock/serial 00000000000000000002").succeeds();
    assert!(matches!(old.sweep().await, Err(EtcdError::Deposed)));

    etcd.control("del /heirlock/active").succeeds();
    let mut new = elect(&mut candidate(&etcd, 600)).await.writer;
    new.write(&with_pages([1, 2], 3)).await.unwrap();
    assert!(matches!(old.sweep().await, Err(EtcdError::Deposed)));
    assert_eq!(keys(&etcd), [key(1), key(2)]);
}

#[tokio::test]
async fn a_damaged_or_missing_page_stops_the_start() {
    let (etcd, directory) = (Etcd::start(), tempfile::tempdir().unwrap());
    elect(&mut candidate(&etcd, 600)).await.writer.write(&with_pages([1, 2], 3)).await.unwrap();
    etcd.control(&format!("put {} nonsense", key(1))).succeeds();
    let found = stored(&etcd).await;
    assert!(matches!(found, Err(EtcdError::Damaged(Damage::DamagedPage(PageName(2, 1))))));

    etcd.control(&format!("del {}", key(1))).succeeds();
    Server::attempt(Listeners::fresh(), directory.path(), &etcd.flags())
        .fails(1, &format!("page of marks {} is missing", PageName(2, 1)));
    assert_eq!(keys(&etcd), [key(2)]);
}

#[test]
fn a_server_removes_the_pages_that_it_finds_unnamed() {
    let etcd = Etcd::start();
    etcd.control(&format!("put {} litter", key(1))).succeeds();
    let _server = etcd.server("");
    eventually(|| {
        keys(&etcd).is_empty().then_some(()).ok_or("the page is still there".to_string())
    });
}
