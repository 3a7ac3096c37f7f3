//! The clients' processes, and their histories as they grow.

use std::collections::BTreeSet;
use std::env;
use std::fs::File;
use std::io::{BufRead, BufReader};

use fastrand::Rng;
use heirlock_soak::daemon::Daemon;
use heirlock_soak::wait::Waiter;

use crate::check::is_served;
use crate::client::{CLIENTS, CONTENDED, kept_by};
use crate::history::{self, Entry, Event, now};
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
    pub fn start(network: &mut Network, servers: &str, rng: &mut Rng) -> anyhow::Result<Self> {
        let hosts = network.add_hosts("client", CLIENTS)?;
        let start = |(index, host): (usize, &Host)| {
            let file = BufReader::new(File::create_new(history::file_of(index))?);
            let words = format!("client {index} {} {servers}", rng.u64(..));
            let daemon = host.start(env::current_exe()?, &words, 0)?;
            let (line, history, held) = Default::default();
            Ok(Client { daemon, file, line, history, held, in_jeopardy: false })
        };
        let clients = hosts.iter().enumerate().map(start).collect::<anyhow::Result<_>>()?;
        Ok(Self { hosts, clients })
    }

    /// Waits until all but these clients have their own locks, and are served the others anew.
    pub fn await_grants(&mut self, except: &[usize], waiter: &Waiter) -> anyhow::Result<()> {
        let since = now();
        self.await_all("to be granted its locks", waiter, |index, client| {
            except.contains(&index)
                || kept_by(index).all(|lock| client.held.contains(&lock))
                    && CONTENDED
                        .into_iter()
                        .all(|lock| is_served(&client.history, lock, since..now()))
        })
    }

    pub fn await_jeopardy(&mut self, waiter: &Waiter) -> anyhow::Result<()> {
        self.await_all("to be in jeopardy", waiter, |_, client| client.in_jeopardy)
    }

    /// Kills the clients, and gives their histories.
    pub fn finish(mut self) -> anyhow::Result<Vec<Vec<Entry>>> {
        for client in &mut self.clients {
            // One that has ended by itself still has a history.
            let _ = client.daemon.kill();
        }
        self.clients.iter_mut().try_for_each(Client::catch_up)?;
        Ok(self.clients.into_iter().map(|client| client.history).collect())
    }

    fn await_all(
        &mut self,
        what: &str,
        waiter: &Waiter,
        is_done: impl Fn(usize, &Client) -> bool,
    ) -> anyhow::Result<()> {
        waiter.until(&format!("each client {what}"), || {
            for client in &mut self.clients {
                client.daemon.running()?;
                client.catch_up()?;
            }
            Ok(self.clients.iter().enumerate().all(|(index, client)| is_done(index, client)))
        })
    }
}

impl Client {
    fn catch_up(&mut self) -> anyhow::Result<()> {
        while self.file.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            let entry: Entry = serde_json::from_str(&self.line)?;
            match entry.1 {
                Event::Granted { lock, .. } => _ = self.held.insert(lock),
                Event::Released { lock } | Event::Vanished { lock } => _ = self.held.remove(&lock),
                Event::Jeopardy => self.in_jeopardy = true,
                Event::Joined { .. } | Event::Resumed => self.in_jeopardy = false,
                Event::Lost { .. } => self.held.clear(),
                Event::Trusted { .. } => {}
            }
            self.history.push(entry);
            self.line.clear();
        }
        Ok(())
    }
}
