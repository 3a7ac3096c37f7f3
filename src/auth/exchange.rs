//! The mutual challenge and response, as bytes that any protocol can carry.
//!
//! ```text
//! caller                                       listener
//!   opening, which says who it wants to be  ->
//!                                           <-  challenge: nonce, the ids of its keys
//!   a TLS handshake, if the challenge asks  <->
//!   proof: id, nonce, MAC                   ->
//!                                           <-  counterproof: MAC
//! ```
//!
//! Both MACs cover all that went before, so neither fits another connection or another role. Inside
//! TLS they cover its binding too, so whoever stands between two sessions can pass neither on.

use hmac::{Hmac, Mac};
use sha2::{Digest as _, Sha256};

use super::key::{Digest, KeyId, random};
use super::{Binding, Encryption, Key, KeyRing, Scope};
use crate::model::SpaceName;

const NONCE_BYTES: usize = size_of::<Nonce>();
/// As long as each other, so that the rest of the transcript starts at one place.
const CALLER: &[u8] = b"heirlock client";
const LISTENER: &[u8] = b"heirlock server";
/// Stands before either, with the binding.
const SEALED: &[u8] = b"heirlock sealed";
/// Among a challenge's ids, it offers TLS. A caller that knows none takes it for a key's.
const ENCRYPTS: KeyId = *b"TLSv1.3\0";

pub type Nonce = [u8; 32];

/// Where a state machine gets its nonces.
#[derive(Debug, Default)]
pub enum Nonces {
    /// From the kernel each time, so that not even a fork or a restored snapshot repeats one.
    #[default]
    Random,
    /// Predictable, so that a simulated run repeats from its seed. Never for a real peer.
    Seeded(u64),
}

impl Nonces {
    pub fn draw(&mut self) -> Nonce {
        let Self::Seeded(state) = self else { return random() };
        *state = state.wrapping_add(1);
        Sha256::digest(state.to_le_bytes()).into()
    }
}

/// Why two peers do not trust each other, as the caller would put it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    /// The listener has challenged a caller without keys.
    #[error("it asks for a key; name one with --key-file")]
    KeyNeeded,
    /// The listener has not challenged a caller with keys.
    #[error("it has no key, so it could be anyone; start it with --key-file, or give none here")]
    Unguarded,
    /// None of the listener's cluster keys is behind one of the caller's.
    #[error("it takes no {0} key that is here; {remedy}", remedy = remedy_for(*.0, *.1))]
    NoSharedKey(Scope, SpaceName),
    #[error("it cannot prove that it has the key; check the address")]
    Impostor,
    /// The caller requires encryption.
    #[error("it does not encrypt; upgrade it, or start it without --plaintext")]
    Unencrypted,
}

fn remedy_for(scope: Scope, space: SpaceName) -> String {
    match scope {
        Scope::Cluster => "give every server the same --key-file".into(),
        _ => format!("derive one from its cluster key with {}", scope.remedy(space)),
    }
}

/// The listener's side, between the challenge and the proof.
pub struct Challenge {
    keys: Vec<Key>,
    opening: Vec<u8>,
    bytes: Vec<u8>,
}

impl Challenge {
    /// A challenge to a caller whose `opening` takes a key for `scope`. It offers TLS unless the
    /// ring has that off.
    pub fn new(keys: &KeyRing, scope: Scope, opening: &[u8], nonce: Nonce) -> Self {
        let offer = (keys.encryption != Encryption::Off).then_some(ENCRYPTS);
        let keys = keys.for_scope(scope);
        let ids = keys.iter().map(|key| key.id).chain(offer);
        let bytes = nonce.into_iter().chain(ids.flatten()).collect();
        Self { keys, opening: opening.into(), bytes }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The counterproof, if the proof is right. `binding` is that of the tunnel that it came in.
    pub fn check(&self, proof: &[u8], binding: Option<Binding>) -> Option<Digest> {
        let (offer, mac) = proof.split_at_checked(size_of::<KeyId>() + NONCE_BYTES)?;
        let key = self.keys.iter().find(|key| offer.starts_with(&key.id))?;
        let mac_of = |side| transcript(key, binding, side, &self.opening, &self.bytes, offer);
        mac_of(CALLER).verify_slice(mac).ok()?;
        Some(mac_of(LISTENER).finalize().into_bytes().into())
    }
}

/// The caller's side, between the challenge and the proof.
pub struct Response {
    key: Key,
    opening: Vec<u8>,
    challenge: Vec<u8>,
    nonce: Nonce,
    /// Whether a TLS handshake comes first.
    pub encrypts: bool,
}

impl Response {
    pub fn to(
        keys: &KeyRing,
        scope: Scope,
        opening: &[u8],
        challenge: &[u8],
        nonce: Nonce,
    ) -> Result<Self, Denial> {
        let (ids, _) = challenge.get(NONCE_BYTES..).unwrap_or_default().as_chunks();
        let key = keys.for_scope(scope).into_iter().find(|key| ids.contains(&key.id));
        let key = key.ok_or(Denial::NoSharedKey(scope, keys.space))?;
        let encrypts = keys.encryption != Encryption::Off && ids.contains(&ENCRYPTS);
        if keys.encryption == Encryption::Required && !encrypts {
            return Err(Denial::Unencrypted);
        }
        Ok(Self { key, opening: opening.into(), challenge: challenge.into(), nonce, encrypts })
    }

