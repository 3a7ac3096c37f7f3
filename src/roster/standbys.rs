//! The standbys, and which of them is in step (R7).
//!
//! ```text
//! linked ─► catching up ─► named ─► yielded to, at a planned stop or a move
//!                └───────────┴──────────┴─► leaving, until the record is known not to name it
//! ```

use std::collections::BTreeMap;

use super::Roster;
use super::journal::Effect;
use super::mail::News;
use super::session;
use crate::model::limits::{HAND_OVER_TIME_MAX, STANDBYS_MAX};
use crate::model::{Address, Life, Time};
use crate::transport::{Outbox, PeerId};
use crate::wire::operator::{StandbyRow, Text};
use crate::wire::standby::{ActiveWord, StandbyWord};
use crate::wire::{ControlReply, Fault, Features, Message};

const BEATS_PER_PATIENCE: u32 = 4;
/// Each standby that is lost holds up grants, so the next is not tried at once.
const REST_PATIENCES: u32 = 5;
/// Nothing is granted while a move waits for its standby to take over.
const MOVE_PATIENCES: u32 = 10;

struct Linked {
    life: Life,
    /// None until it has said.
    addresses: Option<Vec<Address>>,
    heard: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// With so many shards to go.
    CatchingUp(usize),
    /// From this version of the record on.
    Named(u64),
    /// At this time.
    Yielded(Time),
    /// Not named from this version on.
    Leaving(u64),
}

/// Its times are on the clock of the leases.
#[derive(Default)]
pub struct Standbys {
    linked: BTreeMap<PeerId, Linked>,
    chosen: Option<(Life, Stage)>,
    /// The one at which sessions keep their lookouts (R5).
    announced: Option<(Life, Vec<Address>)>,
    /// The last that the log has called in step.
    logged: Option<Life>,
    next_beat: Time,
    rests_until: Time,
    /// Until when a server that is stopping waits for a standby, on the real clock.
    stops_at: Option<Time>,
    /// The server that the space is to move to (T4).
    destination: Option<Address>,
}

/// How a server that is stopping passes its table on (R6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// A standby has it.
    Yielded,
    /// It is still to be saved.
    Unattended,
}

impl Standbys {
    /// The one that the record is to name.
    pub fn named(&self) -> Option<Life> {
        self.chosen.filter(|it| matches!(it.1, Stage::Named(_) | Stage::Yielded(_))).map(|it| it.0)
    }

    pub fn is_announced(&self) -> bool {
        self.announced.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.linked.is_empty() && self.chosen.is_none()
    }

    pub fn link(&mut self, peer: PeerId, life: Life, now: Time) -> Result<(), Fault> {
        let is_taken = self.peer_of(life).is_some() || self.chosen.is_some_and(|it| it.0 == life);
        if is_taken || self.linked.len() >= STANDBYS_MAX {
            return Err(Fault::Limit);
        }
        self.linked.insert(peer, Linked { life, addresses: None, heard: now });
        Ok(())
    }

    pub fn hear(&mut self, peer: PeerId, word: StandbyWord, now: Time) -> Result<(), Fault> {
        let linked = self.linked.get_mut(&peer).expect("it was linked with its hello");
        match word {
            StandbyWord::Offer(addresses) => linked.addresses = Some(addresses),
            StandbyWord::Beat => {}
            StandbyWord::Applied(_) => return Err(Fault::Misrouted),
        }
        linked.heard = now;
        Ok(())
    }

    pub fn unlink(&mut self, peer: PeerId) {
        self.linked.remove(&peer);
    }

    fn peer_of(&self, life: Life) -> Option<PeerId> {
        self.linked.iter().find(|(_, it)| it.life == life).map(|(&peer, _)| peer)
    }
}

impl Roster {
    /// Starts a planned stop. It goes on serving until there is a [`parting`](Self::parting).
    pub fn start_parting(&mut self, now: Time) {
        self.standbys.stops_at.get_or_insert(now + HAND_OVER_TIME_MAX);
        self.standbys.destination = None;
    }

