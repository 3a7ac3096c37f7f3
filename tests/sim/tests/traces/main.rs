//! Scripted stories on virtual time, each for a case that a plainer rule gets wrong.

mod backup_first;
mod bulk;
mod cache;
mod granting;
mod handover;
mod lookout;
mod marks;
mod periods;
mod reconnect;
mod restart;
mod restore;
mod sessions;
mod standby;
