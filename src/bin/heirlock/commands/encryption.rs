//! The flags that say whether connections are encrypted.

use clap::builder::BoolishValueParser;
use heirlock::{Encryption, Error};

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Flags {
    /// Turn away every peer that does not encrypt. It takes a --key-file
    #[arg(long, global = true, env = "HEIRLOCK_REQUIRE_ENCRYPTION")]
    #[arg(value_parser = BoolishValueParser::new())]
    require_encryption: bool,

    /// Prove the keys but do not encrypt, for a trusted fabric
    #[arg(long, global = true, env = "HEIRLOCK_PLAINTEXT")]
    #[arg(value_parser = BoolishValueParser::new())]
    plaintext: bool,
}

impl Flags {
    /// Not left to clap, for which a variable that is set to `false` conflicts too.
    pub fn choice(&self) -> Result<Encryption, Error> {
        match (self.require_encryption, self.plaintext) {
            (false, false) => Ok(Encryption::Preferred),
            (true, false) => Ok(Encryption::Required),
            (false, true) => Ok(Encryption::Off),
            (true, true) => Err(Error::Config(
                "--require-encryption and --plaintext contradict each other; give one of them"
                    .into(),
            )),
        }
    }
}
