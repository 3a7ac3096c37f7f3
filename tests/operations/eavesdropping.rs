//! What overhearing a handshake in the clear is worth.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use heirlock::internals::auth::{KeyRing, Nonces};
use heirlock::internals::wire::{
    Fault, Greeting, Heard, Hello, Message, Opcode, Rejection, Role, Route, Welcome, split_frame,
};
use heirlock::{Backup, Client, Config, Encryption, Keys, Mode, Token};
use heirlock_harness::{Keyring, LONG_LEASE, Raw, Server, eventually};
use rustix::process::Signal;

use crate::raw_session::{Receive, encode};

type Tape = Arc<Mutex<Vec<u8>>>;

/// A relay to `server`, and what has passed through: each connection's way there, then back.
fn wiretap(server: &Server) -> (String, Arc<Mutex<Vec<Tape>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, target) = (listener.local_addr().unwrap().to_string(), server.listeners.tcp);
    let tapes = Arc::<Mutex<Vec<Tape>>>::default();
    let shelf = tapes.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(target) else { return };
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                let (tape, mut chunk) = (Tape::default(), [0; 4096]);
                shelf.lock().unwrap().push(tape.clone());
                thread::spawn(move || {
                    while let Ok(count @ 1..) = from.read(&mut chunk) {
                        tape.lock().unwrap().extend(&chunk[..count]);
                        let _ = to.write_all(&chunk[..count]);
                    }
                });
            }
        }
    });
    (url, tapes)
}

fn keys(ring: &Keyring, flags: &str) -> Keys {
    ring.derive("derived", flags);
    ring.read("derived").parse().unwrap()
}

/// Gets through the challenge as `hello` asks, with keys that are good for that.
fn enter(server: &Server, keys: &Keys, hello: Hello) -> Raw {
    let (mut raw, mut output) = (Raw::connect(server), Vec::new());
    let mut greeting = Greeting::open(
        hello,
        Some(KeyRing::of(keys).with(Encryption::Off)),
        &mut Nonces::Random,
        &mut output,
    );
    for _ in ["challenge", "counterproof"] {
        let bytes = raw.send(&std::mem::take(&mut output)).next_frame();
        let (frame, body) = split_frame(&mut &bytes[..]).unwrap();
        assert_eq!(greeting.hear(frame, body, &mut output), Ok(Heard::Step));
    }
    raw
}

#[test]
fn a_recording_has_no_key_and_opens_nothing() {
    let ring = Keyring::new();
    let server = Server::start(&ring.flag("cluster"));
    let (url, tapes) = wiretap(&server);
    let config = Config::new(url).node(1).lease(LONG_LEASE).keys(keys(&ring, "--node 1"));
    let victim = Client::connect(config.encryption(Encryption::Off)).unwrap();
    let guard = victim.lock("data", Mode::Exclusive).wait().unwrap();
    let tapes: Vec<_> = tapes.lock().unwrap().iter().map(|it| it.lock().unwrap().clone()).collect();
    assert_eq!(tapes.len(), 6);

    for secret in ["cluster", "derived"]
        .map(|name| ring.read(name).trim().rsplit(':').next().unwrap().to_owned())
    {
        let found = |tape| {
            hex::encode(tape).contains(&secret) || String::from_utf8_lossy(tape).contains(&secret)
        };
        assert!(!tapes.iter().any(|tape| found(&tape[..])));
    }
    for tape in tapes.iter().step_by(2) {
        let mut raw = Raw::connect(&server);
        assert_eq!(raw.send(tape).next_frame()[0], Opcode::Challenge as u8);
        raw.expect_fault(Fault::Denied).expect_end();
    }

    // The session's own key does cross the wire, but a neighbour can do nothing with it.
    let (frame, body) = split_frame(&mut &tapes[2][..]).unwrap();
    let Role::Attach { session, key, cluster, epoch, .. } =
        Hello::decode(frame, body).unwrap().role
    else {
        panic!("the second connection is to a shard")
    };
    let neighbour = keys(&ring, "--node 2 --temporary");
    for (route, node) in
        [Route::Control, Route::Shard(0)].into_iter().flat_map(|it| [(it, 2), (it, u32::MAX)])
    {
        let role = Role::Attach { session, node, key, cluster, epoch, seen: Token::new(0) };
        enter(&server, &neighbour, Hello::new(route, role)).expect_fault(Fault::UnknownSession);
    }
    for node in [0, 2] {
        let role =
            Role::Join { node, key, backup: Backup::None, lease: LONG_LEASE, recall_timeout: None };
        let welcome: Welcome =
            enter(&server, &neighbour, Hello::new(Route::Control, role)).receive();
        assert_ne!(welcome.session, session);
    }
    assert!(guard.is_valid());
}

#[test]
fn an_impostor_cannot_talk_a_client_out_of_its_session() {
    let ring = Keyring::new();
    let mut server = Server::start(&ring.flag("cluster"));
    let mut holder = server.shell(&ring.flag("cluster"));
    holder.acquire("data", "ex");
    server.process.end_with(Signal::KILL);

    let impostor =
        eventually(|| TcpListener::bind(server.listeners.tcp).map_err(|it| it.to_string()));
    for fault in [Fault::UnknownSession, Fault::Denied, Fault::Malformed, Fault::UnknownSession] {
        let mut client = impostor.accept().unwrap().0;
        let _ = client.write_all(&encode(Rejection::from(fault)));
        let _ = client.read_to_end(&mut Vec::new());
    }
    drop(impostor);
    server.restart(&ring.flag("cluster"));
    holder.release("data");
}
