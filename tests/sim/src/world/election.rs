//! A model of etcd, and of the servers' dealings with it (R5).

use std::time::Duration;

use heirlock::internals::dispatch::ToControl;
use heirlock::internals::model::limits::DRIFT_MARGIN_DIVISOR;
use heirlock::internals::model::{Epoch, Life, Time};
use heirlock::internals::wire::Redirect;

use super::server::{Host, Mail, address_of};
use super::{Step, World};

#[derive(Default)]
pub struct Etcd {
    /// The `active` key, and when its lease runs out.
    active: Option<(Host, Epoch, Time)>,
    /// By host.
    vacant_since: [Option<Time>; 2],
    cut_off_until: [Time; 2],
    next_call: [Time; 2],
}

impl<Alarm> World<Alarm> {
    /// Keeps the active server from etcd for a while, but not from its clients.
    pub fn cut_off_from_etcd(&mut self, duration: Duration) {
        let host = self.latest;
        self.note(format_args!("server {host} is cut off from etcd for {duration:?}"));
        self.etcd.cut_off_until[host] = self.now + duration;
    }

    /// Removes the `active` key before its time, as an operator or etcd itself may.
    pub fn depose(&mut self) {
        self.note(format_args!("the active server's key is deleted"));
        self.etcd.active = None;
    }

    /// Whether a server that has been succeeded still takes itself for the active one.
    pub fn has_two_active_servers(&self) -> bool {
        self.servers.iter().all(|it| it.as_ref().is_some_and(|it| it.control.is_active()))
    }

    /// The guard on every write.
    pub(super) fn may_write(&self, epoch: Epoch) -> bool {
        self.setup.etcd_lease.is_none()
            || self.etcd.active.is_some_and(|(_, active, _)| active == epoch)
    }

    pub(super) fn is_cut_off(&self, host: Host) -> bool {
        self.now < self.etcd.cut_off_until[host]
    }

    /// What a server does as it exits in good order.
    pub(super) fn resign(&mut self, host: Host) {
        let is_heard = !self.is_cut_off(host);
        self.etcd.active.take_if(|&mut (active, ..)| active == host && is_heard);
    }

    pub(super) fn consult_etcd_soon(&mut self, host: Host) {
        self.etcd.next_call[host] = self.now + self.delay(self.setup.write_time);
        self.schedule(self.etcd.next_call[host], Step::Etcd(host));
    }

    pub(super) fn handle_call_due(&mut self, host: Host) {
        if self.etcd.next_call[host] == self.now && self.servers[host].is_some() {
            self.consult_etcd(host);
        }
    }

    /// A server renews its lease, is elected or stands by.
    pub(super) fn consult_etcd(&mut self, host: Host) {
        let (lease, now) = (self.setup.etcd_lease.expect("there is an election"), self.now);
        self.etcd.next_call[host] = now + lease / 16 + self.delay(lease / 4);
        self.schedule(self.etcd.next_call[host], Step::Etcd(host));
        let is_paused = self.server(host).threads[0].schedule.paused_until > now;
        if is_paused || self.is_cut_off(host) || self.disk.failing || self.disk.stalled_until > now
        {
            return;
        }
        let server = self.servers[host].as_mut().expect("the server runs");
        let term_ends = server.clock.read(now) + (lease - lease / DRIFT_MARGIN_DIVISOR);
        self.etcd.active.take_if(|&mut (.., expires)| expires <= now);
        let is_named = |(life, _): &mut (Life, _)| self.disk.record.standby == Some(*life);
        server.replica.take_if(|replica| !is_named(replica));
        let vacant_since =
            self.etcd.active.is_none().then(|| self.etcd.vacant_since[host].unwrap_or(now));
        self.etcd.vacant_since[host] = vacant_since;
        let precedence =
            u32::from(self.disk.record.standby.is_some()) * 3 * self.setup.standby_patience;
        let may_lead =
            server.replica.is_some() || vacant_since.is_some_and(|it| now >= it + precedence);
        match self.etcd.active {
            Some((_, epoch, ref mut expires)) if epoch == server.epoch => {
                *expires = now + lease;
                self.post(host, Mail::Control(ToControl::Renewed(term_ends)));
            }
            _ if server.epoch == 0 && may_lead => {
                self.begin_term(host, lease, term_ends);
                self.etcd.active = Some((host, self.disk.record.epoch, now + lease));
            }
            other => {
                let redirect = other.map_or(Redirect::default(), |(active, epoch, _)| Redirect {
                    epoch,
                    active: vec![address_of(active)],
                    ..Redirect::default()
                });
                server.leave_term();
                self.post(host, Mail::Control(ToControl::StandBy(redirect)));
                if other.is_none() && self.disk.record.standby.is_some() {
                    self.post(host, Mail::Control(ToControl::Vacant));
                }
            }
        }
    }
}
