//! A node's way to the store. While the store is away, calls wait for it.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use heirlock::{Keys, Token};
use tokio::sync::Mutex;

use super::Volume;
use crate::reference::Stripe;
use crate::reference::peer::Peer;
use crate::reference::rpc::{Answer, Call, Caller};

const TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Someone has used the stripe under a higher token, so the writer's lock is gone.
#[derive(Debug, thiserror::Error)]
#[error("the store has seen a higher token")]
pub struct Fenced;

pub struct StoreClient {
    pub volume: Volume,
    address: Peer,
    keys: Option<Keys>,
    caller: Mutex<Rc<Caller>>,
    writes: Cell<u64>,
}

impl StoreClient {
    pub async fn connect(address: Peer, keys: Option<Keys>) -> Self {
        let (caller, volume) = reach(&address, keys.as_ref(), None).await;
        Self { volume, address, keys, caller: Mutex::new(caller), writes: Cell::new(0) }
    }

    pub async fn read(&self, stripe: Stripe, token: Token) -> Bytes {
        let answer = self.call(Call::Read { stripe, token }).await;
        let Answer::Done(data) = answer else { unreachable!("{answer:?} to a read") };
        data
    }

    /// Finishes when the data is durable.
    pub async fn write(&self, stripe: Stripe, token: Token, data: Bytes) -> Result<(), Fenced> {
        self.writes.set(self.writes.get() + 1);
        let call = Call::Write { stripe, token, serial: self.writes.get(), data };
        if self.call(call).await == Answer::Fenced { Err(Fenced) } else { Ok(()) }
    }

    async fn call(&self, call: Call) -> Answer {
        loop {
            let mut current = self.caller.lock().await;
            if current.is_broken() {
                let cause = current.broken().await;
                tracing::warn!(store = %self.address, %cause, "lost the store; I/O waits");
                tokio::time::sleep(RETRY_DELAY).await;
                *current = reach(&self.address, self.keys.as_ref(), Some(self.volume)).await.0;
            }
            let caller = current.clone();
            drop(current);
            if let Ok(answer) = caller.call(&call).await {
                return answer;
            }
        }
    }
}

/// Tries until there is a store at `address`, with the `expected` volume if one is named.
async fn reach(
    address: &Peer,
    keys: Option<&Keys>,
    expected: Option<Volume>,
) -> (Rc<Caller>, Volume) {
    let attempt = async || {
        let caller = Caller::connect(address, keys, TIMEOUT).await?;
        match caller.call(&Call::Describe).await? {
            Answer::Described(volume) if expected.is_none_or(|it| it == volume) => {
                Ok((caller, volume))
            }
            _ => Err(io::Error::other("it has another volume now")),
        }
    };
    let mut last_logged = String::new();
    loop {
        match attempt().await {
            Ok(found) => return found,
            Err(error) if error.to_string() == last_logged => {}
            Err(error) => {
                tracing::warn!(store = %address, %error, "waiting for the store");
                last_logged = error.to_string();
            }
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}
