//! A client's side of the handshake, up to the server's answer to its `Hello`.

use super::{Credential, Fault, Frame, Hello, Message, Opcode, Rejection};
use crate::auth::{Denial, Expectation, KeyRing, Nonce, Nonces, Scope};

/// Lets no word of a server's through until it has proved itself, if the client has keys.
pub enum Greeting {
    /// There are no keys, or the server has proved itself.
    Trusting,
    /// The challenge is due.
    Opened { keys: KeyRing, scope: Scope, hello: Vec<u8>, nonce: Nonce },
    /// The counterproof is due.
    Proved(Box<Expectation>),
}

/// What a frame was to the handshake.
#[derive(Debug, PartialEq, Eq)]
pub enum Heard {
    Step,
    Answer,
    /// A rejection from a server that has not proved itself, so it says nothing about a session.
    Unproven(Fault),
}

impl Greeting {
    pub fn open(
        hello: Hello,
        keys: Option<KeyRing>,
        nonces: &mut Nonces,
        output: &mut Vec<u8>,
    ) -> Self {
        let start = output.len();
        hello.encode(output);
        keys.map_or(Self::Trusting, |keys| Self::Opened {
            keys,
            scope: hello.role.scope(),
            hello: output[start..].into(),
            nonce: nonces.draw(),
        })
    }

    /// Takes the server's next frame. After an error or `Unproven`, the connection is to be dropped.
    /// But [`Denial::NoSharedKey`] changes nothing, so the frame may be heard again with new keys.
    pub fn hear(
        &mut self,
        frame: &Frame,
        body: &[u8],
        output: &mut Vec<u8>,
    ) -> Result<Heard, Denial> {
        let is_challenge = frame.opcode() == Ok(Opcode::Challenge);
        if let Self::Trusting = self {
            return if is_challenge { Err(Denial::KeyNeeded) } else { Ok(Heard::Answer) };
        }
        if let Ok(Rejection { fault, .. }) = Rejection::decode(frame, body) {
            return Ok(Heard::Unproven(fault));
        }
        *self = match (&*self, Credential::decode(frame, body)) {
            (Self::Opened { keys, scope, hello, nonce }, Ok(Credential::Challenge(challenge))) => {
                let (proof, expectation) =
                    Expectation::prove(keys, *scope, hello, challenge, *nonce)?;
                Credential::Proof(&proof).encode(output);
                Self::Proved(expectation.into())
            }
            (Self::Proved(expectation), Ok(Credential::Proof(counterproof))) => {
                expectation.check(counterproof)?;
                Self::Trusting
            }
            (Self::Opened { .. }, _) => return Err(Denial::Unguarded),
            _ => return Err(Denial::Impostor),
        };
        Ok(Heard::Step)
    }
}
