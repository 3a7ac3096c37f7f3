//! A server on a real network: strangers, floods, exhaustion, and what an operator gets to see.

#[path = "../e2e/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the end-to-end suite uses the rest")]
mod harness;

mod eavesdropping;
mod exhaustion;
mod keygen;
mod logs;
mod metrics;
mod quotas;
mod seccomp;
mod top;
