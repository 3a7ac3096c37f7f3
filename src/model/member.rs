//! Who is in the cluster, and who is at a lock.

use std::fmt;

use super::limits::LABEL_BYTES_MAX;
use super::{Backup, ByteRange, LockId, Mode, NodeId, SessionId};

/// A live session, as any other may see it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// Its node.
    pub node: NodeId,
    /// Its id. A node that has joined again has a higher one.
    pub session: SessionId,
    /// Who has its unflushed writes.
    pub backup: Backup,
    /// The [number](crate::Client::name_backup) under which it has named that node, or 0.
    pub naming: u64,
    /// An earlier session of its node has failed, and a backup may still be flushing for it.
    pub is_being_recovered: bool,
    /// `program[pid]@host`, or empty for a client of the first release. The session chose it, so it
    /// may have control characters.
    pub label: String,
    /// What it last [published](crate::Client::publish).
    pub published: Vec<u8>,
}

/// Who holds and awaits a lock. Each list stops at 100 entries; the counts do not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct LockState {
    pub lock: LockId,
    pub holders: Vec<Party>,
    /// The queue in its order, and then waiting claims.
    pub waiters: Vec<Party>,
    pub holder_count: usize,
    pub waiter_count: usize,
}

/// A session that holds or awaits a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Party {
    pub node: NodeId,
    pub session: SessionId,
    pub mode: Mode,
    pub range: ByteRange,
    /// For an inherited hold or a claim, the failed session.
    pub inherited_from: Option<SessionId>,
}

/// A [`Member::label`] that can be copied. `Debug` escapes it, and so is the form for a log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Label {
    length: u8,
    bytes: [u8; LABEL_BYTES_MAX],
}

#[allow(missing_docs)]
impl Label {
    pub const NONE: Self = Self { length: 0, bytes: [0; LABEL_BYTES_MAX] };

    /// Makes it UTF-8, and cuts it to size.
    pub fn new(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let (text, mut label) = (cut(&text, LABEL_BYTES_MAX), Self::NONE);
        label.bytes[..text.len()].copy_from_slice(text.as_bytes());
        Self { length: text.len() as u8, ..label }
    }

    /// Only the program is cut, since the rest is what leads to the process.
    pub fn of(program: &str, process: u32, host: &str) -> Self {
        let place = format!("[{process}]@{host}");
        let program = cut(program, LABEL_BYTES_MAX.saturating_sub(place.len()));
        Self::new(format!("{program}{place}").as_bytes())
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length.into()]).expect("it was made from text")
    }

    pub fn given(self) -> Option<Self> {
        (self.length > 0).then_some(self)
    }
}

fn cut(text: &str, bytes: usize) -> &str {
    let end = (0..=bytes.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or(0)]
}

impl fmt::Debug for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_program_gives_way_to_the_host_between_characters() {
        let label = Label::of(&"é".repeat(200), 42, "db-3");
        assert_eq!(label.as_str(), "é".repeat(59) + "[42]@db-3");
        assert_eq!(Label::new(b"a\xff").as_str(), "a\u{fffd}");
    }
}
