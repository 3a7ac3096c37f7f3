//! What is particular to RDMA, on real verbs. It runs in the guest of `scripts/soft-roce`, one
//! test at a time, since it reads counters of the whole device: see `scripts/test-rdma`.

#[path = "../e2e/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the end-to-end suite uses the rest")]
mod harness;

#[path = "../etcd/etcd.rs"]
#[allow(dead_code, reason = "the tests of etcd use the rest")]
mod etcd;

mod flow;
mod malformed;
mod peers;
mod remedies;
mod rig;
mod standby;
