//! Starts real processes, and waits for what they say. It knows the product only from outside: by
//! its command line and its sockets. Whatever goes wrong is a panic.

#![allow(missing_docs, reason = "only this repository uses it")]

mod address;
mod agent;
mod binary;
mod environment;
pub mod etcd;
mod hosts;
pub mod http;
mod json;
mod keyring;
pub mod nbd;
mod process;
pub mod proxy;
mod raw;
pub mod restores;
pub mod scene;
mod server;
mod shell;
mod terminal;
mod wait;

pub use address::{Listeners, free_addresses, own_host};
pub use agent::{Agent, stand_in};
pub use binary::{Binary, heirlock};
pub use environment::{LONG_LEASE, patience, scaled, short_lease};
pub use etcd::Etcd;
pub use hosts::Hosts;
pub use http::get;
pub use json::{assert_fits, fits, token};
pub use keyring::Keyring;
pub use process::{Outcome, Process, command, under};
pub use raw::Raw;
pub use server::Server;
pub use shell::Shell;
pub use terminal::Terminal;
pub use wait::{eventually, wait_for, wait_until};
