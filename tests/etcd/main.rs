//! Standby servers on a real etcd of one member, on loopback. `scripts/drill` has the partitions.

#[path = "../e2e/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the end-to-end suite uses the rest")]
mod harness;

mod etcd;
mod failover;
mod migration;
mod record;
mod security;
