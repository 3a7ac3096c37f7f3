//! An idle connection to a standby, which says when another server has become the active one (R5).
//! Nothing else that happens to it bears on the session.

use std::time::Duration;

use super::Session;
use super::dialing::HANDSHAKE_PATIENCE_MAX;
use crate::client::core::Link;
use crate::client::core::link::Word;
use crate::model::limits::{LEASE_MAX, LOOKOUT_BACKOFF_MAX, LOOKOUT_BACKOFF_MIN};
use crate::model::{Address, Time};
use crate::wire::{Hello, Redirect, Role, Route, Welcome};

pub struct Lookout {
    /// It is never probed.
    pub link: Link,
    /// With none, it is not made again. One that is up stays, as that standby may yet take over.
    pub(super) standby: Option<Address>,
    /// When it was made or, while it is down, is to be.
    made_at: Time,
    backoff: Duration,
}

impl Lookout {
    pub(super) fn new() -> Self {
        let link = Link::new(LEASE_MAX);
        Self { link, standby: None, made_at: Time(0), backoff: Duration::ZERO }
    }

    pub(super) fn deadline(&self) -> Time {
        match &self.link {
            link if link.is_down() => self.standby.map_or(Time::NEVER, |_| self.made_at),
            link if link.is_up() && !link.calls() => Time::NEVER,
            link => link.deadline(),
        }
    }
}

impl Session {
    pub(super) fn handle_standby(&mut self, addresses: &[Address]) {
        self.servers.learn_standby(addresses);
        self.lookout.standby = addresses.iter().copied().find(|it| matches!(it, Address::Tcp(_)));
        if self.lookout.standby.is_some() {
            self.drop_lookout();
            (self.lookout.made_at, self.lookout.backoff) = (self.now, Duration::ZERO);
        }
    }

    pub(super) fn tend_lookout(&mut self) {
        loop {
            while let Some(redirect) = self.lookout.link.read() {
                self.heed(redirect);
            }
            match self.credentials.hear(&mut self.lookout.link, self.now) {
                Some(Word::Redirect(redirect)) => {
                    self.lookout.link.bring_up(self.now);
                    self.heed(redirect);
                }
                Some(Word::Welcome(_)) => self.lookout.link.bring_up(self.now),
                Some(_) => self.drop_lookout(),
                None => break,
            }
        }
        if let (Some(standby), Some(Welcome { node, cluster, .. })) =
            (self.lookout.standby, self.welcome)
            && self.lookout.link.is_down()
            && self.lookout.made_at <= self.now
        {
            let hello = Hello::new(Route::Control, Role::Lookout { node, cluster });
            self.credentials.dial(
                &mut self.lookout.link,
                standby,
                hello,
                self.now + HANDSHAKE_PATIENCE_MAX,
            );
            self.lookout.made_at = self.now;
        }
    }

    fn heed(&mut self, Redirect { epoch, active, .. }: Redirect) {
        if self.welcome.is_some_and(|known| epoch > known.epoch)
            && let Some(successor) = self.servers.current().counterpart(&active)
        {
            // Until the successor's welcome it is made again, in case that try goes astray.
            self.drop_lookout();
            self.go_to(successor);
        }
    }

    pub(super) fn drop_lookout(&mut self) {
        let Lookout { link, made_at, backoff, .. } = &mut self.lookout;
        if !link.is_down() {
            let has_lasted = self.now - *made_at > LOOKOUT_BACKOFF_MAX;
            let doubled = if has_lasted { Duration::ZERO } else { *backoff * 2 };
            *backoff = doubled.clamp(LOOKOUT_BACKOFF_MIN, LOOKOUT_BACKOFF_MAX);
            *made_at = self.now + *backoff;
            link.bring_down(self.now);
        }
    }

    fn go_to(&mut self, successor: Address) {
        let is_trying_it = self.control.attempt().is_some_and(|it| it.server == successor);
        if self.control.is_up() || !is_trying_it {
            self.control.bring_down(self.now);
            self.servers.go_to(successor);
            self.dial_control();
        }
    }
}
