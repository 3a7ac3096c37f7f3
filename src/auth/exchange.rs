//! The mutual challenge and response, as bytes that any protocol can carry.
//!
//! ```text
//! caller                                       listener
//!   opening, which says who it wants to be  ->
//!                                           <-  challenge: nonce, the ids of its keys
//!   proof: id, nonce, MAC                   ->
//!                                           <-  counterproof: MAC
//! ```
//!
//! Both MACs cover all that went before, so neither fits another connection or another role.

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::key::{Digest, KeyId, random};
use super::{Key, Keys, Scope};

const NONCE_BYTES: usize = size_of::<Digest>();
/// As long as each other, so that the rest of the transcript starts at one place.
const CALLER: &[u8] = b"heirlock client";
const LISTENER: &[u8] = b"heirlock server";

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
    #[error("it takes no {0} key that is here; derive one from its cluster key with {remedy}", remedy = .0.remedy())]
    NoSharedKey(Scope),
    /// The counterproof is wrong.
    #[error("it cannot prove that it has the key; check the address")]
    Impostor,
}

/// The listener's side, between the challenge and the proof.
pub struct Challenge {
    keys: Vec<Key>,
    opening: Vec<u8>,
    bytes: Vec<u8>,
}

impl Challenge {
    /// A challenge to a caller whose `opening` takes a key for `scope`.
    pub fn new(keys: &Keys, scope: Scope, opening: &[u8]) -> Self {
        Self::with_nonce(keys, scope, opening, random())
    }

    fn with_nonce(keys: &Keys, scope: Scope, opening: &[u8], nonce: Digest) -> Self {
        let keys = scope.keys(keys);
        let bytes = nonce.into_iter().chain(keys.iter().flat_map(|key| key.id)).collect();
        Self { keys, opening: opening.into(), bytes }
    }

    /// What to send.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The counterproof, if the proof is right.
    pub fn check(&self, proof: &[u8]) -> Option<Digest> {
        let (offer, mac) = proof.split_at_checked(size_of::<KeyId>() + NONCE_BYTES)?;
        let key = self.keys.iter().find(|key| offer.starts_with(&key.id))?;
        let mac_of = |side| transcript(key, side, &self.opening, &self.bytes, offer);
        mac_of(CALLER).verify_slice(mac).ok()?;
        Some(mac_of(LISTENER).finalize().into_bytes().into())
    }
}

/// The caller's side, between the proof and the counterproof.
pub struct Expectation(Hmac<Sha256>);

impl Expectation {
    /// Answers a challenge with a proof. The keys are read again if the listener has none of them.
    pub fn prove(
        keys: &Keys,
        scope: Scope,
        opening: &[u8],
        challenge: &[u8],
    ) -> Result<(Vec<u8>, Self), Denial> {
        let (ids, _) = challenge.get(NONCE_BYTES..).unwrap_or_default().as_chunks();
        let shared = || scope.keys(keys).into_iter().find(|key| ids.contains(&key.id));
        let key = shared().or_else(|| keys.reload().ok().and_then(|()| shared()));
        Ok(Self::with_nonce(&key.ok_or(Denial::NoSharedKey(scope))?, opening, challenge, random()))
    }

    fn with_nonce(key: &Key, opening: &[u8], challenge: &[u8], nonce: Digest) -> (Vec<u8>, Self) {
        let offer = [&key.id[..], &nonce].concat();
        let mac_of = |side| transcript(key, side, opening, challenge, &offer);
        ([&offer[..], &mac_of(CALLER).finalize().into_bytes()].concat(), Self(mac_of(LISTENER)))
    }

    /// Checks the counterproof.
    pub fn check(&self, counterproof: &[u8]) -> Result<(), Denial> {
        self.0.clone().verify_slice(counterproof).map_err(|_| Denial::Impostor)
    }
}

fn transcript(
    key: &Key,
    side: &[u8],
    opening: &[u8],
    challenge: &[u8],
    offer: &[u8],
) -> Hmac<Sha256> {
    key.mac(&[side, &(opening.len() as u32).to_le_bytes(), opening, challenge, offer])
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: Scope = Scope::Node(1);

    fn ring(keys: &[&Key], scope: Scope) -> Keys {
        let lines = keys.iter().map(|key| key.for_scope(scope).unwrap().reveal() + "\n");
        lines.collect::<String>().parse().unwrap()
    }

    fn exchange(listener: &Keys, caller: &Keys) -> (Challenge, Vec<u8>, Expectation) {
        let challenge = Challenge::new(listener, NODE, b"opening");
        let (proof, expected) =
            Expectation::prove(caller, NODE, b"opening", challenge.bytes()).unwrap();
        (challenge, proof, expected)
    }

    #[test]
    fn any_one_shared_key_will_do() {
        let [old, shared, new] = [(); 3].map(|()| Key::generate());
        let (challenge, proof, expected) =
            exchange(&ring(&[&old, &shared], Scope::Cluster), &ring(&[&new, &shared], NODE));
        assert_eq!(expected.check(&challenge.check(&proof).unwrap()), Ok(()));
    }

    #[test]
    fn a_recording_is_useless_in_either_direction() {
        let keys = ring(&[&Key::generate()], Scope::Cluster);
        let (challenge, proof, _) = exchange(&keys, &keys);
        assert_eq!(Challenge::new(&keys, NODE, b"opening").check(&proof), None);

        let counterproof = challenge.check(&proof).unwrap();
        let again = || Expectation::prove(&keys, NODE, b"opening", challenge.bytes()).unwrap();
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
            assert_eq!((challenge.check(&bent), challenge.check(&proof[..index])), (None, None));
        }
        for (scope, opening) in [(NODE, b"another"), (Scope::Node(2), b"opening")] {
            let (proof, _) = Expectation::prove(&keys, scope, opening, challenge.bytes()).unwrap();
            assert_eq!(challenge.check(&proof), None);
        }
    }

    /// The page's values come from another implementation of HMAC.
    #[test]
    fn the_example_on_the_page_holds() {
        let page = include_str!("../../docs/protocol.md");
        let (_, example) = page.split_once("```keys\n").unwrap();
        let text = |name| example.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        let bytes = |name| hex::decode(text(name)).unwrap();
        let keys: Keys = text("cluster key").parse().unwrap();
        let key = Scope::Operator.keys(&keys).remove(0);
        assert_eq!(key.reveal(), text("operator key"));

        let challenge = Challenge::with_nonce(&keys, Scope::Operator, &bytes("hello"), [1; 32]);
        assert_eq!(challenge.bytes(), bytes("challenge"));
        let (proof, _) = Expectation::with_nonce(&key, &bytes("hello"), challenge.bytes(), [2; 32]);
        assert_eq!(proof, bytes("proof"));
        assert_eq!(challenge.check(&proof).unwrap()[..], bytes("counterproof"));
    }
}
