//! What the soak shares with the drill: running real processes, and waiting for them.

pub mod daemon;
pub mod wait;
