//! The store and cache nodes as real processes, under real block clients.

mod cluster;
mod failover;
mod keys;
mod names;
mod protocol;
mod upkeep;
