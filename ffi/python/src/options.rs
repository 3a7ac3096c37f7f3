//! Joining.

use std::path::PathBuf;
use std::time::Duration;

use heirlock::{Backup, Config, Encryption, Error, Keys, NodeId};
use pyo3::prelude::*;

use crate::client::Client;
use crate::convert::Wrap;
use crate::failure::{Outcome, usage};
use crate::hooks;
use crate::operation::Operation;

/// Gives the join, and the first of the hooks' [chores](hooks::install).
#[pyfunction]
#[pyo3(signature = (
    servers, *, flushes, invalidates, space = None, node = None, backup = None, lease = None,
    recall_timeout = None, connect_timeout = None, cluster = None, key_file = None,
    encryption = None, program = None, cache_capacity = None, spin = None,
))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn connect(
    py: Python<'_>,
    servers: &str,
    flushes: bool,
    invalidates: bool,
    space: Option<&str>,
    node: Option<NodeId>,
    backup: Option<Wrap<Backup>>,
    lease: Option<Wrap<Duration>>,
    recall_timeout: Option<Wrap<Duration>>,
    connect_timeout: Option<Wrap<Duration>>,
    cluster: Option<&str>,
    key_file: Option<PathBuf>,
    encryption: Option<&str>,
    program: Option<&str>,
    cache_capacity: Option<usize>,
    spin: Option<Wrap<Duration>>,
) -> Outcome<(Operation, Operation)> {
    let keys = key_file.map(Keys::from_file).transpose().map_err(Error::from)?;
    let mut config = Config::new(servers);
    config = set(config, Config::space, space);
    config = set(config, Config::node, node);
    config = set(config, Config::backup, backup.map(|it| it.0));
    config = set(config, Config::lease, lease.map(|it| it.0));
    config = set(config, Config::recall_timeout, recall_timeout.map(|it| it.0));
    config = set(config, Config::connect_timeout, connect_timeout.map(|it| it.0));
    config = set(config, Config::cluster, cluster.map(parse_cluster).transpose()?);
    config = set(config, Config::keys, keys);
    config = set(config, Config::encryption, encryption.map(parse_encryption).transpose()?);
    config = set(config, Config::program, program);
    let builder = heirlock::Client::builder(config);
    let builder = set(builder, heirlock::ClientBuilder::cache_capacity, cache_capacity);
    let builder = set(builder, heirlock::ClientBuilder::spin, spin.map(|it| it.0));
    let (builder, chores) = hooks::install(builder, flushes, invalidates);
    let join = py.detach(|| builder.start());
    Ok((Operation::new(async { join.await.map(Client::new) }), chores))
}

fn set<B, T>(builder: B, setter: impl FnOnce(B, T) -> B, value: Option<T>) -> B {
    match value {
        Some(value) => setter(builder, value),
        None => builder,
    }
}

fn parse_cluster(text: &str) -> Outcome<u128> {
    u128::from_str_radix(text, 16)
        .map_err(|_| usage(format!("{text:?} names no cluster; `heirlock status` shows the id")))
}

fn parse_encryption(text: &str) -> Outcome<Encryption> {
    match text {
        "preferred" => Ok(Encryption::Preferred),
        "required" => Ok(Encryption::Required),
        "off" => Ok(Encryption::Off),
        _ => Err(usage(format!("encryption is 'preferred', 'required' or 'off', not {text:?}"))),
    }
}
