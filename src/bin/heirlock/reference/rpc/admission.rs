//! Both ends of a connection show that they have the volume key, as a lock server and its client do.

use std::io;

use bytes::Bytes;
use heirlock::Keys;
use heirlock::internals::auth::{
    Challenge, Denial, Expectation, KeyRing, Nonces, Scope, with_reload,
};
use heirlock::internals::model::limits::HANDSHAKE_TIMEOUT;
use heirlock::internals::wire::Fault;

use super::{MAGIC, Message, Verb};
use crate::reference::net::{Reader, Writer, invalid};

pub async fn challenge(reader: &mut Reader, writer: &Writer, keys: &Keys) -> io::Result<()> {
    let challenge =
        Challenge::new(&KeyRing::of(keys), Scope::Volume, &MAGIC, Nonces::Random.draw());
    let answer = |bytes: &[u8]| Message::done().with(Bytes::copy_from_slice(bytes));
    let refuse = async |number, reason: &dyn ToString| {
        Message::refusal(reason.to_string()).send(number, writer).await?;
        Err(invalid("it did not prove that it has the volume key"))
    };
    let exchange = async {
        let (number, greeting) = Message::receive(reader).await?;
        if greeting.verb != Verb::Greet {
            return refuse(number, &Denial::KeyNeeded).await;
        }
        answer(challenge.bytes()).send(number, writer).await?;
        let (number, proof) = Message::receive(reader).await?;
        match challenge.check(&proof.data) {
            Some(counterproof) => answer(&counterproof).send(number, writer).await,
            None => refuse(number, &Fault::Denied).await,
        }
    };
    tokio::time::timeout(HANDSHAKE_TIMEOUT, exchange).await?
}

pub async fn prove(reader: &mut Reader, writer: &Writer, keys: &Keys) -> io::Result<()> {
    let mut call = async |verb, data: Vec<u8>| {
        Message::new(verb, [0; 3]).with(data.into()).send(0, writer).await?;
        match Message::receive(reader).await?.1 {
            Message { verb: Verb::Done, data, .. } => Ok(data),
            Message { data, .. } => Err(io::Error::other(data.escape_ascii().to_string())),
        }
    };
    let challenge = call(Verb::Greet, Vec::new()).await?;
    let (ring, nonce) = (KeyRing::of(keys), Nonces::Random.draw());
    let prove = || Expectation::prove(&ring, Scope::Volume, &MAGIC, &challenge, nonce);
    let (proof, expectation) = with_reload(Some(keys), prove).map_err(io::Error::other)?;
    expectation.check(&call(Verb::Prove, proof).await?).map_err(io::Error::other)
}
