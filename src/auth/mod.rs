//! Who gets in: keys, and the exchange in which two peers show each other that they share one.
//!
//! Only [`Keys`] touches a file. State machines take its [`KeyRing`], and their [`Nonces`].

#[allow(missing_docs)]
mod exchange;
#[allow(missing_docs)]
mod key;
mod keys;
#[allow(missing_docs)]
mod ring;

pub use exchange::{Challenge, Denial, Expectation, Nonce, Nonces};
pub use key::{Key, Scope};
pub use keys::{KeyError, Keys, with_reload};
pub use ring::KeyRing;
