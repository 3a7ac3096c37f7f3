//! Standby servers on a real etcd of one member, on loopback. The drill has the partitions.

mod encryption;
mod failover;
mod handover;
mod lookout;
mod migration;
mod names;
mod pages;
#[path = "../operations/raw_session.rs"]
#[allow(dead_code, reason = "another suite uses the rest")]
mod raw_session;
mod readiness;
mod record;
mod replicate;
mod restore;
mod run;
mod security;
mod spaces;
mod thrift;
