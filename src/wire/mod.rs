//! The protocol: frames, and the typed messages that they carry. `docs/protocol.md` specifies it.

pub mod agent;
#[cfg(feature = "server")]
pub mod change;
mod control;
#[cfg(feature = "server")]
mod deframer;
mod fault;
mod frame;
mod greeting;
mod handshake;
mod locking;
mod members;
#[cfg(feature = "server")]
pub mod operator;
mod ranged;
mod redirect;
#[cfg(feature = "server")]
pub mod spaces;
#[cfg(feature = "server")]
pub mod standby;
#[cfg(all(test, feature = "server"))]
mod tests;
#[cfg(feature = "server")]
mod tunneled;

pub use control::{ControlReply, ControlRequest, Receipt, Verdict};
#[cfg(feature = "server")]
pub use deframer::{Batch, Deframer, first_frame_bytes};
pub use fault::{Fault, Rejection};
pub use frame::{Frame, Message, Opcode, split_frame};
pub use greeting::{Greeting, Heard};
pub use handshake::{Credential, Features, Hello, Role, Route, Welcome};
pub use locking::{Ask, Lowering, PlainRequest, Restatement, ShardReply, ShardRequest};
pub use members::{Inspection, LockRemark, MemberNews, MemberRequest};
pub use ranged::{RangeFrame, Ranged};
pub use redirect::{Redirect, Unready};
#[cfg(feature = "server")]
pub use tunneled::Tunneled;
