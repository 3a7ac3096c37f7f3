//! A client's side of the handshake, up to the server's answer to its `Hello`.

use super::{Credential, Fault, Features, Frame, Hello, Message, Opcode, Rejection};
use crate::auth::{
    Binding, Broken, Denial, Encryption, Expectation, KeyRing, Nonce, Nonces, Response, Scope,
    Tunnel,
};

/// Lets no word of a server's through until it has proved itself, if the client has keys.
pub enum Greeting {
    /// There are no keys, or the server has proved itself.
    Trusting,
    /// The challenge is due.
    Opened { keys: KeyRing, scope: Scope, hello: Vec<u8>, nonce: Nonce },
    /// The server's half of the TLS handshake is due, which is no frame.
    Securing(Box<Response>, Box<Tunnel>),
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
        mut hello: Hello,
        keys: Option<KeyRing>,
        nonces: &mut Nonces,
        output: &mut Vec<u8>,
    ) -> Self {
        let offers = keys.as_ref().is_some_and(|keys| keys.encryption != Encryption::Off);
        hello.features.set(Features::ENCRYPTION, offers);
        let start = output.len();
        hello.encode(output);
        keys.map_or(Self::Trusting, |keys| Self::Opened {
            keys: keys.within(hello.key_space()),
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
                let response = Response::to(keys, *scope, hello, challenge, *nonce)?;
                if response.encrypts {
                    let mut tunnel = Tunnel::dial();
                    tunnel.seal(&[], output);
                    Self::Securing(response.into(), tunnel)
                } else {
                    Self::prove(&response, None, output)
                }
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

    /// Whether the server's next bytes are for [`secure`](Self::secure), and not for `hear`.
    #[inline]
    pub fn is_securing(&self) -> bool {
        matches!(self, Self::Securing(..))
    }

    /// Takes bytes of the TLS handshake, and at its end gives the tunnel. What is in `output` by then
    /// goes out as it is. All later bytes, either way, go through the tunnel.
    pub fn secure(
        &mut self,
        bytes: &[u8],
        output: &mut Vec<u8>,
    ) -> Result<Option<Box<Tunnel>>, Broken> {
        let Self::Securing(response, tunnel) = self else { return Ok(None) };
        // A server has nothing to say until it has the proof.
        tunnel.open(bytes, |_| {})?;
        let mut proof = Vec::new();
        let proved = tunnel.binding().map(|it| Self::prove(response, Some(it), &mut proof));
        tunnel.seal(&proof, output);
        Ok(match proved.map(|it| std::mem::replace(self, it)) {
            Some(Self::Securing(_, tunnel)) => Some(tunnel),
            _ => None,
        })
    }

    fn prove(response: &Response, binding: Option<Binding>, output: &mut Vec<u8>) -> Self {
        let (proof, expectation) = response.prove(binding);
        Credential::Proof(&proof).encode(output);
        Self::Proved(expectation.into())
    }
}