    /// Hands over to that server once it follows, or calls that off. Until then it serves as usual.
    pub fn move_to(&mut self, destination: Option<Address>) {
        self.standbys.destination = destination.filter(|_| self.standbys.stops_at.is_none());
    }

    pub fn parting(&self) -> Option<Parting> {
        let Standbys { linked, chosen, stops_at, .. } = &self.standbys;
        let is_late = self.clock.real() >= (*stops_at)?;
        match *chosen {
            // It hangs up once it is active.
            Some((life, Stage::Yielded(_))) => {
                (is_late || self.standbys.peer_of(life).is_none()).then_some(Parting::Yielded)
            }
            _ => (is_late || linked.is_empty()).then_some(Parting::Unattended),
        }
    }

    pub(super) fn handle_standby_caught_up(&mut self, life: Life) {
        if let Some((chosen, stage)) = &mut self.standbys.chosen
            && let Stage::CatchingUp(shards) = *stage
            && *chosen == life
        {
            *stage = match shards {
                1 => Stage::Named(self.journal.change()),
                _ => Stage::CatchingUp(shards - 1),
            };
        }
    }

    pub(super) fn remove_standby(&mut self, life: Life, cause: &str) {
        if let Some((chosen, Stage::CatchingUp(_) | Stage::Named(_))) = self.standbys.chosen
            && chosen == life
        {
            tracing::warn!(cause, "giving up the standby");
            self.unname_standby(life);
        }
    }

    /// Even a write that has failed may name it, so the shards wait for one that does not.
    fn unname_standby(&mut self, life: Life) {
        self.standbys.chosen = Some((life, Stage::Leaving(self.journal.change())));
        self.journal.then(Effect::Tell(News::GrantAlone));
    }

    /// Call it after the journal's effects, so that the shards hear of one standby at a time.
    pub(super) fn tend_standbys(&mut self, out: &mut Outbox) {
        let (now, patience) = (self.clock.now(), self.config.standby_patience);
        let is_silent = |it: &Linked| now - it.heard > patience;
        while let Some((&peer, _)) = self.standbys.linked.iter().find(|it| is_silent(it.1)) {
            self.standbys.unlink(peer);
            self.peers.close(peer, out);
        }
        if let Some((life, stage)) = self.standbys.chosen {
            self.advance_standby(life, stage, out);
        }
        let standbys = &mut self.standbys;
        let is_wanted =
            standbys.stops_at.is_some() || self.config.replicate && now >= standbys.rests_until;
        let any = || standbys.linked.iter().find(|it| it.1.addresses.is_some() && is_wanted);
        if standbys.chosen.is_none()
            && let Some((&peer, linked)) =
                standbys.linked.iter().find(|it| it.1.is_at(standbys.destination)).or_else(any)
        {
            tracing::info!(standby = linked.urls(), "a standby is catching up");
            standbys.chosen = Some((linked.life, Stage::CatchingUp(self.config.shards)));
            self.news.push_back(News::Replicate(linked.life, patience));
            ActiveWord::Follow.encode(out.to(peer));
        }
        if now >= standbys.next_beat {
            standbys.next_beat = now + patience / BEATS_PER_PATIENCE;
            let beat = ActiveWord::Beat(patience, self.history.receipt.writes);
            standbys.linked.keys().for_each(|&peer| beat.encode(out.to(peer)));
        }
        self.announce_standby(out);
    }

    /// A new life is news even at the same address, since a lookout does not notice a reboot.
    fn announce_standby(&mut self, out: &mut Outbox) {
        let Standbys { linked, chosen, announced, .. } = &mut self.standbys;
        let (chosen, last) = (chosen.map(|it| it.0), announced.as_ref().map(|it| it.0));
        let offers = linked.values().filter_map(|it| Some((it.life, it.addresses.as_ref()?)));
        let best = offers.max_by_key(|&(life, _)| (Some(life) == chosen, Some(life) == last));
        if best == announced.as_ref().map(|(life, addresses)| (*life, addresses)) {
            return;
        }
        *announced = best.map(|(life, addresses)| (life, addresses.clone()));
        for (id, peer) in self.peers.of_sessions() {
            if !matches!(self.sessions[id].stage, session::Stage::Joining) {
                self.tell_of_standby(peer, out);
            }
        }
    }

