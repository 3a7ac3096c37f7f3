//! Both ends of the handshake, and the key file. Without the key, nobody is believed.
//!
//! The first byte is the size of the pieces in which the rest arrives.
#![no_main]

use std::sync::LazyLock;

use heirlock::Keys;
use heirlock::internals::auth::{Key, KeyRing, Nonces, Scope};
use heirlock::internals::dispatch::{Admitted, Handshakes};
use heirlock::internals::model::Time;
use heirlock::internals::transport::{Outbox, PeerId};
use heirlock::internals::wire::{Greeting, Heard, Hello, Message, Role, Route, split_frame};

const PEER: PeerId = PeerId(0);
const HELLO: Hello = Hello::new(Route::Control, Role::Operator);

/// From the example in `docs/protocol.md`, whose recorded exchange is a seed.
static KEYS: LazyLock<KeyRing> = LazyLock::new(|| {
    let secret: String = (0..32).map(|byte| format!("{byte:02x}")).collect();
    KeyRing::of(&format!("heirlock1:cluster:d70a8c46002ea728:{secret}").parse().unwrap())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [piece, bytes @ ..] = input else { return };
    let piece = usize::from(*piece) + 1;
    if let Some(Admitted { hello, received, .. }) = visit(None, bytes, piece) {
        let (frame, body) = split_frame(&mut &received[..]).expect("it opens with a frame");
        assert_eq!(Hello::decode(frame, body), Ok(hello));
    }
    assert!(visit(Some(KEYS.clone()), bytes, piece).is_none(), "admitted without the key");
    greet(None, bytes);
    assert!(!greet(Some(KEYS.clone()), bytes), "trusted without the key");
    tamper(bytes);
    read_keys(bytes);
});

fn one_handshake(keys: Option<KeyRing>) -> (Handshakes, Outbox) {
    let (mut handshakes, mut out) = (Handshakes::new(keys, Nonces::Random), Outbox::default());
    out.reset(PEER);
    handshakes.start(PEER, None, Time(0), &mut out);
    (handshakes, out)
}

/// Plays a client's bytes to a server.
fn visit(keys: Option<KeyRing>, bytes: &[u8], piece: usize) -> Option<Admitted> {
    let (mut handshakes, mut out) = one_handshake(keys);
    let admitted = bytes
        .chunks(piece)
        .find_map(|piece| handshakes.has(PEER).then(|| handshakes.hear(PEER, piece, &mut out))?);
    if handshakes.has(PEER) {
        handshakes.handle_time(handshakes.deadline(), &mut out);
    }
    assert_eq!((handshakes.stats().open, handshakes.deadline()), (0, Time::NEVER));
    assert_eq!(out.is_closing(PEER), admitted.is_none());
    admitted
}

/// Plays a server's bytes to a client, and says whether it comes to trust them.
fn greet(keys: Option<KeyRing>, bytes: &[u8]) -> bool {
    let mut greeting = Greeting::open(HELLO, keys, &mut Nonces::Random, &mut Vec::new());
    hear(&mut greeting, bytes, &mut Vec::new())
}

fn hear(greeting: &mut Greeting, mut bytes: &[u8], output: &mut Vec<u8>) -> bool {
    while let Some((frame, body)) = split_frame(&mut bytes) {
        match greeting.hear(frame, body, output) {
            Ok(Heard::Step) => {}
            Ok(Heard::Answer) => return true,
            Ok(Heard::Unproven(_)) | Err(_) => break,
        }
    }
    matches!(greeting, Greeting::Trusting)
}

/// Flips the bits of `mask` in an exchange between two who do have the key.
fn tamper(mask: &[u8]) {
    let mut flips = mask.iter();
    let mut carry = |sent: &mut Vec<u8>| -> Vec<u8> {
        sent.drain(..).map(|byte| byte ^ flips.next().unwrap_or(&0)).collect()
    };
    let (mut handshakes, mut out) = one_handshake(Some(KEYS.clone()));
    let (mut sent, mut admitted, mut is_trusted) = (Vec::new(), None, false);
    let mut greeting = Greeting::open(HELLO, Some(KEYS.clone()), &mut Nonces::Random, &mut sent);
    for _ in 0..2 {
        if handshakes.has(PEER) {
            admitted = handshakes.hear(PEER, &carry(&mut sent), &mut out).map(|it| it.hello);
            is_trusted = hear(&mut greeting, &carry(out.unsent(PEER)), &mut sent);
        }
    }
    assert!(admitted.is_none_or(|hello| hello == HELLO), "admitted as someone else");
    assert!(admitted.is_some() || !is_trusted, "trusted a server that proved nothing");
    assert!(is_trusted || mask.iter().any(|&flip| flip != 0), "an honest exchange failed");
}

fn read_keys(bytes: &[u8]) {
    let Ok(keys) = String::from_utf8_lossy(bytes).parse::<Keys>() else { return };
    for scope in [Scope::Cluster, Scope::Node(1), Scope::Temporary, Scope::Operator, Scope::Volume]
    {
        let lines = |keys: &Keys| scope.keys(keys).iter().map(Key::reveal).collect::<Vec<_>>();
        if scope.check(&keys).is_ok() {
            assert_eq!(lines(&lines(&keys).join("\n").parse().unwrap()), lines(&keys));
        }
    }
}
