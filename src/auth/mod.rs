//! Who gets in: keys, and the exchange in which two peers show each other that they share one.

mod exchange;
mod key;
mod keys;

pub use exchange::{Challenge, Denial, Expectation};
pub use key::{Key, Scope};
pub use keys::{KeyError, Keys};
