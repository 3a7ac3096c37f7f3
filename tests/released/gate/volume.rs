//! Today's store opens the release's volume. Each store gets cache nodes of its own build, since
//! the calls between them are not promised.

use std::path::Path;

use heirlock_harness::nbd::Nbd;
use heirlock_harness::{Binary, Listeners, Process, Server, token};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::keys::Keys;
use crate::{released, today};

const STRIPE: usize = 64 << 10;

#[test]
fn the_released_volume_keeps_its_data_its_locks_and_its_fences() {
    let (keys, directory) = (Keys::released(), TempDir::new().unwrap());
    let file = directory.path().join("volume");
    // Tokens start from the clock, so the first server's are stale beside the second's.
    let [stale, current] =
        [(); 2].map(|()| Server::start_with(&released(), Listeners::fresh(), &keys.cluster()));
    let first_token = |server: &Server| {
        token(&server.script(&format!("--json {}", keys.node(9)), "acquire 0 ex\n").rows()[1])
    };
    assert!(first_token(&stale) < first_token(&current));
    let locks = || {
        let rows = current.rows(&format!("locks {}", keys.cluster()));
        let mut ids =
            Vec::from_iter(rows.as_array().unwrap().iter().map(|it| it["lock"].to_string()));
        ids.sort();
        ids
    };

    let data = Vec::from_iter((0..3 * STRIPE).map(|it| (it % 251) as u8));
    let mut old = Export::start(&released(), &file, "--size 1MiB", &current, &keys);
    old.nbd.write(0, &data).unwrap().unwrap();
    let old_locks = locks();
    old.stop();

    let (mut store, mut node) = Export::spawn(&today(), &file, "", &stale, &keys);
    node.wait().fails(1, "no write could be flushed");
    store.end_with(Signal::TERM);

    let mut new = Export::start(&today(), &file, "", &current, &keys);
    assert!(new.nbd.read(0, data.len()).unwrap().unwrap() == data, "the data differs");
    assert_eq!(locks(), old_locks, "the volume's id is part of its locks' ids");
}

/// A store, a cache node that writes through to it, and a client of that node.
struct Export {
    nbd: Nbd,
    node: Process,
    store: Process,
}

impl Export {
    fn start(binary: &Binary, file: &Path, size: &str, server: &Server, keys: &Keys) -> Self {
        let (store, mut node) = Self::spawn(binary, file, size, server, keys);
        Self { nbd: Nbd::connect(address(&mut node)).unwrap(), node, store }
    }

    /// The store and the node.
    fn spawn(
        binary: &Binary,
        file: &Path,
        size: &str,
        server: &Server,
        keys: &Keys,
    ) -> (Process, Process) {
        let words = format!("store --listen 127.0.0.1:0 {size} {} --file", keys.of("--volume"));
        let mut store = Process::spawn(binary.command(&words).arg(file));
        let node = Process::spawn(&mut binary.command(&format!(
            "cache-node --server {} --store {} --nbd-listen 127.0.0.1:0 --lease 60s {}",
            server.url,
            address(&mut store),
            keys.node(1)
        )));
        (store, node)
    }

    fn stop(mut self) {
        self.node.end_with(Signal::TERM).succeeds();
        self.store.end_with(Signal::TERM);
    }
}

fn address(process: &mut Process) -> String {
    process.next_line().unwrap().split_once("://").unwrap().1.to_owned()
}
