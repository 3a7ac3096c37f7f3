//! The clients' processes, and their histories as they grow.

use std::collections::BTreeSet;
use std::env;
use std::fs::File;
use std::io::{BufRead, BufReader};

use fastrand::Rng;
use heirlock_harness::{command, wait_until};

use super::check::is_served;
use super::client::{CONTENDED, kept_by};
use super::history::{self, Entry, Event, Time, now};
use crate::daemon::Daemon;
use crate::network::{Host, Network};

pub struct Load {
    pub hosts: Vec<Host>,
    clients: Vec<Client>,
}

struct Client {
    daemon: Daemon,
    file: BufReader<File>,
    /// As much of the next line as has been written.
    line: String,
    history: Vec<Entry>,
    held: BTreeSet<u32>,
    in_jeopardy: bool,
}

impl Load {
    pub fn start(
        network: &mut Network,
        servers: &str,
        space: &str,
        clients: usize,
        rng: &mut Rng,
    ) -> Self {
        let hosts = network.add_hosts(space, clients);
        let start = |(index, host): (usize, &Host)| {
            let file = BufReader::new(File::create_new(history::file_of(space, index)).unwrap());
            let words = format!("drill-client {space} {index} {clients} {} {servers}", rng.u64(..));
            let daemon = host.start(&command(env::current_exe().unwrap(), &words), 0);
            let (line, history, held) = Default::default();
            Client { daemon, file, line, history, held, in_jeopardy: false }
        };
        let clients = hosts.iter().enumerate().map(start).collect();
        Self { hosts, clients }
    }

    /// Waits until all but these clients have their own locks, and are served the others anew.
    pub fn await_grants(&mut self, except: &[usize]) {
        self.await_grants_since(now(), except)
    }

    pub fn await_grants_in_all(loads: &mut [Self]) {
        let since = now();
        loads.iter_mut().for_each(|load| load.await_grants_since(since, &[]))
    }

    fn await_grants_since(&mut self, since: Time, except: &[usize]) {
        self.await_all("to be granted its locks", |index, client| {
            except.contains(&index)
                || kept_by(index).all(|lock| client.held.contains(&lock))
                    && CONTENDED
                        .into_iter()
                        .all(|lock| is_served(&client.history, lock, since..now()))
        })
    }

    pub fn await_jeopardy(&mut self) {
        self.await_all("to be in jeopardy", |_, client| client.in_jeopardy)
    }

    pub fn count(&self, is: fn(&Event) -> bool) -> usize {
        self.clients.iter().flat_map(|client| &client.history).filter(|it| is(&it.1)).count()
    }

    /// Kills the clients, and gives their histories.
    pub fn finish(&mut self) -> Vec<Vec<Entry>> {
        for client in &mut self.clients {
            // One that has ended by itself still has a history.
            if client.daemon.process.status().is_none() {
                client.daemon.kill();
            }
        }
        self.clients.iter_mut().for_each(Client::catch_up);
        self.clients.iter().map(|client| client.history.clone()).collect()
    }

    fn await_all(&mut self, what: &str, is_done: impl Fn(usize, &Client) -> bool) {
        wait_until(&format!("each client {what}"), || {
            for client in &mut self.clients {
                client.daemon.assert_running();
                client.catch_up();
            }
            self.clients.iter().enumerate().all(|(index, client)| is_done(index, client))
        })
    }
}

impl Client {
    fn catch_up(&mut self) {
        while self.file.read_line(&mut self.line).unwrap() > 0 && self.line.ends_with('\n') {
            let entry: Entry = serde_json::from_str(&self.line).unwrap();
            match entry.1 {
                Event::Granted { lock, .. } => _ = self.held.insert(lock),
                Event::Released { lock } | Event::Vanished { lock } => _ = self.held.remove(&lock),
                Event::Jeopardy => self.in_jeopardy = true,
                Event::Joined { .. } | Event::Resumed => self.in_jeopardy = false,
                Event::Lost { .. } => self.held.clear(),
                Event::Trusted { .. } | Event::KnowledgeLost => {}
            }
            self.history.push(entry);
            self.line.clear();
        }
    }
}
