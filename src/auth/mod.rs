//! Who gets in: keys, and the exchange in which two peers show each other that they share one,
//! and the TLS session that it is bound to.
//!
//! Only [`Keys`] touches a file. State machines take its [`KeyRing`], and their [`Nonces`].

mod encryption;
#[allow(missing_docs)]
mod exchange;
#[allow(missing_docs)]
mod key;
mod keys;
#[allow(missing_docs)]
mod ring;
#[allow(missing_docs)]
mod tunnel;

pub use encryption::Encryption;
pub use exchange::{Challenge, Denial, Expectation, Nonce, Nonces, Response};
pub use key::{Key, Scope};
pub use keys::{KeyError, Keys, keys_with, keys_within, with_reload};
pub use ring::KeyRing;
pub use tunnel::{Binding, Broken, Tunnel};
