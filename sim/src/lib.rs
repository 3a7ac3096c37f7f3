//! Heirlock's real shard, roster, client and codec on virtual time.

pub mod world;
