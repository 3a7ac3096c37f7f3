//! The store and cache nodes as real processes, under real block clients.

mod backups;
mod cluster;
mod durability;
mod encryption;
mod failover;
mod keys;
mod names;
mod outages;
mod protocol;
mod relay;
mod upkeep;
