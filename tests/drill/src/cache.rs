//! A cache node dies together with the active server, and its writes must survive.

use std::fs;
use std::io::read_to_string;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use heirlock_soak::wait::Waiter;
use rustix::process::Signal;

use crate::client::LEASE;
use crate::cluster::Cluster;
use crate::network::Host;

pub const NAME: &str = "kill a cache node and the active server together";

const VOLUME: &str = "volume";
const BYTES: usize = 1 << 20;
const PATTERN: u8 = 0xab;

pub fn inflict(cluster: &mut Cluster, waiter: &Waiter) -> anyhow::Result<()> {
    let mut host = |name: &str| cluster.network.add_host(name.into());
    let (store, writer, backup, reader) =
        (host("store")?, host("writer")?, host("backup")?, host("reader")?);
    let (program, servers) = (cluster.servers.program.clone(), cluster.servers.urls());
    let start_node = |host: &Host, node: u32, flags: &str| {
        let words = format!(
            "cache-node --node {node} --server {servers} --insecure --store {}:7430 \
             --nbd-listen {address}:10809 --mirror-listen {address}:7440 --lease {}s \
             --flush-interval 1h --log-level info {flags}",
            store.address,
            LEASE.as_secs(),
            address = host.address,
        );
        host.start(&program, &words, 2)
    };
    let keep = format!("store --listen {}:7430 --insecure --file {VOLUME}", store.address);
    let _store = store.start(&program, &format!("{keep} --size {BYTES}"), 1)?;
    let _backup = start_node(&backup, 102, "")?;
    let _reader = start_node(&reader, 103, "")?;
    let mut doomed = start_node(&writer, 101, &format!("--backup 102@{}:7440", backup.address))?;
    // Until then it writes through.
    waiter.until("the writer to mirror", || {
        doomed.running()?;
        Ok(fs::read_to_string("writer.log")?.contains("mirroring"))
    })?;
    qemu_io(&writer, "write", waiter)?;

    let active = cluster.servers.await_pair(waiter)?.server;
    let server = &mut cluster.servers.daemons[active];
    // Frozen first, the server cannot learn of the node's death before its own.
    server.signal(Signal::STOP)?;
    doomed.kill()?;
    ensure!(!fs::read(VOLUME)?.contains(&PATTERN), "the store had the data before the crash");
    server.kill()?;

    qemu_io(&reader, "read", waiter)?;
    ensure!(fs::read(VOLUME)? == vec![PATTERN; BYTES], "the store's file lacks the data");
    server.restart()
}

/// Writes the pattern over the whole volume, or reads and compares it.
fn qemu_io(node: &Host, verb: &str, waiter: &Waiter) -> anyhow::Result<()> {
    let mut command = Command::new("qemu-io");
    command.args(["-f", "raw", &format!("nbd://{}:10809", node.address)]);
    command.args(["-c", &format!("{verb} -P {PATTERN} 0 {BYTES}")]);
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = command.spawn().context("cannot run qemu-io")?;
    waiter.until(&format!("qemu-io to {verb}"), || Ok(child.try_wait()?.is_some()))?;
    let said = read_to_string(child.stdout.take().expect("it is piped"))?;
    ensure!(child.wait()?.success() && !said.contains("failed"), "qemu-io cannot {verb}: {said}");
    Ok(())
}
