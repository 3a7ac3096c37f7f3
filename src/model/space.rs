//! A space's name. Each space is a cluster of its own (T1).

use std::fmt;
use std::str::FromStr;

use super::limits::SPACE_NAME_BYTES_MAX;

/// It has only characters that are safe in a path, an etcd key, a label and a terminal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpaceName([u8; SPACE_NAME_BYTES_MAX]);

impl SpaceName {
    /// Where a client is that names none.
    pub const DEFAULT: Self = Self::padded(b"default");

    const fn padded(text: &[u8]) -> Self {
        let mut bytes = [0; SPACE_NAME_BYTES_MAX];
        bytes.split_at_mut(text.len()).0.copy_from_slice(text);
        Self(bytes)
    }

    pub fn is_default(self) -> bool {
        self == Self::DEFAULT
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("it is ASCII").trim_end_matches('\0')
    }
}

impl Default for SpaceName {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// Capitals are refused, so that no two names differ only in case.
impl FromStr for SpaceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit();
        let is_name = text.len() <= SPACE_NAME_BYTES_MAX
            && text.bytes().next().is_some_and(is_plain)
            && text.bytes().all(|it| is_plain(it) || b"-_.".contains(&it));
        is_name.then(|| Self::padded(text.as_bytes())).ok_or_else(|| {
            format!(
                "{text:?} is no name for a space; use 1 to {SPACE_NAME_BYTES_MAX} of a-z, 0-9, `-`, \
                 `_` and `.`, with a letter or digit first"
            )
        })
    }
}

impl fmt::Display for SpaceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(formatter)
    }
}

impl fmt::Debug for SpaceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_directory_or_its_key() {
        let longest = "x".repeat(SPACE_NAME_BYTES_MAX);
        for name in ["a", "7", "ceph-eu_1.rbd", "default", &longest] {
            assert_eq!(name.parse::<SpaceName>().unwrap().as_str(), name);
        }
        for text in ["", ".", "..", "-a", "a/b", "a:b", "a b", "Ceph", "é", "a\0", &(longest + "x")]
        {
            assert!(text.parse::<SpaceName>().is_err(), "{text:?}");
        }
    }
}
