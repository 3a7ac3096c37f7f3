//! A standby's connection to one of the active server's threads, as far as the welcome.

use crate::auth::{Broken, Denial};
use crate::transport::{Outbox, PeerId};
use crate::wire::{Fault, Greeting, Heard, Message, Redirect, Rejection, Welcome, split_frame};

#[derive(Debug, thiserror::Error)]
pub enum Rebuff {
    #[error(transparent)]
    Key(Denial),
    #[error("it is not active")]
    NotActive,
    #[error("it is of a release that hands no table over")]
    TooOld,
    #[error("it does not answer")]
    Silence,
    #[error(transparent)]
    Tunnel(Broken),
    #[error(transparent)]
    Other(Fault),
}

pub struct Uplink {
    pub peer: PeerId,
    /// None from the welcome on.
    greeting: Option<Greeting>,
    /// From the welcome on, it is for the owner to take.
    pub unread: Vec<u8>,
}

impl Uplink {
    pub fn new(peer: PeerId, greeting: Greeting) -> Self {
        Self { peer, greeting: Some(greeting), unread: Vec::new() }
    }

    pub fn is_up(&self) -> bool {
        self.greeting.is_none()
    }

    /// Gives the welcome, if that was among the bytes. The error says why there will be none.
    pub fn hear(&mut self, bytes: &[u8], out: &mut Outbox) -> Result<Option<Welcome>, Rebuff> {
        self.unread.extend_from_slice(bytes);
        while let Some(greeting) = &mut self.greeting {
            let output = out.to(self.peer);
            if greeting.is_securing() {
                let tunnel = greeting.secure(&std::mem::take(&mut self.unread), output);
                out.encrypt(self.peer, tunnel.map_err(Rebuff::Tunnel)?);
                break;
            }
            let mut rest = &self.unread[..];
            let Some((frame, body)) = split_frame(&mut rest) else { break };
            let welcome = match greeting.hear(frame, body, output).map_err(Rebuff::Key)? {
                Heard::Step => None,
                Heard::Unproven(Fault::Denied) => return Err(Rebuff::Key(Denial::Impostor)),
                Heard::Unproven(fault) => return Err(explain(fault)),
                Heard::Answer if Redirect::decode(frame, body).is_ok() => {
                    return Err(Rebuff::NotActive);
                }
                Heard::Answer => Some(Welcome::decode(frame, body).map_err(|fault| {
                    explain(Rejection::decode(frame, body).map_or(fault, |it| it.fault))
                })?),
            };
            self.unread.drain(..self.unread.len() - rest.len());
            if welcome.is_some() {
                self.greeting = None;
                return Ok(welcome);
            }
        }
        Ok(None)
    }
}

fn explain(fault: Fault) -> Rebuff {
    if fault == Fault::Malformed { Rebuff::TooOld } else { Rebuff::Other(fault) }
}
