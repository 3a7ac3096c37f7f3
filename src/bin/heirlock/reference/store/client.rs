//! A node's way to the store. While the store is away or fails, calls wait for it.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use heirlock::{Keys, Token};
use tokio::sync::watch;

use super::{Description, Volume};
use crate::reference::Stripe;
use crate::reference::patch::Patch;
use crate::reference::peer::Peer;
use crate::reference::rpc::{Answer, Call, Caller};

const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Someone has used the stripe under a higher token, so the writer's lock is gone.
#[derive(Debug, thiserror::Error)]
#[error("the store has seen a higher token")]
pub struct Fenced;

pub struct StoreClient {
    pub volume: Volume,
    caller: watch::Sender<Rc<Caller>>,
    away_since: Cell<Option<Instant>>,
    writes: Cell<u64>,
    /// What the store last said of a call that failed, until a write works.
    failure: RefCell<Option<String>>,
}

struct Way {
    address: Peer,
    keys: Option<Keys>,
    patience: Duration,
}

impl StoreClient {
    /// It takes a store that is silent for `patience` to be away.
    pub async fn connect(address: Peer, keys: Option<Keys>, patience: Duration) -> Rc<Self> {
        let way = Way { address, keys, patience };
        let (caller, volume) = way.reach(None).await;
        let (away_since, writes, failure) = Default::default();
        let caller = watch::Sender::new(caller);
        let client = Rc::new(Self { volume, caller, away_since, writes, failure });
        tokio_uring::spawn(client.clone().keep_connected(way));
        client
    }

    async fn keep_connected(self: Rc<Self>, way: Way) {
        loop {
            let caller = self.caller.borrow().clone();
            let cause = caller.broken().await;
            tracing::warn!(store = %way.address, %cause, "lost the store; I/O waits");
            self.away_since.set(Some(Instant::now()));
            tokio::time::sleep(RETRY_DELAY).await;
            self.caller.send_replace(way.reach(Some(self.volume)).await.0);
            self.away_since.set(None);
            tracing::info!(store = %way.address, "the store is back");
        }
    }

    pub fn away_for(&self) -> Option<Duration> {
        self.away_since.get().map(|since| since.elapsed())
    }

    pub fn is_failing(&self) -> bool {
        self.failure.borrow().is_some()
    }

    /// Whether it answers now.
    pub async fn answers(&self) -> bool {
        let caller = self.caller.borrow().clone();
        caller.call(&Call::Ping).await.is_ok()
    }

    pub async fn describe(&self) -> Description {
        let fits = |answer| if let Answer::Described(it) = answer { Some(it) } else { None };
        self.call(Call::Describe, fits).await
    }

    pub async fn read(&self, stripe: Stripe, token: Token, range: Range<usize>) -> Bytes {
        let length = range.len();
        let fits = |answer| match answer {
            Answer::Done(data) if data.len() == length => Some(data),
            _ => None,
        };
        self.call(Call::Read { stripe, token, range }, fits).await
    }

    /// Finishes when the data is durable. The writes to a stripe land in the order in which they
    /// were first polled, or not at all.
    pub async fn write(&self, stripe: Stripe, token: Token, patch: Patch) -> Result<(), Fenced> {
        self.writes.update(|count| count + 1);
        let fits = |answer| match answer {
            Answer::Done(_) => Some(Ok(())),
            Answer::Fenced => Some(Err(Fenced)),
            _ => None,
        };
        let call = Call::Write { stripe, token, serial: self.writes.get(), patch };
        self.call(call, fits).await
    }

    async fn call<T>(&self, call: Call, fits: impl Fn(Answer) -> Option<T>) -> T {
        let (mut has_failed, is_write) = (false, matches!(call, Call::Write { .. }));
        loop {
            let mut callers = self.caller.subscribe();
            let caller = callers.borrow_and_update().clone();
            match caller.call(&call).await {
                Ok(Answer::Failed(cause)) => {
                    if self.failure.replace(Some(cause.clone())).as_ref() != Some(&cause) {
                        tracing::error!(
                            cause,
                            "the store fails a call; it is repeated until it works"
                        );
                    }
                    has_failed = true;
                    tokio::time::sleep(RETRY_DELAY).await;
                }
                Ok(answer) => match fits(answer) {
                    Some(outcome) if (has_failed || is_write) && self.failure.take().is_some() => {
                        tracing::info!("the store works again");
                        return outcome;
                    }
                    Some(outcome) => return outcome,
                    None => caller.break_off("its answer does not fit the call"),
                },
                Err(_) => callers.changed().await.expect("this has the sender"),
            }
        }
    }
}

impl Way {
    /// Tries until there is a store, with the `expected` volume if one is named.
    async fn reach(&self, expected: Option<Volume>) -> (Rc<Caller>, Volume) {
        let attempt = async || {
            let caller = Caller::connect(&self.address, self.keys.as_ref(), self.patience).await?;
            match caller.call(&Call::Describe).await? {
                Answer::Described(Description { volume, .. })
                    if expected.is_none_or(|it| it == volume) =>
                {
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
                    tracing::warn!(store = %self.address, %error, "waiting for the store");
                    last_logged = error.to_string();
                }
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}
