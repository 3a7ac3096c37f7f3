//! Whether peers with keys encrypt what they say.

/// Whether connections go inside TLS 1.3. That takes [`Keys`](crate::Keys), and no certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encryption {
    /// Whenever there are keys and the peer is willing. Nobody in between can talk them out of it.
    #[default]
    Preferred,
    /// Always. A peer that has it off, or is of a release without it, is turned away.
    Required,
    /// Never, for a trusted fabric. Keys are proved all the same.
    Off,
}

impl Encryption {
    /// What to say if it cannot be had.
    #[doc(hidden)]
    pub fn check(self, has_keys: bool) -> Result<(), String> {
        if self == Self::Required && !has_keys {
            return Err("encryption is required, and that takes a key; make one with `heirlock keygen` and name it with --key-file".into());
        }
        Ok(())
    }
}
