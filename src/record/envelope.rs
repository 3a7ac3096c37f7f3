//! What the record and its pages have in common: a head, tagged sections and a CRC-32.
//! A later release adds a kind of section, and needs no new format.

use zerocopy::little_endian::{U32, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Damage;
use crate::model::ClusterId;

pub const FORMAT: u32 = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Head {
    magic: [u8; 8],
    pub format: U32,
    /// In bytes, with the checksum. Format 1 has its number of sessions here.
    pub length: U32,
    pub cluster: U128,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct SectionHead {
    tag: U32,
    length: U32,
}

/// `fixed` follows the head. Empty sections are left out, so that a release can read the record of
/// a later one that has had no use for its own kinds.
pub fn seal(
    magic: [u8; 8],
    cluster: ClusterId,
    fixed: &[u8],
    sections: &[(u32, &[u8])],
) -> Vec<u8> {
    let mut bytes = [&[0; size_of::<Head>()], fixed].concat();
    for &(tag, body) in sections.iter().filter(|(_, body)| !body.is_empty()) {
        let head = SectionHead { tag: tag.into(), length: (body.len() as u32).into() };
        bytes.extend_from_slice(head.as_bytes());
        bytes.extend_from_slice(body);
    }
    let length = ((bytes.len() + size_of::<u32>()) as u32).into();
    let head = Head { magic, format: FORMAT.into(), length, cluster: cluster.into() };
    bytes[..size_of::<Head>()].copy_from_slice(head.as_bytes());
    bytes.extend_from_slice(&crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// Returns the head, and what lies between it and the checksum.
pub fn open(magic: [u8; 8], bytes: &[u8]) -> Result<(&Head, &[u8]), Damage> {
    if !bytes.iter().zip(magic).all(|(&found, expected)| found == expected) {
        return Err(Damage::Foreign);
    }
    let (content, checksum) = bytes.split_last_chunk().ok_or(Damage::Checksum)?;
    if crc32fast::hash(content) != u32::from_le_bytes(*checksum) {
        return Err(Damage::Checksum);
    }
    let (head, rest) = Head::ref_from_prefix(content).map_err(|_| Damage::Checksum)?;
    match head.format.get() {
        FORMAT if head.length.get() as usize != bytes.len() => Err(Damage::Checksum),
        1..=FORMAT => Ok((head, rest)),
        later => Err(Damage::Version(later)),
    }
}

/// Takes the first of several envelopes. One that does not say where it ends gets all the bytes.
pub fn take_first<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let length = match Head::ref_from_prefix(bytes) {
        Ok((head, _)) if head.format == FORMAT => head.length.get() as usize,
        _ => bytes.len(),
    };
    let first;
    (first, *bytes) = bytes.split_at(length.min(bytes.len()));
    first
}

/// The bodies of the sections with these tags. Any other is refused: skipping it would drop it at
/// the next write.
pub fn sections<const N: usize>(mut bytes: &[u8], tags: [u32; N]) -> Result<[&[u8]; N], Damage> {
    let mut bodies = [None; N];
    while !bytes.is_empty() {
        let (head, rest) = SectionHead::ref_from_prefix(bytes).map_err(|_| Damage::Inconsistent)?;
        let index = tags.iter().position(|&tag| head.tag == tag);
        let index = index.ok_or(Damage::Section(head.tag.get()))?;
        let (body, rest) =
            rest.split_at_checked(head.length.get() as usize).ok_or(Damage::Inconsistent)?;
        if bodies[index].replace(body).is_some() {
            return Err(Damage::Inconsistent);
        }
        bytes = rest;
    }
    Ok(bodies.map(Option::unwrap_or_default))
}

/// A section's body as entries of one size.
pub fn entries<T: FromBytes + Immutable + Unaligned>(body: &[u8]) -> Result<&[T], Damage> {
    <[T]>::ref_from_bytes(body).map_err(|_| Damage::Inconsistent)
}
