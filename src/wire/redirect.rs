//! What a standby says.

use std::fmt;

use super::{Fault, Features, Frame, Message, Opcode};
use crate::model::{Address, ClusterId, Epoch};

/// A standby's answer to every [`Hello`](super::Hello), and all that a lookout is told.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Redirect {
    /// The newest that it knows of, or zero.
    pub epoch: Epoch,
    /// Where the active server is, as far as it knows.
    pub active: Vec<Address>,
    /// Zero if it does not say.
    pub cluster: ClusterId,
    pub trouble: Option<Unready>,
}

/// Why a standby could not take over, or would shut its clients out if it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unready {
    /// So what it says may be out of date.
    #[error("cannot use etcd")]
    CutOff,
    #[error("cannot use etcd, which is full or has another alarm")]
    Alarm,
    #[error("cannot use etcd, which refuses its login or its writes")]
    Refused,
    #[error("cannot use etcd, where the record is damaged or of a later release")]
    Record,
    #[error("shares no key with the active server")]
    Key,
}

impl Unready {
    const ALL: [Self; 5] = [Self::CutOff, Self::Alarm, Self::Refused, Self::Record, Self::Key];

    pub fn concerns_etcd(self) -> bool {
        self != Self::Key
    }
}

impl Redirect {
    /// As much of it as a peer with these features has asked for.
    pub fn within(&self, features: Features) -> Self {
        if features.contains(Features::REASONS) {
            return self.clone();
        }
        let trouble = self.trouble.filter(|it| it.concerns_etcd()).and(Some(Unready::CutOff));
        Self { cluster: 0, trouble, ..self.clone() }
    }
}

impl Message<'_> for Redirect {
    fn encode(&self, output: &mut Vec<u8>) {
        let detail = self.trouble.map_or(0, |it| (it as u16) << 8 | u16::from(it.concerns_etcd()));
        let frame = Frame::new(Opcode::Redirect).with_word(self.epoch).with_id(self.cluster);
        frame.with_detail(detail).write_with(Address::join(&self.active).as_bytes(), output);
    }

    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        if frame.opcode()? != Opcode::Redirect {
            return Err(Fault::UnknownOpcode);
        }
        let trouble = match frame.detail.get().to_le_bytes() {
            [flags, 0] if flags & 1 == 0 => None,
            [_, code] => {
                Some(Unready::ALL.get(usize::from(code)).copied().unwrap_or(Unready::CutOff))
            }
        };
        let active = Address::split(&String::from_utf8_lossy(body));
        Ok(Self { epoch: frame.word.get(), active, cluster: frame.id.get(), trouble })
    }
}

impl fmt::Display for Redirect {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.trouble, &self.active[..]) {
            (Some(trouble), _) => write!(formatter, "a standby that {trouble}"),
            (None, []) => write!(formatter, "a standby that knows of no active server"),
            (None, active) => write!(formatter, "a standby for {}", Address::join(active)),
        }
    }
}
