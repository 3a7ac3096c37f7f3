//! A server that goes away and comes back.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use heirlock::server::Server;
use heirlock::{Backup, Client, Config, Error, LockError, Notice, Refusal};
use tempfile::TempDir;

use crate::support::*;

/// A restartable server behind a fixed address. A freed port could go to another test.
struct Cluster {
    server: Option<Server>,
    state: TempDir,
    front: SocketAddr,
    back: Arc<Mutex<Option<SocketAddr>>>,
}

impl Cluster {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (front, back) = (listener.local_addr().unwrap(), Arc::new(Mutex::new(None)));
        let mut cluster =
            Self { server: None, state: TempDir::new().unwrap(), front, back: back.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                if let Some(Ok(far)) = back.lock().unwrap().map(TcpStream::connect) {
                    relay(near.try_clone().unwrap(), far.try_clone().unwrap());
                    relay(far, near);
                }
            }
        });
        cluster.start();
        cluster
    }

    fn start(&mut self) {
        self.start_with(2);
    }

    fn start_with(&mut self, shards: usize) {
        let config = server_config().shards(shards).state_dir(self.state.path());
        let server = Server::start(config).unwrap();
        *self.back.lock().unwrap() = Some(server.address());
        self.server = Some(server);
    }

    fn stop(&mut self) {
        *self.back.lock().unwrap() = None;
        self.server = None;
    }

    fn config(&self) -> Config {
        Config::new(self.front.to_string()).lease(Duration::from_secs(3)).connect_timeout(PATIENCE)
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream) {
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Both);
    });
}

#[test]
fn in_jeopardy_nothing_is_granted_or_flushed_and_afterwards_all_is_back() {
    let mut cluster = Cluster::new();
    let (client, flushes) = Flushes::of(Client::builder(cluster.config()));
    let (guard, dirty) = (take(&client, LOCK, EX), take(&client, 3, EX));
    let token = take(&client, OTHER, EX).token();
    cluster.stop();
    let unanswered = client.lock(4, EX).nowait();
    assert_eq!(refusal(unanswered.finish()), Refusal::WouldBlock);
    assert_eq!(client.next_notice().finish().unwrap(), Notice::Jeopardy);

    assert!(!guard.is_valid() && !client.is_valid());
    let (cached, release) = (client.lock(OTHER, EX).waiting(), dirty.release());
    assert_eq!(refusal(client.lock(LOCK, NL).nowait().finish()), Refusal::WouldBlock);
    let timed = client.lock(LOCK, NL).timeout(Duration::from_millis(20));
    assert_eq!(refusal(timed.finish()), Refusal::Timeout);
    assert!(flushes.is_empty());

    cluster.start();
    assert_eq!(client.next_notice().finish().unwrap(), Notice::Resumed);
    assert!(guard.is_valid());
    assert_eq!(cached.finish().unwrap().token(), token);
    flushes.next().1.succeed();
    release.finish().unwrap();
}

#[test]
fn a_session_that_the_server_has_forgotten_is_lost() {
    let mut cluster = Cluster::new();
    let client = Client::connect(cluster.config()).unwrap();
    let guard = take(&client, LOCK, EX);
    let waiter = client.lock(LOCK, EX).waiting();
    cluster.stop();
    cluster.state = TempDir::new().unwrap();
    cluster.start();
    assert!(matches!(waiter.finish(), Err(LockError::Session(Error::Lost))));
    assert!(!guard.is_valid());
}

#[test]
fn after_a_blind_recovery_claims_are_unverified_and_grants_suspect() {
    let mut cluster = Cluster::new();
    let primary = Client::connect(cluster.config().backup(Backup::Node(2))).unwrap();
    drop(take(&primary, LOCK, EX));
    primary.abandon().finish();
    cluster.stop();
    cluster.start();

    let backup = Client::connect(cluster.config().node(2)).unwrap();
    let heir = backup.claim(primary.session(), LOCK).finish().unwrap();
    assert!(heir.is_unverified());
    backup.give_up(primary.session()).finish().unwrap();
    while !matches!(backup.next_notice().finish().unwrap(), Notice::KnowledgeLost { .. }) {}
    let Err(LockError::Unrecovered(guard)) = backup.lock(OTHER, EX).finish() else {
        panic!("the grant was not suspect");
    };
    assert!(guard.is_suspect() && !guard.is_unrecovered());
}

#[test]
fn callers_go_on_while_the_number_of_shards_changes() {
    let mut cluster = Cluster::new();
    let config = cluster.config().lease(Duration::from_secs(60));
    let connect = || Client::builder(config.clone()).on_flush(|_| Ok(())).connect().unwrap();
    let (clients, is_over) = ([(); 2].map(|()| connect()), AtomicBool::new(false));
    let kept = Vec::from_iter((100..200_u64).map(|lock| take(&clients[0], lock, EX).token()));
    let (counts, owners) =
        ([const { AtomicU64::new(0) }; 4], [const { AtomicBool::new(false) }; 8]);
    thread::scope(|scope| {
        for (client, count) in clients.iter().cycle().zip(&counts) {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    let lock = fastrand::usize(..owners.len());
                    let _guard = client.lock(lock as u64, EX).timeout(PATIENCE).wait().unwrap();
                    assert!(!owners[lock].swap(true, SeqCst));
                    count.fetch_add(1, SeqCst);
                    owners[lock].store(false, SeqCst);
                }
            });
        }
        for shards in [5, 1, 3] {
            cluster.stop();
            cluster.start_with(shards);
            counts.iter().for_each(|count| count.store(0, SeqCst));
            heirlock_harness::wait_until("all go on", || {
                counts.iter().all(|it| it.load(SeqCst) > 50)
            });
        }
        is_over.store(true, SeqCst);
    });
    assert!((100..200_u64).map(|lock| take(&clients[0], lock, EX).token()).eq(kept));
    clients.iter().for_each(|client| client.close().finish().unwrap());
}