    pub(super) fn tell_of_standby(&self, peer: PeerId, out: &mut Outbox) {
        if self.peers.has_feature(peer, Features::LOOKOUT) {
            let addresses = self.standbys.announced.as_ref().map(|it| it.1.clone());
            ControlReply::Standby(addresses.unwrap_or_default()).encode(out.to(peer));
        }
    }

    fn advance_standby(&mut self, life: Life, stage: Stage, out: &mut Outbox) {
        let (peer, is_stopping) = (self.standbys.peer_of(life), self.standbys.stops_at.is_some());
        let destination =
            self.standbys.linked.values().find(|it| it.is_at(self.standbys.destination));
        let destination = destination.map(|it| it.life);
        let is_leaving = is_stopping || destination == Some(life);
        let (now, patience) = (self.clock.now(), MOVE_PATIENCES * self.config.standby_patience);
        match (stage, peer) {
            // If it has taken over, this write fails and ends the term. If not, no table is lost.
            (Stage::Yielded(at), _) if !is_stopping && (peer.is_none() || now - at > patience) => {
                self.unname_standby(life);
            }
            // Its link has stayed up until now, so that it has had no cause to take over.
            (Stage::Leaving(version), _) if self.journal.is_durable(version) => {
                if let Some(peer) = peer {
                    self.standbys.unlink(peer);
                    self.peers.close(peer, out);
                }
                let rest = REST_PATIENCES * self.config.standby_patience;
                (self.standbys.chosen, self.standbys.rests_until) = (None, self.clock.now() + rest);
            }
            (_, None) => self.remove_standby(life, "it is silent, or has hung up"),
            (Stage::CatchingUp(_) | Stage::Named(_), _)
                if !is_leaving && (destination.is_some() || !self.config.replicate) =>
            {
                let cause = "a move has begun, or has been called off";
                tracing::info!(cause, "giving up the standby");
                self.unname_standby(life);
            }
            (Stage::Named(version), Some(peer))
                if is_leaving && self.journal.is_durable(version) =>
            {
                tracing::info!(standby = self.standbys.linked[&peer].urls(), "handing over");
                self.standbys.chosen = Some((life, Stage::Yielded(now)));
                ActiveWord::Yield.encode(out.to(peer));
            }
            (Stage::Named(version), Some(peer))
                if self.standbys.logged != Some(life) && self.journal.is_durable(version) =>
            {
                tracing::info!(
                    standby = self.standbys.linked[&peer].urls(),
                    "a standby is in step"
                );
                self.standbys.logged = Some(life);
            }
            _ => {}
        }
    }

    pub(super) fn standby_rows(&self) -> Vec<StandbyRow> {
        let row = |linked: &Linked| {
            let stage = self.standbys.chosen.filter(|it| it.0 == linked.life).map(|it| it.1);
            let state = match stage {
                Some(Stage::Named(version)) if self.journal.is_durable(version) => {
                    StandbyRow::IN_STEP
                }
                Some(Stage::Yielded(_)) => StandbyRow::IN_STEP,
                Some(Stage::CatchingUp(_) | Stage::Named(_)) => "catching-up",
                Some(Stage::Leaving(_)) | None => "cold",
            };
            let urls = linked.addresses.as_ref()?.iter().copied().map(Text).collect();
            Some(StandbyRow { urls, state: state.into() })
        };
        self.standbys.linked.values().filter_map(row).collect()
    }
}

impl Linked {
    fn is_at(&self, server: Option<Address>) -> bool {
        self.addresses.iter().flatten().any(|&it| Some(it) == server)
    }

    fn urls(&self) -> String {
        Address::join(self.addresses.as_deref().unwrap_or_default())
    }
}
