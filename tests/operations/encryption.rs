//! What someone on the path can do to a client and an operator, and the flags that choose.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use heirlock::internals::auth::Tunnel;
use heirlock::{Client, Config, Encryption, Error, LockId, Mode};
use heirlock_harness::proxy::{Edit, Meddling, Proxy, Way};
use heirlock_harness::{Keyring, LONG_LEASE, Listeners, Raw, Server, fits};
use serde_json::json;
use tempfile::TempDir;

const NAME: &str = "the-payroll";

/// A server whose clients go through a proxy, and the flag for its key.
fn behind_proxy(ring: &Keyring, flags: &str) -> (Server, Proxy, String) {
    let key = ring.flag("cluster");
    let mut server = Server::start(&format!("{key} {flags}"));
    let proxy = Proxy::to(server.listeners.tcp);
    server.url = proxy.address.to_string();
    (server, proxy, key)
}

fn has_seen_the_lock(proxy: &Proxy) -> bool {
    proxy.has_seen(NAME) || proxy.has_seen(LockId::named(NAME).get().to_le_bytes())
}

fn every_meddling() -> impl Iterator<Item = Meddling> {
    Meddling::every(0..4).chain([Meddling(Way::There, 0, Edit::StripOffer)])
}

#[test]
fn a_proxy_learns_no_lock_of_a_client_and_only_breaks_connections() {
    let ring = Keyring::new();
    let (server, proxy, key) = behind_proxy(&ring, "--shards 1");
    let mut shell = server.shell(&format!("--node 1 {key}"));
    let token = shell.acquire(NAME, "ex")["token"].clone();
    for meddling in every_meddling() {
        proxy.meddle(meddling);
        proxy.await_break();
        shell.acquire("other", "ex");
        shell.release("other");
    }
    let holders = json!([{"holders": [{"node": 1, "token": token}]}]);
    server.await_rows(&format!("locks {NAME} {key}"), holders);
    assert!(!has_seen_the_lock(&proxy));
}

#[test]
fn a_record_that_goes_missing_is_noticed_and_made_up_for() {
    let ring = Keyring::new();
    let (server, proxy, _) = behind_proxy(&ring, "--shards 1");
    let config = Config::new(&server.url).lease(LONG_LEASE);
    let client = Client::connect(config.keys(ring.read("cluster").parse().unwrap())).unwrap();
    let lock = |id| client.lock(LockId::new(id), Mode::Exclusive).wait().unwrap();
    let first = lock(1);
    proxy.meddle_with_next(Way::There, Edit::Swallow);
    thread::scope(|scope| {
        scope.spawn(|| drop(lock(2)));
        proxy.await_meddling();
        drop(lock(3));
    });
    proxy.await_break();
    assert!(first.is_valid());
}

#[test]
fn a_proxy_learns_no_lock_of_an_operator_and_changes_no_answer() {
    let ring = Keyring::new();
    let (server, proxy, key) = behind_proxy(&ring, "--shards 1");
    let config = Config::new(server.listeners.tcp.to_string()).node(1).lease(LONG_LEASE);
    let client = Client::connect(config.keys(ring.read("cluster").parse().unwrap())).unwrap();
    let _guard = client.lock(NAME, Mode::Exclusive).wait().unwrap();
    let (words, truth) =
        (format!("locks {NAME} --json {key}"), json!([{"holders": [{"node": 1}]}]));
    for meddling in every_meddling() {
        proxy.meddle(meddling);
        let outcome = server.run(&words);
        proxy.await_break();
        // A copy that comes after the last word is never looked at.
        if !(matches!(meddling.2, Edit::Replay) && fits(&outcome.rows(), &truth)) {
            assert!(outcome.fails(1, "").lines.is_empty());
        }
    }
    assert!(fits(&server.run(&words).succeeds().rows(), &truth));
    assert!(!has_seen_the_lock(&proxy));
}

#[test]
fn a_recorded_order_is_not_carried_out_again() {
    let ring = Keyring::new();
    let (server, proxy, key) = behind_proxy(&ring, "");
    let node = format!("--node 1 {key}");
    server.shell(&node).kill();
    server.run(&format!("evict 1 --fenced {key}")).succeeds();
    let (tapes, mut shell) = (proxy.tapes(Way::There), server.shell(&node));
    // A connection that was killed in its handshake is left waiting, so each is ended.
    for tape in tapes {
        let mut raw = Raw::connect(&server);
        raw.send(&tape).stream.shutdown(std::net::Shutdown::Write).unwrap();
        let _ = raw.stream.read_to_end(&mut Vec::new());
    }
    server.process.await_log("did not prove its key", 1);
    shell.acquire(NAME, "ex");
}

