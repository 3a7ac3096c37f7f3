//! An idle connection to a standby, which says when another server has become the active one (R5).
//! Nothing else that happens to it bears on the session.

use std::time::Duration;

use super::link::Link;
use super::{Action, Line, Machine};
use crate::auth::Denial;
use crate::model::limits::{LEASE_MAX, LOOKOUT_BACKOFF_MAX, LOOKOUT_BACKOFF_MIN};
use crate::model::{Address, Time, Token};
use crate::wire::{Heard, Hello, Redirect, Role, Route, Welcome};

pub struct Lookout {
    /// It is never probed.
    pub link: Link,
    /// With none, it is not made again. One that is up stays, as that standby may yet take over.
    pub standby: Option<Address>,
    /// When it was made or, while it is down, is to be.
    made_at: Time,
    backoff: Duration,
}

impl Lookout {
    pub fn new() -> Self {
        let link = Link::new(Route::Control, LEASE_MAX, Token::new(0));
        Self { link, standby: None, made_at: Time(0), backoff: Duration::ZERO }
    }

    pub fn deadline(&self) -> Time {
        match &self.link {
            link if link.is_down() => self.standby.map_or(Time::NEVER, |_| self.made_at),
            link if link.is_up() => Time::NEVER,
            link => link.deadline(),
        }
    }
}

impl Machine {
    pub(super) fn handle_standby(&mut self, addresses: &[Address]) {
        self.servers.learn_standby(addresses);
        self.lookout.standby = addresses.iter().copied().find(|it| matches!(it, Address::Tcp(_)));
        if self.lookout.standby.is_some() {
            self.drop_lookout();
            (self.lookout.made_at, self.lookout.backoff) = (self.now, Duration::ZERO);
        }
    }

    pub(super) fn tend_lookout(&mut self) {
        match (self.lookout.standby, self.welcome) {
            _ if self.now < self.lookout.deadline() => {}
            (Some(standby), Some(Welcome { node, cluster, .. })) if self.lookout.link.is_down() => {
                let hello = Hello::new(Route::Control, Role::Lookout { node, cluster });
                self.lookout.link.greet(self.now, |out| self.credentials.greet(hello, out));
                self.lookout.made_at = self.now;
                self.actions.push_back(Action::Connect(Line::Lookout, standby));
            }
            _ => self.drop_lookout(),
        }
    }

    pub(super) fn read_lookout(&mut self) {
        let link = &mut self.lookout.link;
        match link.hear_greeting() {
            None | Some(Ok(Heard::Step)) => {}
            Some(Ok(Heard::Answer)) => link.bring_up(self.now),
            Some(Err(Denial::NoSharedKey(_))) if link.may_reload_keys() => {
                self.actions.push_back(Action::ReloadKeys);
            }
            Some(_) => self.drop_lookout(),
        }
        while self.lookout.link.is_up()
            && let Some(word) = self.lookout.link.read::<Redirect>()
        {
            if let Ok(Redirect { epoch, active, .. }) = word
                && self.welcome.is_some_and(|known| epoch > known.epoch)
                && let Some(successor) = self.servers.current().counterpart(&active)
            {
                // Until the successor's welcome it is made again, in case that try goes astray.
                self.drop_lookout();
                self.go_to(successor);
            }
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
            self.actions.push_back(Action::Disconnect(Line::Lookout));
        }
    }

    fn go_to(&mut self, successor: Address) {
        let control = &self.routes[Route::Control];
        let is_on_its_way =
            !control.is_up() && !control.is_down() && self.servers.current() == successor;
        if !is_on_its_way {
            self.disconnect(Route::Control);
            self.servers.go_to(successor);
            self.connect(Route::Control);
        }
    }
}
