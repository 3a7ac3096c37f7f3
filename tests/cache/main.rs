//! The store and cache nodes as real processes, under real block clients.

#[path = "../e2e/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the end-to-end suite uses the rest")]
mod harness;

mod cluster;
mod failover;
mod keys;
mod nbd;
mod protocol;
mod upkeep;
