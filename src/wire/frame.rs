//! The 32 bytes that every message starts with.

use zerocopy::little_endian::{U16, U64, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use super::Fault;
use crate::model::{LockId, Mode};

/// What a frame says. The variants of the message types say what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Opcode {
    Hello = 0x01,
    Welcome = 0x02,
    Rejection = 0x03,
    Redirect = 0x04,
    Challenge = 0x05,
    Proof = 0x06,

    Heartbeat = 0x10,
    SetBackup = 0x11,
    Done = 0x12,
    GiveUp = 0x13,
    Close = 0x14,
    Abandon = 0x15,
    HasBackup = 0x16,
    Publish = 0x17,
    List = 0x18,

    Renewed = 0x20,
    NotRenewed = 0x21,
    BackupSet = 0x22,
    Concluded = 0x23,
    Closed = 0x24,
    Failed = 0x25,
    NodeFailed = 0x26,
    KnowledgeLost = 0x27,
    Recorded = 0x28,
    Standby = 0x29,
    Present = 0x2a,
    Left = 0x2b,
    Listed = 0x2c,
    BackupSession = 0x2d,

    Acquire = 0x30,
    Release = 0x31,
    Downgrade = 0x32,
    Cancel = 0x33,
    Claim = 0x34,
    Restate = 0x35,
    Unsettled = 0x36,
    Restated = 0x37,
    Ping = 0x38,
    Name = 0x39,
    Inspect = 0x3a,

    Granted = 0x40,
    Refused = 0x41,
    Queued = 0x42,
    Recall = 0x43,
    Confirmed = 0x44,
    Ready = 0x45,
    Pong = 0x46,
    Awaited = 0x47,
    Party = 0x48,
    Inspected = 0x49,
    Extent = 0x4a,

    Query = 0x50,
    Row = 0x51,
    End = 0x52,

    Offer = 0x60,
    Beat = 0x61,
    Follow = 0x62,
    Yield = 0x63,
    Changes = 0x64,
    Applied = 0x65,

    Member = 0x70,
    Hold = 0x71,
    NoHold = 0x72,
    Waiter = 0x73,
    NoWaiter = 0x74,
    NoWaiters = 0x75,
    Remnant = 0x76,
    NoRemnant = 0x77,
    Value = 0x78,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u16 {
        const NOWAIT = 1 << 0;
        const WANT_VALUE = 1 << 1;
        const TELL_QUEUED = 1 << 2;
        const CONFIRM = 1 << 3;
        const SETTLED = 1 << 4;
        const INHERITED = 1 << 5;
        const UNRECOVERED = 1 << 6;
        const UNVERIFIED = 1 << 7;
        const SUSPECT = 1 << 8;
        const ASKING = 1 << 9;
        const UNAWAITED = 1 << 10;
        const EXTENT = 1 << 11;
    }
}

impl Flags {
    #[inline]
    pub(super) fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::empty() }
    }
}

/// A frame's header, read in place from the receive buffer.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Frame {
    pub(super) opcode: u8,
    pub(super) mode: u8,
    flags: U16,
    body_bytes: U16,
    pub(super) detail: U16,
    pub(super) word: U64,
    pub(super) id: U128,
}

impl Frame {
    pub const BYTES: usize = size_of::<Self>();

    #[inline]
    pub fn opcode(&self) -> Result<Opcode, Fault> {
        Opcode::try_read_from_bytes(&[self.opcode]).map_err(|_| Fault::UnknownOpcode)
    }

    /// The lock that the frame names, if it is of a kind that names one.
    #[inline]
    pub fn lock(&self) -> LockId {
        LockId::new(self.id.get())
    }

    #[inline]
    pub(super) fn body_bytes(&self) -> usize {
        self.body_bytes.get().into()
    }

    /// Whether it has this opcode and length, and no flag but those allowed, in one comparison.
    #[inline]
    pub(super) fn has_shape(&self, opcode: u8, body_bytes: usize, allowed: Flags) -> bool {
        let head =
            |frame: &Self| U64::read_from_prefix(frame.as_bytes()).map_or(0, |it| it.0.get());
        let ignored = Self { mode: !0, ..Self::new_zeroed() }.with_detail(!0).with_flags(allowed);
        let mut expected = Self::new_zeroed();
        expected.restamp(opcode, Flags::empty(), body_bytes);
        head(self) & !head(&ignored) == head(&expected)
    }

    #[inline]
    pub(super) fn restamp(&mut self, opcode: u8, flags: Flags, body_bytes: usize) {
        let body_bytes = u16::try_from(body_bytes).expect("senders bound their bodies").into();
        (self.opcode, self.flags, self.body_bytes) = (opcode, flags.bits().into(), body_bytes);
    }

    #[inline]
    pub(super) fn mode(&self) -> Result<Mode, Fault> {
        mode_numbered(self.mode.into())
    }

    /// The flags of a reply, where unknown ones are news that a client may ignore.
    #[inline]
    pub(super) fn flags(&self) -> Flags {
        Flags::from_bits_retain(self.flags.get())
    }

    /// The flags of a request, where ignoring an unknown one could grant what was not asked for.
    #[inline]
    pub(super) fn flags_within(&self, allowed: Flags) -> Result<Flags, Fault> {
        if allowed.contains(self.flags()) { Ok(self.flags()) } else { Err(Fault::Malformed) }
    }

    #[inline]
    pub(super) fn new(opcode: Opcode) -> Self {
        Self { opcode: opcode as u8, ..Self::new_zeroed() }
    }

    #[inline]
    pub(super) fn on(opcode: Opcode, lock: LockId) -> Self {
        Self::new(opcode).with_id(lock.get())
    }

    #[inline]
    pub(super) fn with_mode(self, mode: Mode) -> Self {
        Self { mode: mode as u8, ..self }
    }

    #[inline]
    pub(super) fn with_flags(self, flags: Flags) -> Self {
        Self { flags: flags.bits().into(), ..self }
    }

    #[inline]
    pub(super) fn with_detail(self, detail: u16) -> Self {
        Self { detail: detail.into(), ..self }
    }

    #[inline]
    pub(super) fn with_word(self, word: u64) -> Self {
        Self { word: word.into(), ..self }
    }

    #[inline]
    pub(super) fn with_id(self, id: u128) -> Self {
        Self { id: id.into(), ..self }
    }

    #[inline]
    pub(super) fn write(self, output: &mut Vec<u8>) {
        output.extend_from_slice(self.as_bytes());
    }

    pub(super) fn write_with(mut self, body: &[u8], output: &mut Vec<u8>) {
        self.body_bytes = u16::try_from(body.len()).expect("senders bound their bodies").into();
        self.write(output);
        output.extend_from_slice(body);
    }
}

#[inline]
pub(super) fn mode_numbered(number: u16) -> Result<Mode, Fault> {
    Mode::ALL.get(usize::from(number)).copied().ok_or(Fault::Malformed)
}

/// Takes the first frame and its body off `bytes`, if all of it is there.
#[inline]
pub fn split_frame<'a>(bytes: &mut &'a [u8]) -> Option<(&'a Frame, &'a [u8])> {
    let (frame, rest) = Frame::ref_from_prefix(bytes).ok()?;
    let (body, rest) = rest.split_at_checked(frame.body_bytes())?;
    *bytes = rest;
    Some((frame, body))
}

/// Something that travels as one frame.
pub trait Message<'a>: Sized {
    fn encode(&self, output: &mut Vec<u8>);

    fn decode(frame: &Frame, body: &'a [u8]) -> Result<Self, Fault>;
}
