//! Both ends of a connection show that they have the volume key, as a lock server and its client do.

use std::io;

use bytes::Bytes;
use heirlock::Keys;
use heirlock::internals::auth::{
    Challenge, Denial, Expectation, KeyRing, Nonces, Scope, with_reload,
};
use heirlock::internals::model::limits::HANDSHAKE_TIMEOUT;
use heirlock::internals::wire::Fault;

use super::message::{Answer, Call, MAGIC, foreign};
use crate::reference::net::{Reader, Writer, invalid};

pub async fn challenge(reader: &mut Reader, writer: &Writer, keys: &Keys) -> io::Result<()> {
    let challenge =
        Challenge::new(&KeyRing::of(keys), Scope::Volume, &MAGIC, Nonces::Random.draw());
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
        let (number, call) = Call::receive(reader).await?;
        let proof = if let Call::Prove(proof) = call { proof } else { Bytes::new() };
        match challenge.check(&proof) {
            Some(counterproof) => answer(&counterproof).send(number, writer),
            None => return refuse(number, &Fault::Denied),
        }
        Ok(())
    };
    tokio::time::timeout(HANDSHAKE_TIMEOUT, exchange).await?
}

pub async fn prove(reader: &mut Reader, writer: &Writer, keys: &Keys) -> io::Result<()> {
    let mut ask = async |call: Call| {
        call.send(0, writer);
        let (_, Answer::Done(data)) = Answer::receive(reader).await? else { return Err(foreign()) };
        io::Result::Ok(data)
    };
    let challenge = ask(Call::Greet).await?;
    let (ring, nonce) = (KeyRing::of(keys), Nonces::Random.draw());
    let prove = || Expectation::prove(&ring, Scope::Volume, &MAGIC, &challenge, nonce);
    let (proof, expectation) = with_reload(Some(keys), prove).map_err(io::Error::other)?;
    expectation.check(&ask(Call::Prove(proof.into())).await?).map_err(io::Error::other)
}
