//! Both ends of a connection show that they have the volume key, as a lock server and its client do.
//!
//! The MACs cover no more of the greeting than the magic, so an offer of TLS in it could be stripped.
//! Instead the challenge always has the offer, and a caller takes it up by starting the handshake.

use std::io;

use bytes::Bytes;
use heirlock::internals::auth::{
    Challenge, Denial, KeyRing, Nonces, Response, Scope, Tunnel, with_reload,
};
use heirlock::internals::model::limits::HANDSHAKE_TIMEOUT;
use heirlock::internals::wire::Fault;
use heirlock::{Encryption, Keys};

use super::message::{Answer, Call, MAGIC, foreign};
use crate::reference::net::{self, Reader, Writer, invalid};

pub async fn challenge(reader: &mut Reader, writer: &Writer, keys: &Keys) -> io::Result<()> {
    let ring = KeyRing::of(keys);
    let challenge = Challenge::new(&ring, Scope::Volume, &MAGIC, Nonces::Random.draw());
    let answer = |bytes: &[u8]| Answer::Done(Bytes::copy_from_slice(bytes));
    let refuse = |number, reason: &dyn ToString| {
        Answer::refusal(reason.to_string()).send(number, writer);
        Err(invalid("it did not prove that it has the volume key"))
    };
    let exchange = async {
        let (number, greeting) = Call::receive(reader).await?;
        if !matches!(greeting, Call::Greet) {
            return refuse(number, &Denial::KeyNeeded);
        }
        answer(challenge.bytes()).send(number, writer);
        let mut binding = None;
        if ring.encryption != Encryption::Off && reader.peek(1).await? != &MAGIC[..1] {
            binding = Some(net::encrypt(reader, writer, Tunnel::accept()).await?);
        }
        let (number, call) = Call::receive(reader).await?;
        let proof = if let Call::Prove(proof) = call { proof } else { Bytes::new() };
        match challenge.check(&proof, binding) {
            Some(_) if binding.is_none() && ring.encryption == Encryption::Required => {
                Answer::refusal(Fault::Unencrypted).send(number, writer);
                return Err(invalid("it does not encrypt"));
            }
            Some(counterproof) => answer(&counterproof).send(number, writer),
            None => return refuse(number, &Fault::Denied),
        }
        Ok(())
    };
    tokio::time::timeout(HANDSHAKE_TIMEOUT, exchange).await?
}

pub async fn prove(reader: &mut Reader, writer: &Writer, keys: &Keys) -> io::Result<()> {
    let ask = async |reader: &mut Reader, call: Call| {
        call.send(0, writer);
        let (_, Answer::Done(data)) = Answer::receive(reader).await? else { return Err(foreign()) };
        io::Result::Ok(data)
    };
    let challenge = ask(reader, Call::Greet).await?;
    let (ring, nonce) = (KeyRing::of(keys), Nonces::Random.draw());
    let respond = || Response::to(&ring, Scope::Volume, &MAGIC, &challenge, nonce);
    let response = with_reload(Some(keys), respond).map_err(io::Error::other)?;
    let mut binding = None;
    if response.encrypts {
        binding = Some(net::encrypt(reader, writer, Tunnel::dial()).await?);
    }
    let (proof, expectation) = response.prove(binding);
    expectation.check(&ask(reader, Call::Prove(proof.into())).await?).map_err(io::Error::other)
}
