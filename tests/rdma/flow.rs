//! Credits under bursts, and resources under churn.

use std::time::{Duration, Instant};

use heirlock::{Config, Connection, Event, Mode, Release};
use heirlock_harness::{Binary, LONG_LEASE, Listeners, Server, eventually, patience, wait_until};

use crate::rig;

fn connect(server: &Server) -> Connection {
    Connection::connect(Config::new(&server.url).lease(LONG_LEASE).connect_timeout(patience()))
        .unwrap()
}

/// Polls every connection until `handle` has said yes to `count` events.
fn drive(
    connections: &mut [Connection],
    mut count: u64,
    mut handle: impl FnMut(&mut Connection, Event) -> bool,
) {
    let give_up_at = Instant::now() + patience();
    while count > 0 {
        assert!(Instant::now() < give_up_at, "{count} events never came");
        for connection in &mut *connections {
            connection.poll(Some(Duration::from_millis(1))).unwrap();
            while let Some(event) = connection.next_event() {
                count -= u64::from(handle(connection, event));
            }
        }
    }
}

#[test]
fn bursts_far_beyond_the_credits_find_every_receiver_ready() {
    // More than a client reads ahead, and than a server sends ahead, so both ends must pause.
    const LOCKS: u64 = 60_000;
    let server = rig::server("--shards 1");
    let before = rig::receiver_not_ready();
    let mut both = [connect(&server), connect(&server)];
    (0..LOCKS).for_each(|lock| both[0].acquire(lock.into(), Mode::Exclusive).unwrap());
    let held = || server.rows("status")[0]["locks"].as_u64().unwrap();
    // It takes no event, until the server has granted all that it will without being read.
    let mut granted = 0;
    eventually(|| {
        let until = Instant::now() + Duration::from_millis(300);
        while Instant::now() < until {
            both[0].poll(Some(Duration::ZERO)).unwrap();
        }
        let earlier = std::mem::replace(&mut granted, held());
        (granted == earlier && granted > LOCKS / 2)
            .then_some(())
            .ok_or(format!("{granted} granted"))
    });
    assert!(granted < LOCKS, "the server did not pause");
    drive(&mut both, LOCKS, |_, event| matches!(event, Event::Granted { .. }));

    // Now recalls and grants come unasked, while requests and releases go the other way.
    (0..LOCKS).for_each(|lock| both[1].acquire(lock.into(), Mode::Exclusive).unwrap());
    drive(&mut both, LOCKS, |connection, event| match event {
        Event::Recall { lock, .. } => {
            connection.release(lock, Release::new()).map(|()| false).unwrap()
        }
        event => matches!(event, Event::Granted { .. }),
    });
    assert_eq!(held(), LOCKS);
    assert_eq!(rig::receiver_not_ready(), before);
}

#[test]
fn more_connections_than_one_region_serves_all_find_their_buffers() {
    const LOCKS_EACH: u64 = 500;
    let server = rig::server("--shards 1");
    let before = rig::receiver_not_ready();
    let mut connections: Vec<_> = (0..20).map(|_| connect(&server)).collect();
    // A stopped server posts nothing, so whatever it has promised must be there already.
    server.process.signal(rustix::process::Signal::STOP);
    for (client, connection) in (0..).zip(&mut connections) {
        (0..LOCKS_EACH)
            .for_each(|lock| connection.acquire((client, lock).into(), Mode::Exclusive).unwrap());
        connection.flush();
    }
    server.process.signal(rustix::process::Signal::CONT);
    drive(&mut connections, 20 * LOCKS_EACH, |_, event| matches!(event, Event::Granted { .. }));
    assert_eq!(rig::receiver_not_ready(), before);
}

#[test]
fn hundreds_of_connects_and_disconnects_leak_nothing() {
    // Otherwise each queue pair is kept for a second, and the pools grow to hold them all.
    let binary = Binary::built().under("env HEIRLOCK_RDMA_LIMITS=no-last-wqe");
    let server = Server::start_with(&binary, Listeners::fresh(), "");
    let visit = |closes: bool| {
        let mut connection = [connect(&server)];
        connection[0].acquire(1.into(), Mode::Null).unwrap();
        drive(&mut connection, 1, |_, event| matches!(event, Event::Granted { .. }));
        if closes {
            connection[0].close().unwrap();
            drive(&mut connection, 1, |_, event| matches!(event, Event::Closed));
        }
    };
    // The libraries keep what they open at first use.
    let config = heirlock::server::ServerConfig::new().rdma_listen("0.0.0.0:0").insecure(true);
    drop(heirlock::server::Server::start(config).unwrap());
    let count = || (rig::resources(server.process.id()), rig::resources(std::process::id()).1);
    let idle = count().0.0;
    visit(true);
    let is_idle = || ["qp", "cm_id"].map(|it| count().0.0[0][0][it] == idle[0][0][it]) == [true; 2];
    wait_until("the first visit's connections to go", is_idle);
    let before = count();
    // Three connections each.
    (0..100).for_each(|round| visit(round % 2 == 0));
    eventually(|| match count() {
        after if after == before => Ok(()),
        after => Err(format!("{after:?}, not {before:?}")),
    });
}
