//! A block store that fences: it refuses a write whose token is lower than one it has seen.

mod client;
mod files;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::TcpListener;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::Mutex;

use super::rpc::{self, Message, Verb};
use super::{STRIPE_BYTES, Stripe, net};
pub use client::{Fenced, StoreClient};
use files::Files;

/// Stripes with the same number modulo this take turns.
const TURNSTILES: usize = 1024;

/// A volume's name and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Volume {
    /// Drawn when the volume is made, so that volumes can share a lock server.
    pub id: u32,
    pub bytes: u64,
}

impl Volume {
    /// The length of a stripe: the last may be short, and those beyond are empty.
    pub fn stripe_bytes(self, stripe: Stripe) -> usize {
        let start = stripe.saturating_mul(STRIPE_BYTES as u64);
        self.bytes.saturating_sub(start).min(STRIPE_BYTES as u64) as usize
    }

    pub fn lock(self, stripe: Stripe) -> heirlock::LockId {
        heirlock::LockId::pair(self.id.into(), stripe)
    }
}

pub struct Store {
    files: Files,
    turnstiles: Vec<Mutex<()>>,
    /// By stripe, the token and serial number of its last write. A write that was given up with
    /// its connection may still arrive; no connection outlives the process, so nor need this.
    last_writes: RefCell<HashMap<Stripe, (u64, u64)>>,
}

impl Store {
    /// Opens a volume, or makes one of `bytes` bytes.
    pub fn open(path: &Path, bytes: Option<u64>) -> anyhow::Result<Self> {
        let turnstiles = (0..TURNSTILES).map(|_| Mutex::new(())).collect();
        Ok(Self { files: Files::open(path, bytes)?, turnstiles, last_writes: RefCell::default() })
    }

    pub async fn serve(self, listener: TcpListener, keys: Option<heirlock::Keys>) {
        let store = Rc::new(self);
        net::accept(listener, |reader, writer| {
            let store = store.clone();
            rpc::serve(reader, writer, keys.clone(), move |call| store.clone().answer(call))
        })
        .await;
    }

    async fn answer(self: Rc<Self>, call: Message) -> Message {
        let (volume, [stripe, token, serial]) = (self.files.volume, call.words);
        let length = volume.stripe_bytes(stripe);
        let outcome = match call.verb {
            Verb::Describe => return Message::new(Verb::Done, [volume.id.into(), volume.bytes, 0]),
            Verb::Read if length > 0 => self.read(stripe, token).await,
            Verb::Write if length > 0 && call.data.len() == length => {
                self.write(stripe, token, serial, call.data).await
            }
            _ => {
                return Message::refusal(
                    "this is a store, and that is no read or write of a stripe",
                );
            }
        };
        outcome.unwrap_or_else(|error| {
            tracing::error!(stripe, %error, "I/O failed");
            Message::refusal(error)
        })
    }

    /// A read raises the fence too. Else a paused writer could change what a reader has cached.
    async fn read(&self, stripe: Stripe, token: u64) -> io::Result<Message> {
        let _turn = self.turn(stripe).await;
        self.files.raise_fence(stripe, token).await?;
        Ok(Message::done().with(self.files.read(stripe).await?))
    }

    async fn write(
        &self,
        stripe: Stripe,
        token: u64,
        serial: u64,
        data: Bytes,
    ) -> io::Result<Message> {
        let _turn = self.turn(stripe).await;
        let highest = self.files.raise_fence(stripe, token).await?;
        if token < highest || self.last_writes.borrow().get(&stripe) > Some(&(token, serial)) {
            tracing::warn!(stripe, token, highest, "fenced: refused a stale write");
            return Ok(Message::new(Verb::Fenced, [0; 3]));
        }
        self.last_writes.borrow_mut().insert(stripe, (token, serial));
        self.files.write(stripe, data).await?;
        Ok(Message::done())
    }

    async fn turn(&self, stripe: Stripe) -> impl Sized {
        self.turnstiles[stripe as usize % TURNSTILES].lock().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: u64 = STRIPE_BYTES as u64 + 100;

    async fn write(store: &Rc<Store>, token: u64, serial: u64, byte: u8) -> Verb {
        let call = Message::new(Verb::Write, [1, token, serial]).with(vec![byte; 100].into());
        store.clone().answer(call).await.verb
    }

    async fn read(store: &Rc<Store>, token: u64) -> Bytes {
        store.clone().answer(Message::new(Verb::Read, [1, token, 0])).await.data
    }

    #[test]
    fn a_write_below_the_highest_token_is_refused_also_after_a_restart() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("volume");
        tokio_uring::start(async {
            let store = Rc::new(Store::open(&path, Some(BYTES)).unwrap());
            assert_eq!(write(&store, 10, 2, 1).await, Verb::Done);
            assert_eq!(write(&store, 9, 3, 2).await, Verb::Fenced);
            assert_eq!(write(&store, 10, 1, 3).await, Verb::Fenced);
            assert_eq!(read(&store, 12).await, [1; 100][..]);
            assert_eq!(read(&store, 11).await, [1; 100][..]);
            let volume = store.files.volume;
            drop(store);

            let store = Rc::new(Store::open(&path, None).unwrap());
            assert_eq!(store.files.volume, volume);
            assert_eq!(write(&store, 11, 9, 4).await, Verb::Fenced);
            assert_eq!(write(&store, 12, 1, 5).await, Verb::Done);
        });
        assert_eq!(std::fs::read(&path).unwrap()[STRIPE_BYTES..], [5; 100]);
    }

    #[test]
    fn calls_outside_the_volume_and_unfit_files_are_refused() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("volume");
        let error = |bytes| format!("{:#}", Store::open(&path, bytes).err().unwrap());
        tokio_uring::start(async {
            assert!(error(None).contains("--size"));
            let store = Rc::new(Store::open(&path, Some(BYTES)).unwrap());
            for (verb, stripe) in
                [(Verb::Read, 2), (Verb::Read, u64::MAX), (Verb::Write, 0), (Verb::Keep, 0)]
            {
                assert_eq!(
                    store.clone().answer(Message::new(verb, [stripe, 1, 1])).await.verb,
                    Verb::Refused
                );
            }
            assert!(error(None).contains("another store"));
            drop(store);

            assert!(error(Some(BYTES + 1)).contains("--size"));
            std::fs::write(directory.path().join("volume.tokens"), "garbage").unwrap();
            assert!(error(None).contains("damaged"));
        });
    }

    #[test]
    fn a_missing_volume_does_not_come_back_as_zeros_under_its_old_id() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("volume");
        tokio_uring::start(async {
            drop(Store::open(&path, Some(BYTES)).unwrap());
            std::fs::remove_file(&path).unwrap();
            for _ in 0..2 {
                let error = Store::open(&path, Some(BYTES)).err().expect("it has opened");
                assert!(error.to_string().contains("has lost its data"), "{error}");
            }
        });
    }
}
