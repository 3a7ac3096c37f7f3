//! The real NBD server, among stand-ins for what it uses of the cache.

#[path = "../../../../../src/bin/heirlock/reference/nbd/mod.rs"]
pub mod nbd;
pub mod net;

pub const STRIPE_BYTES: usize = 64 << 10;
