//! Both ends of the handshake, and the key file. Without the key, nobody is believed.
//!
//! The first byte is the size of the pieces in which the rest arrives.
#![no_main]

use std::sync::LazyLock;

use heirlock::internals::auth::{Key, KeyRing, Nonces, Scope, Tunnel};
use heirlock::internals::dispatch::{Admitted, Handshakes};
use heirlock::internals::model::Time;
use heirlock::internals::transport::{Outbox, PeerId};
use heirlock::internals::wire::{Greeting, Heard, Hello, Message, Role, Route, split_frame};
use heirlock::{Encryption, Keys};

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
    tamper(bytes, Encryption::Off);
    tamper(bytes, Encryption::Preferred);
    intrude(bytes, piece);
    read_keys(bytes);
});

fn one_handshake(keys: Option<KeyRing>) -> (Handshakes, Outbox) {
    let (mut handshakes, mut out) = (Handshakes::new(keys, Nonces::Random), Outbox::default());
    out.reset(PEER);
    handshakes.start(PEER, None, Time(0), &mut out);
    (handshakes, out)
}

fn turn(handshakes: &mut Handshakes, bytes: &[u8], out: &mut Outbox) -> Option<Admitted> {
    let admitted = handshakes.has(PEER).then(|| handshakes.hear(PEER, bytes, out))?;
    handshakes.handle_time(Time(0), out);
    admitted
}

fn sent(out: &mut Outbox) -> Vec<u8> {
    let mut wire = Vec::new();
    out.take_unsent(PEER, &mut wire);
    wire
}

/// Plays a client's bytes to a server.
fn visit(keys: Option<KeyRing>, bytes: &[u8], piece: usize) -> Option<Admitted> {
    let (mut handshakes, mut out) = one_handshake(keys);
    let admitted = bytes.chunks(piece).find_map(|piece| turn(&mut handshakes, piece, &mut out));
    while handshakes.has(PEER) {
        handshakes.handle_time(handshakes.deadline(), &mut out);
    }
    assert_eq!((handshakes.stats().open, handshakes.deadline()), (0, Time::NEVER));
    assert_eq!(out.is_closing(PEER), admitted.is_none());
    admitted
}

/// Plays a server's bytes to a client, and says whether it comes to trust them.
fn greet(keys: Option<KeyRing>, bytes: &[u8]) -> bool {
    Caller::open(keys).hear(bytes)
}

struct Caller {
    greeting: Greeting,
    tunnel: Option<Box<Tunnel>>,
    output: Vec<u8>,
}

impl Caller {
    fn open(keys: Option<KeyRing>) -> Self {
        let mut output = Vec::new();
        let greeting = Greeting::open(HELLO, keys, &mut Nonces::Random, &mut output);
        Self { greeting, tunnel: None, output }
    }

    /// Says whether it trusts the server.
    fn hear(&mut self, wire: &[u8]) -> bool {
        let mut plain = Vec::new();
        match &mut self.tunnel {
            Some(tunnel) => _ = tunnel.open(wire, |it| plain.extend(it)),
            None => plain.extend(wire),
        }
        let mut bytes = &plain[..];
        while !self.greeting.is_securing()
            && let Some((frame, body)) = split_frame(&mut bytes)
        {
            match self.greeting.hear(frame, body, &mut self.output) {
                Ok(Heard::Step) => {}
                Ok(Heard::Answer) => return true,
                Ok(Heard::Unproven(_)) | Err(_) => break,
            }
        }
        if self.greeting.is_securing() {
            self.tunnel = self.greeting.secure(bytes, &mut self.output).ok().flatten();
        }
        matches!(self.greeting, Greeting::Trusting)
    }
}

/// Flips the bits of `mask` in an exchange between two who do have the key.
fn tamper(mask: &[u8], encryption: Encryption) {
    let mut flips = mask.iter();
    let mut carry = |sent: Vec<u8>| -> Vec<u8> {
        sent.into_iter().map(|byte| byte ^ flips.next().unwrap_or(&0)).collect()
    };
    let (mut handshakes, mut out) = one_handshake(Some(KEYS.clone()));
    let mut caller = Caller::open(Some(KEYS.clone().with(encryption)));
    let (mut admitted, mut is_trusted) = (None, false);
    for _ in 0..3 {
        if handshakes.has(PEER) {
            let wire = carry(std::mem::take(&mut caller.output));
            admitted = turn(&mut handshakes, &wire, &mut out).map(|it| it.hello);
            is_trusted = caller.hear(&carry(sent(&mut out)));
        }
    }
    assert!(admitted.is_none_or(|hello| hello == HELLO), "admitted as someone else");
    assert!(admitted.is_some() || !is_trusted, "trusted a server that proved nothing");
    assert!(is_trusted || mask.iter().any(|&flip| flip != 0), "an honest exchange failed");
    let is_sealed = out.take_tunnel(PEER).is_some();
    assert!(
        admitted.is_none() || is_sealed == (encryption != Encryption::Off),
        "talked out of TLS"
    );
}

/// Plays bytes to each end where its TLS handshake is due, and to a server inside TLS.
fn intrude(bytes: &[u8], piece: usize) {
    let mut caller = Caller::open(Some(KEYS.clone()));
    let hello = caller.output.clone();
    assert!(visit(Some(KEYS.clone()), &[&hello, bytes].concat(), piece).is_none());

    let (mut handshakes, mut out) = one_handshake(Some(KEYS.clone()));
    turn(&mut handshakes, &hello, &mut out);
    caller.hear(&sent(&mut out));
    assert!(!bytes.chunks(piece).any(|piece| caller.hear(piece)), "trusted without the key");

    let mut tunnel = Tunnel::dial();
    for plain in [&[], bytes] {
        let mut wire = Vec::new();
        tunnel.seal(plain, &mut wire);
        assert!(turn(&mut handshakes, &wire, &mut out).is_none(), "admitted without the key");
        tunnel.open(&sent(&mut out), |_| {}).expect("the server's own records are sound");
    }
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
