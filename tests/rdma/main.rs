//! What is particular to RDMA, on real verbs. It runs in the guest of `scripts/soft-roce`, one
//! test at a time, since it reads counters of the whole device: see `scripts/test-rdma`.

mod cards;
mod flow;
mod malformed;
mod peers;
mod remedies;
mod rig;
mod standby;
