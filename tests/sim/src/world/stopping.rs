//! A planned stop or move, and the table that a stop leaves in the state directory (R6).

use std::sync::Arc;

use heirlock::internals::dispatch::{SpaceId, ToControl};
use heirlock::internals::replica::saved::{self, Piece};
use heirlock::internals::replica::{PassedTable, Stamp};

use super::World;
use super::server::{Host, Mail, address_of};

pub struct SavedTable {
    pub bytes: Vec<u8>,
    /// If so, the next start must be able to read it.
    pub is_intact: bool,
}

pub enum Stopping {
    Parting,
    /// With so many shards to go.
    Saving(Stamp, usize, Vec<Piece>),
    Over,
}

impl<Alarm> World<Alarm> {
    /// Sends the server that was elected last a SIGTERM.
    pub fn stop_server(&mut self) {
        let host = self.latest;
        if let Some(server) = self.servers[host].as_mut().filter(|it| it.stopping.is_none()) {
            server.stopping = Some(Stopping::Parting);
            self.note(format_args!("server {host} is told to stop"));
            self.post(host, Mail::Control(ToControl::Stop));
        }
    }

    /// Has the server that was elected last hand over to the other, or calls that off (T4).
    pub fn move_space(&mut self, is_wanted: bool) {
        let host = self.latest;
        if self.servers[host].is_some() {
            self.note(format_args!("server {host} is told to move: {is_wanted}"));
            self.post(
                host,
                Mail::Control(ToControl::MoveTo(is_wanted.then(|| address_of(1 - host)))),
            );
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.servers.iter().flatten().any(|server| server.stopping.is_some())
    }

    /// Flips a bit of each saved table, or cuts it short.
    pub fn damage_saved_tables(&mut self) {
        for table in self.saved_tables.iter_mut().flatten().filter(|it| it.is_intact) {
            let index = self.random.usize(..table.bytes.len());
            match self.random.bool() {
                true => table.bytes[index] ^= 1 << self.random.u8(..8),
                false => table.bytes.truncate(index),
            }
            table.is_intact = false;
        }
    }

    /// The file stays, as it does if a server dies while it starts. So every later start meets it.
    pub(super) fn read_saved_table(&self, host: Host) -> Option<Arc<PassedTable>> {
        let SavedTable { bytes, is_intact } = self.saved_tables[host].as_ref()?;
        let table = saved::read(&bytes[..], 0, usize::MAX);
        assert_eq!(table.is_ok(), *is_intact, "a table is read whole or not at all");
        table.ok().map(Arc::new)
    }

    pub(super) fn handle_stopped(&mut self, host: Host, stamp: Option<Stamp>) {
        let server = self.server(host);
        let shards = stamp.map_or(0, |_| server.shards.len());
        server.stopping =
            Some(stamp.map_or(Stopping::Over, |it| Stopping::Saving(it, shards, Vec::new())));
        (0..shards).for_each(|shard| self.post(host, Mail::Save(shard)));
    }

    pub(super) fn save_shard(&mut self, host: Host, shard: usize) {
        let server = self.servers[host].as_mut().expect("the server runs");
        let Some(Stopping::Saving(stamp, left, pieces)) = &mut server.stopping else {
            unreachable!("it was asked to");
        };
        server.shards[shard].save(
            SpaceId::DEFAULT,
            |piece| pieces.push(piece),
            &mut server.threads[shard + 1].out,
        );
        *left -= 1;
        if *left == 0 {
            let mut bytes = Vec::new();
            let is_whole = saved::write(*stamp, server.shards.len(), pieces.drain(..), &mut bytes);
            self.saved_tables[host] =
                is_whole.expect("memory takes it").then_some(SavedTable { bytes, is_intact: true });
            server.stopping = Some(Stopping::Over);
        }
    }

    pub(super) fn exit_if_stopped(&mut self, host: Host) {
        if let Some(Stopping::Over) = self.server(host).stopping {
            self.end_server(host, false);
            self.resign(host);
        }
    }
}
