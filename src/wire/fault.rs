//! How a server says no to a frame or a connection.

use std::time::Duration;

use zerocopy::TryFromBytes;

use super::{Frame, Message, Opcode};
use crate::model::ClusterId;

/// In a rejection's `mode`.
const UNENCRYPTED: u8 = 1;

/// What was wrong. Every fault but `UnknownOpcode` ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, thiserror::Error)]
#[repr(u16)]
pub enum Fault {
    #[error("a frame has an opcode that this connection does not take")]
    UnknownOpcode = 1,
    #[error("a frame has a field out of range")]
    Malformed,
    #[error("a frame's body is too long")]
    Oversized,
    #[error("a frame went to a shard that does not own its lock")]
    Misrouted,
    #[error("the peer does not speak the Heirlock protocol; check the address")]
    NotHeirlock,
    #[error("client and server share no protocol version; upgrade the older one")]
    Version,
    #[error("a frame is not allowed in this state")]
    OutOfOrder,
    #[error("the lease is below 50ms or above the server's --max-lease")]
    BadLease,
    #[error("the node has a live session")]
    NodeInUse,
    #[error("the server does not know the session")]
    UnknownSession,
    #[error("the server has restarted since the session last reached it")]
    WrongEpoch,
    #[error("a restated hold was never granted")]
    BadRestatement,
    #[error("the server is at one of its limits")]
    Limit,
    #[error("the key is wrong or damaged; copy it again from `heirlock keygen`")]
    Denied,
    #[error("an operator has banned the node")]
    Banned,
    #[error("the server is of another cluster")]
    OtherCluster,
    #[error("the server cannot write its record; see `heirlock status`")]
    Unrecorded,
    #[error("there is no such space; `heirlock space list` shows those that there are")]
    UnknownSpace,
    /// It travels as a kind of `Version`, which tells a client that knows no TLS to upgrade.
    #[error("the server requires encryption; upgrade the client, or run it without --plaintext")]
    Unencrypted = u16::MAX,
}

/// The frame that carries a [`Fault`]. Its body says the same in words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub fault: Fault,
    /// For `NodeInUse`, how long the other session could last if it is dead. Zero if it shows
    /// no sign of life, so that only the server's own delays keep it. For `BadLease`, the longest
    /// lease allowed, if the server says.
    pub patience: Duration,
    /// For `OtherCluster`, the server's.
    pub cluster: ClusterId,
}

impl Rejection {
    /// Answers an unknown opcode and carries on, so that a later client can try a frame out.
    #[cfg(feature = "server")]
    #[inline]
    pub fn tolerate_unknown<'a>(
        outcome: Result<(), Fault>,
        output: impl FnOnce() -> &'a mut Vec<u8>,
    ) -> Result<(), Fault> {
        match outcome {
            Err(fault @ Fault::UnknownOpcode) => Self::from(fault).encode(output()),
            other => other?,
        }
        Ok(())
    }
}

impl From<Fault> for Rejection {
    fn from(fault: Fault) -> Self {
        Self { fault, patience: Duration::ZERO, cluster: 0 }
    }
}

impl Message<'_> for Rejection {
    fn encode(&self, output: &mut Vec<u8>) {
        let (mut frame, mut fault) = (Frame::new(Opcode::Rejection), self.fault);
        if fault == Fault::Unencrypted {
            (frame.mode, fault) = (UNENCRYPTED, Fault::Version);
        }
        frame
            .with_detail(fault as u16)
            .with_word(self.patience.as_millis() as u64)
            .with_id(self.cluster)
            .write_with(self.fault.to_string().as_bytes(), output);
    }

    fn decode(frame: &Frame, _: &[u8]) -> Result<Self, Fault> {
        if frame.opcode()? != Opcode::Rejection {
            return Err(Fault::UnknownOpcode);
        }
        let code = frame.detail.get().to_ne_bytes();
        let fault = match Fault::try_read_from_bytes(&code) {
            Ok(Fault::Version) if frame.mode == UNENCRYPTED => Fault::Unencrypted,
            Ok(Fault::Unencrypted) | Err(_) => return Err(Fault::Malformed),
            Ok(fault) => fault,
        };
        Ok(Self {
            fault,
            patience: Duration::from_millis(frame.word.get()),
            cluster: frame.id.get(),
        })
    }
}