    /// `binding` is that of the tunnel that the proof goes in.
    pub fn prove(&self, binding: Option<Binding>) -> (Vec<u8>, Expectation) {
        let Self { key, opening, challenge, nonce, .. } = self;
        let offer = [&key.id[..], nonce].concat();
        let mac_of = |side| transcript(key, binding, side, opening, challenge, &offer);
        let proof = [&offer[..], &mac_of(CALLER).finalize().into_bytes()].concat();
        (proof, Expectation(mac_of(LISTENER)))
    }
}

/// The caller's side, between the proof and the counterproof.
pub struct Expectation(Hmac<Sha256>);

impl Expectation {
    pub fn check(&self, counterproof: &[u8]) -> Result<(), Denial> {
        self.0.clone().verify_slice(counterproof).map_err(|_| Denial::Impostor)
    }
}

fn transcript(
    key: &Key,
    binding: Option<Binding>,
    side: &[u8],
    opening: &[u8],
    challenge: &[u8],
    offer: &[u8],
) -> Hmac<Sha256> {
    let sealed = binding.map(|it| [SEALED, &it].concat()).unwrap_or_default();
    key.mac(&[&sealed, side, &(opening.len() as u32).to_le_bytes(), opening, challenge, offer])
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: Scope = Scope::Node(1);

    fn ring(keys: &[&Key], scope: Scope) -> KeyRing {
        KeyRing::new(keys.iter().map(|key| key.for_scope(scope).unwrap()).collect())
    }

    fn exchange(listener: &KeyRing, caller: &KeyRing) -> (Challenge, Vec<u8>, Expectation) {
        let challenge = Challenge::new(listener, NODE, b"opening", random());
        let (proof, expected) = Response::to(caller, NODE, b"opening", challenge.bytes(), random())
            .unwrap()
            .prove(None);
        (challenge, proof, expected)
    }

    #[test]
    fn any_one_shared_key_will_do() {
        let [old, shared, new] = [(); 3].map(|()| Key::generate());
        let (challenge, proof, expected) =
            exchange(&ring(&[&old, &shared], Scope::Cluster), &ring(&[&new, &shared], NODE));
        assert_eq!(expected.check(&challenge.check(&proof, None).unwrap()), Ok(()));
    }

    #[test]
    fn a_recording_is_useless_in_either_direction() {
        let keys = ring(&[&Key::generate()], Scope::Cluster);
        let (challenge, proof, _) = exchange(&keys, &keys);
        assert_eq!(Challenge::new(&keys, NODE, b"opening", random()).check(&proof, None), None);

        let counterproof = challenge.check(&proof, None).unwrap();
        let again = || {
            Response::to(&keys, NODE, b"opening", challenge.bytes(), random()).unwrap().prove(None)
        };
        assert_eq!(again().1.check(&counterproof), Err(Denial::Impostor));
        let (own, expected) = again();
        assert_eq!(expected.check(&own[own.len() - 32..]), Err(Denial::Impostor), "reflected");
    }

    #[test]
    fn a_proof_is_good_only_whole_and_for_its_own_opening_and_scope() {
        let keys = ring(&[&Key::generate()], Scope::Cluster);
        let (challenge, proof, _) = exchange(&keys, &keys);
        for index in 0..proof.len() {
            let mut bent = proof.clone();
            bent[index] ^= 1;
            assert_eq!(
                (challenge.check(&bent, None), challenge.check(&proof[..index], None)),
                (None, None)
            );
        }
        for (scope, opening) in [(NODE, b"another"), (Scope::Node(2), b"opening")] {
            let (proof, _) = Response::to(&keys, scope, opening, challenge.bytes(), random())
                .unwrap()
                .prove(None);
            assert_eq!(challenge.check(&proof, None), None);
        }
    }

    #[test]
    fn a_proof_is_good_only_in_its_own_tunnel_and_with_the_offer_of_one() {
        let keys = ring(&[&Key::generate()], Scope::Cluster);
        let challenge = Challenge::new(&keys, NODE, b"opening", random());
        let respond = |bytes| Response::to(&keys, NODE, b"opening", bytes, random()).unwrap();
        let bindings = [None, Some([1; 32]), Some([2; 32])];
        for (made, heard) in bindings.into_iter().flat_map(|it| bindings.map(|other| (it, other))) {
            let (proof, _) = respond(challenge.bytes()).prove(made);
            assert_eq!(challenge.check(&proof, heard).is_some(), made == heard);
        }
        let stripped = respond(challenge.bytes().strip_suffix(&ENCRYPTS).unwrap());
        assert!(respond(challenge.bytes()).encrypts && !stripped.encrypts);
        assert_eq!(challenge.check(&stripped.prove(None).0, None), None);
    }

    /// The page's values come from another implementation of HMAC.
    #[test]
    fn the_example_on_the_page_holds() {
        let page = include_str!("../../docs/protocol.md");
        let (_, example) = page.split_once("```keys\n").unwrap();
        let text = |name| example.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        let bytes = |name| hex::decode(text(name)).unwrap();
        let keys = KeyRing::of(&text("cluster key").parse().unwrap()).with(Encryption::Off);
        let key = keys.for_scope(Scope::Operator).remove(0);
        assert_eq!(key.reveal(), text("operator key"));

        let challenge = Challenge::new(&keys, Scope::Operator, &bytes("hello"), [1; 32]);
        assert_eq!(challenge.bytes(), bytes("challenge"));
        let (proof, _) =
            Response::to(&keys, Scope::Operator, &bytes("hello"), challenge.bytes(), [2; 32])
                .unwrap()
                .prove(None);
        assert_eq!(proof, bytes("proof"));
        assert_eq!(challenge.check(&proof, None).unwrap()[..], bytes("counterproof"));
    }
}
