//! Heirlock
mod client;
mod model;
mod table;
mod wire;

pub use client::{Config, Connection, Error, Event, Held, Release, Request};
pub use model::{
    Backup, Grant, LockId, Mode, NodeId, ParseModeError, Refusal, SessionId, Token, Value,
};
