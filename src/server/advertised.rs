//! Where this server's clients are to go. A name may be out of date at the start, or move later.

use std::thread;

use tokio::sync::watch;

use super::ServerConfig;
use super::error::Cause;
use super::threads::{ControlMail, Mailbox};
use crate::client::ServerList;
use crate::dispatch::ToServer;
use crate::model::Address;
use crate::model::limits::ADVERTISED_LOOK_UP_PAUSE;

/// It is marked as changed after every look-up, so that whoever has failed to pass it on tries again.
pub type Advertised = watch::Receiver<Vec<Address>>;

/// It follows any names for as long as the result is kept.
pub fn start(
    config: &ServerConfig,
    listening: Vec<Address>,
    control: Mailbox<ControlMail>,
) -> Result<Advertised, Cause> {
    let Some(list) = &config.advertise else {
        return Ok(watch::channel(config.check_advertised(listening)?).1);
    };
    let bad = |error| Cause::Config(format!("--advertise: {error}"));
    let (mut list, config) = (ServerList::new(list).map_err(bad)?, config.clone());
    let has_names = list.has_names();
    let mut resolve = move || config.check_advertised(list.resolve().map_err(bad)?);
    let (sender, advertised) = watch::channel(resolve()?);
    let follow = move || {
        let mut has_complained = false;
        loop {
            thread::sleep(ADVERTISED_LOOK_UP_PAUSE);
            let old = sender.borrow().clone();
            let found = resolve();
            if let (Err(cause), false) = (&found, has_complained) {
                tracing::warn!(%cause, "keeping the advertised addresses");
            }
            has_complained = found.is_err();
            let new = found.unwrap_or_else(|_| old.clone());
            if sender.send(new.clone()).is_err() {
                return;
            }
            if new != old {
                tracing::info!(addresses = Address::join(&new), "the advertised name has moved");
                control.tell_server(ToServer::Advertise(new));
            }
        }
    };
    // A stop does not wait for it, since a look-up may hang.
    if has_names {
        thread::Builder::new().name("advertise".into()).spawn(follow).map_err(Cause::System)?;
    }
    Ok(advertised)
}
