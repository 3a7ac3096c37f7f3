//! A server on a real network: strangers, floods, exhaustion, and what an operator gets to see.

mod doctor;
mod eavesdropping;
mod encryption;
mod exhaustion;
mod frames;
mod keygen;
mod logs;
mod memory;
mod messages;
mod metrics;
mod quotas;
mod raw_session;
mod seccomp;
mod shortage;
mod slips;
mod spaces;
mod top;
mod waiting;
