//! The real NBD server, among stand-ins for what it uses of the cache.

#[path = "../../../../../src/bin/heirlock/reference/nbd/mod.rs"]
pub mod nbd;
pub mod net;
#[allow(dead_code)]
#[path = "../../../../../src/bin/heirlock/reference/patch.rs"]
pub mod patch;

pub const STRIPE_BYTES: usize = 64 << 10;
