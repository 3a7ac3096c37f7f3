//! Standby servers on a real etcd of one member, on loopback. The drill has the partitions.

mod failover;
mod lookout;
mod migration;
mod pages;
mod record;
mod restore;
mod security;
