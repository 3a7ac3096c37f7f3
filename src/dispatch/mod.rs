//! What a server's threads do in a turn, with no I/O and no clock. The server drives these cores
//! with sockets and channels, and the simulator and the tests drive the same ones from memory.
//!
//! ```text
//!                  ToWriter                  ToShard, Handover
//! record writer ◄──────────► ControlCore ─────────────────────► ShardCore, one to a shard
//!                 ToControl  ├ Handshakes ◄──────────────────── ├ Handshakes, for RDMA
//!                 ToServer   ├ Desk             ToControl       └ Tenant, one to a space
//!                            └ Duty, one to a space               ├ Shard
//!                              ├ Roster                           └ Replicas, on a standby
//!                              ├ Following, on a standby
//!                              └ Lookouts, on a standby
//! ```

mod control;
mod desk;
mod duty;
mod following;
mod handshakes;
mod lookouts;
mod mail;
mod replicas;
mod shard;
mod shares;
mod spaces;
mod tenant;
mod uplink;

pub use control::{ControlCore, ControlStats};
pub use desk::Ticket;
pub use duty::DutyStats;
pub use handshakes::{Admitted, Handshakes, WARNING_INTERVAL};
pub use mail::{FromControl, Handover, ToControl, ToServer, ToShard, ToWriter};
pub use shard::{ShardCore, ShardStats};
pub use spaces::SpaceId;
pub use tenant::TenantStats;

/// Has the log say which space is meant, unless that is `default`.
pub fn span_of(space: crate::model::SpaceName) -> tracing::Span {
    if space.is_default() {
        tracing::Span::none()
    } else {
        tracing::error_span!("space", name = %space)
    }
}
