//! The section of labels: for each, its session in 8 bytes, its length in one, and its text.

use std::collections::BTreeMap;

use super::Damage;
use crate::model::{Label, SessionId};

pub fn stored_bytes(label: &Label) -> usize {
    size_of::<u64>() + 1 + label.as_str().len()
}

pub fn to_bytes(labels: &BTreeMap<SessionId, Label>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (session, label) in labels {
        bytes.extend(session.get().to_le_bytes());
        bytes.push(label.as_str().len() as u8);
        bytes.extend(label.as_str().as_bytes());
    }
    bytes
}

pub fn from_bytes(mut bytes: &[u8]) -> Result<BTreeMap<SessionId, Label>, Damage> {
    let mut labels = BTreeMap::new();
    while !bytes.is_empty() {
        let Some((session, [length, rest @ ..])) = bytes.split_first_chunk() else {
            return Err(Damage::Inconsistent);
        };
        let text;
        (text, bytes) = rest.split_at_checked((*length).into()).ok_or(Damage::Inconsistent)?;
        labels.insert(SessionId::new(u64::from_le_bytes(*session)), Label::new(text));
    }
    Ok(labels)
}