/// It can have a TLS session with each end, since neither has a certificate.
#[test]
fn one_who_ends_tls_on_both_sides_cannot_pass_the_proof_on() {
    /// Shakes hands, and goes on until it has heard a whole proof if one is due.
    fn hear(stream: &mut TcpStream, tunnel: &mut Tunnel, count: usize) -> Vec<u8> {
        let mut heard = Vec::new();
        loop {
            let (mut wire, mut chunk) = (Vec::new(), [0; 4096]);
            tunnel.seal(&[], &mut wire);
            stream.write_all(&wire).unwrap();
            if tunnel.binding().is_some() && heard.len() >= count {
                return heard;
            }
            let count @ 1.. = stream.read(&mut chunk).unwrap() else { panic!("it has hung up") };
            tunnel.open(&chunk[..count], |it| heard.extend(it)).unwrap();
        }
    }
    let ring = Keyring::new();
    let mut server = Server::start(&ring.flag("cluster"));
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    server.url = listener.local_addr().unwrap().to_string();
    let mut far = Raw::connect(&server);
    let between = thread::spawn(move || {
        let mut near = Raw { stream: listener.accept().unwrap().0 };
        let challenge = far.send(&near.next_frame()).next_frame();
        near.send(&challenge);
        let (mut as_server, mut as_client) = (Tunnel::accept(), Tunnel::dial());
        let proof = hear(&mut near.stream, &mut as_server, 1);
        hear(&mut far.stream, &mut as_client, 0);
        let (mut there, mut back) = (Vec::new(), Vec::new());
        as_client.seal(&proof, &mut there);
        as_server.seal(&hear(&mut far.send(&there).stream, &mut as_client, 1), &mut back);
        near.send(&back);
    });
    server.run(&format!("locks {}", ring.flag("cluster"))).fails(1, "the key is wrong");
    between.join().unwrap();
}

#[test]
fn plaintext_at_either_end_shows_the_locks() {
    let ring = Keyring::new();
    for (server_flags, client_flags) in [("--plaintext", ""), ("", "--plaintext")] {
        let (server, proxy, key) = behind_proxy(&ring, server_flags);
        server.shell(&format!("{key} {client_flags}")).acquire(NAME, "ex");
        assert!(proxy.has_seen(NAME) && proxy.has_seen(LockId::named(NAME).get().to_le_bytes()));
    }
}

#[test]
fn an_end_that_requires_encryption_turns_the_other_away() {
    let ring = Keyring::new();
    let key = ring.flag("cluster");
    let strict = format!("{key} --require-encryption");
    let server =
        Server::start_with(&heirlock_harness::Binary::built(), Listeners::with_unix(), &strict);
    let lax = Server::start(&format!("{key} --plaintext"));
    for command in ["shell", "status"] {
        server.run(&format!("{command} {key} --plaintext")).fails(1, "requires encryption");
        server.run(command).fails(1, "it asks for a key");
        lax.run(&format!("{command} {strict}")).fails(1, "it does not encrypt");
    }
    server.process.await_log("does not encrypt", 1);
    lax.process.await_log("it may require encryption, which --plaintext turns off", 1);
    server.shell(&strict).acquire(NAME, "ex");

    let config = Config::new(&lax.url).encryption(Encryption::Required);
    assert!(matches!(Client::connect(config.clone()), Err(Error::Config(_))));
    let keyed = config.keys(ring.read("cluster").parse().unwrap());
    assert!(matches!(Client::connect(keyed), Err(Error::Denied(_))));
}

#[test]
fn flags_that_cannot_be_met_are_bad_usage() {
    let (ring, directory) = (Keyring::new(), TempDir::new().unwrap());
    let both = format!("{} --require-encryption --plaintext", ring.flag("cluster"));
    for (flags, complaint) in [("--require-encryption", "takes a key"), (&both, "contradict")] {
        Server::attempt(Listeners::fresh(), directory.path(), flags).fails(2, complaint);
    }
    let keyless = Server::start("");
    for command in ["status", "evict 1 --ban", "space create blue", "shell"] {
        keyless.run(&format!("{command} --require-encryption")).fails(2, "takes a key");
    }
}

#[test]
fn batches_of_many_records_arrive_whole() {
    let ring = Keyring::new();
    for io in ["auto", "epoll"] {
        let server = Server::start(&format!("{} --io {io}", ring.flag("cluster")));
        let config = Config::new(&server.url).lease(LONG_LEASE);
        let client = Client::connect(config.keys(ring.read("cluster").parse().unwrap())).unwrap();
        let locks = (0..2000).map(|it| (LockId::new(it), Mode::Exclusive));
        let _guards = client.lock_all(locks).wait().unwrap();
        let rows = server.rows(&format!("locks {}", ring.flag("cluster")));
        assert_eq!(rows.as_array().unwrap().len(), 2000);
    }
}
