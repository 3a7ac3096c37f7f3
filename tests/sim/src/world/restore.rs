//! Putting an old copy of the record back, and what a server makes of one (R8).

use std::time::Duration;

use heirlock::internals::model::{Epoch, Time};
use heirlock::internals::record::Record;
use heirlock::internals::wire::{ControlReply, Fault, Frame, Message, Rejection, Route};

use super::net::{Dialer, LinkId};
use super::server::Host;
use super::{ClientId, Step, World};

/// The only client that can reach a server, and only its control thread, until the record is known
/// for an old copy.
pub struct Witness {
    pub client: ClientId,
    pub was_renewed: bool,
    pub was_dismissed: bool,
}

impl<Alarm> World<Alarm> {
    /// Stops every server, and returns the record that `copy` replaces.
    pub fn put_back(&mut self, copy: Record, silent: bool) -> Record {
        for host in self.hosts() {
            self.latest = host;
            self.crash_server(silent);
        }
        self.note(format_args!("the record goes back to write {} of {}", copy.writes, copy.epoch));
        std::mem::replace(&mut self.disk.record, copy)
    }

    /// What `heirlock record restored` does.
    pub fn declare_restored(&mut self) {
        self.note(format_args!("the operator declares the record restored"));
        self.disk.record.declare_restored();
        self.depose();
    }

    pub fn admit_only(&mut self, client: ClientId) {
        self.note(format_args!("only {client} can reach a server"));
        self.witness = Some(Witness { client, was_renewed: false, was_dismissed: false });
    }

    pub(super) fn is_admitted(&self, link: LinkId) -> bool {
        let link = &self.links[link];
        self.witness.as_ref().is_none_or(|it| {
            (Dialer::Client(it.client), Route::Control) == (link.dialer, link.route)
        })
    }

    pub(super) fn watch_witness(&mut self, frame: &Frame, body: &[u8]) {
        let Some(witness) = &mut self.witness else { return };
        witness.was_renewed |=
            matches!(ControlReply::decode(frame, body), Ok(ControlReply::Renewed(_)));
        witness.was_dismissed |=
            Rejection::decode(frame, body).is_ok_and(|it| it.fault == Fault::UnknownSession);
    }

    /// Starts the last write of a term whose record a client has proved old.
    pub(super) fn write_disproved(&mut self, host: Host, epoch: Epoch, record: Record) {
        self.note(format_args!("a client has seen more than server {host}'s record has"));
        self.server(host).writing = Some(record);
        let end = self.now + self.delay(self.setup.write_time);
        self.schedule(end, Step::Written(host, epoch));
    }

    pub(super) fn finish_disproved(
        &mut self,
        host: Host,
        epoch: Epoch,
        record: Record,
        fails: bool,
    ) {
        if fails {
            self.server(host).writing = Some(record);
            return self.schedule(self.now + Duration::from_millis(50), Step::Written(host, epoch));
        }
        self.disproofs += 1;
        self.disk.record = record;
        self.server(host).leave_term();
        match self.setup.etcd_lease {
            Some(_) => self.depose(),
            None => self.begin_term(host, Duration::ZERO, Time::NEVER),
        }
    }
}
