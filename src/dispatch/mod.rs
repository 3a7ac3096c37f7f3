//! What a server's threads do in a turn, with no I/O and no clock. The server drives these cores
//! with sockets and channels, and the simulator and the tests drive the same ones from memory.
//!
//! ```text
//!                  ToWriter              ToShard, Handover
//! record writer ◄──────────► ControlCore ─────────────────► ShardCore, one to a shard
//!                 ToControl  ├ Handshakes ◄──────────────── ├ Handshakes, for RDMA
//!                            ├ Roster         ToControl     ├ Shard
//!                            ├ Following, on a standby      └ Replicas, on a standby
//!                            └ Lookouts, on a standby
//! ```

mod control;
mod following;
mod handshakes;
mod lookouts;
mod mail;
mod replicas;
mod shard;
mod uplink;

pub use control::{ControlCore, ControlStats};
pub use handshakes::{Admitted, Handshakes, WARNING_INTERVAL};
pub use mail::{FromControl, Handover, ToControl, ToShard, ToWriter};
pub use shard::{ShardCore, ShardStats};
