//! The words that every other module speaks. Imports nothing from the rest of the crate.

#[allow(missing_docs)]
mod address;
#[cfg(feature = "server")]
mod cycles;
mod grant;
mod ids;
#[allow(missing_docs)]
pub mod limits;
mod lock_id;
#[allow(missing_docs)]
mod lock_names;
mod member;
mod mode;
mod range;
#[cfg(feature = "server")]
#[allow(missing_docs)]
mod settings;
#[allow(missing_docs)]
mod space;
#[allow(missing_docs)]
mod time;

pub use address::{Address, Origin, SocketPath};
#[cfg(feature = "server")]
pub use cycles::cycles;
pub use grant::{Extent, Grant, Refusal, Value};
pub use ids::{
    Backup, ClusterId, Epoch, Life, NodeId, RESTORE_NODE, SessionId, TEMPORARY_NODES, Token,
};
pub use lock_id::LockId;
pub use lock_names::LockNames;
pub use member::{Label, LockState, Member, Party};
pub use mode::{Mode, ModeSet, ParseModeError};
pub use range::{ByteRange, ParseRangeError};
#[cfg(feature = "server")]
pub use settings::{RecoveryScope, SettingChanges, SpaceSettings};
pub use space::SpaceName;
pub use time::{CoarseTime, Time};
