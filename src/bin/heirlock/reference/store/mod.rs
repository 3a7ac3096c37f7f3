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

use super::rpc::{self, Answer, Call};
use super::{STRIPE_BYTES, Stripe, net};
pub use client::{Fenced, StoreClient};
use files::Files;

/// Stripes with the same number modulo this take turns.
const MUTEXES: usize = 1024;

/// A write's token and serial number.
type WriteOrder = (u64, u64);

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

    pub fn fits(self, stripe: Stripe, data: &[u8]) -> bool {
        !data.is_empty() && data.len() == self.stripe_bytes(stripe)
    }

    pub fn lock(self, stripe: Stripe) -> heirlock::LockId {
        heirlock::LockId::pair(self.id.into(), stripe)
    }
}

pub struct Store {
    files: Files,
    mutexes: Vec<Mutex<()>>,
    /// A write that was given up with its connection may still arrive. No connection outlives the
    /// process, so nor need this.
    last_writes: RefCell<HashMap<Stripe, WriteOrder>>,
}

impl Store {
    /// Opens a volume, or makes one of `bytes` bytes.
    pub fn open(path: &Path, bytes: Option<u64>) -> anyhow::Result<Self> {
        let mutexes = (0..MUTEXES).map(|_| Mutex::new(())).collect();
        Ok(Self { files: Files::open(path, bytes)?, mutexes, last_writes: RefCell::default() })
    }

    pub async fn serve(self, listener: TcpListener, keys: Option<heirlock::Keys>) {
        let store = Rc::new(self);
        net::accept(listener, |reader, writer| {
            let store = store.clone();
            rpc::serve(reader, writer, keys.clone(), move |call| store.clone().answer(call))
        })
        .await;
    }

    async fn answer(self: Rc<Self>, call: Call) -> Answer {
        let volume = self.files.volume;
        let (stripe, outcome) = match call {
            Call::Describe => return Answer::Described(volume),
            Call::Read { stripe, token } if volume.stripe_bytes(stripe) > 0 => {
                (stripe, self.read(stripe, token.get()).await)
            }
            Call::Write { stripe, token, serial, data } if volume.fits(stripe, &data) => {
                (stripe, self.write(stripe, (token.get(), serial), data).await)
            }
            _ => {
                return Answer::refusal(
                    "this is a store, and that is no read or write of a stripe",
                );
            }
        };
        outcome.unwrap_or_else(|error| {
            tracing::error!(stripe, %error, "I/O failed");
            Answer::refusal(error)
        })
    }

    /// A read raises the fence too. Else a paused writer could change what a reader has cached.
    async fn read(&self, stripe: Stripe, token: u64) -> io::Result<Answer> {
        let _turn = self.turn(stripe).await;
        self.files.raise_fence(stripe, token).await?;
        Ok(Answer::Done(self.files.read(stripe).await?))
    }

    async fn write(&self, stripe: Stripe, order: WriteOrder, data: Bytes) -> io::Result<Answer> {
        let (_turn, (token, _)) = (self.turn(stripe).await, order);
        let highest = self.files.raise_fence(stripe, token).await?;
        if token < highest || self.last_writes.borrow().get(&stripe) > Some(&order) {
            tracing::warn!(stripe, token, highest, "fenced: refused a stale write");
            return Ok(Answer::Fenced);
        }
        self.last_writes.borrow_mut().insert(stripe, order);
        self.files.write(stripe, data).await?;
        Ok(Answer::DONE)
    }

    async fn turn(&self, stripe: Stripe) -> impl Sized {
        self.mutexes[stripe as usize % MUTEXES].lock().await
    }
}

#[cfg(test)]
mod tests {
    use heirlock::{SessionId, Token};

    use super::*;
    use crate::reference::rpc::StreamId;

    const BYTES: u64 = STRIPE_BYTES as u64 + 100;

    async fn write(store: &Rc<Store>, token: u64, serial: u64, byte: u8) -> Answer {
        let (token, data) = (Token::new(token), vec![byte; 100].into());
        store.clone().answer(Call::Write { stripe: 1, token, serial, data }).await
    }

    async fn read(store: &Rc<Store>, token: u64) -> Answer {
        store.clone().answer(Call::Read { stripe: 1, token: Token::new(token) }).await
    }

    #[test]
    fn a_write_below_the_highest_token_is_refused_also_after_a_restart() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("volume");
        tokio_uring::start(async {
            let store = Rc::new(Store::open(&path, Some(BYTES)).unwrap());
            assert_eq!(write(&store, 10, 2, 1).await, Answer::DONE);
            assert_eq!(write(&store, 9, 3, 2).await, Answer::Fenced);
            assert_eq!(write(&store, 10, 1, 3).await, Answer::Fenced);
            assert_eq!(read(&store, 12).await, Answer::Done(vec![1; 100].into()));
            assert_eq!(read(&store, 11).await, Answer::Done(vec![1; 100].into()));
            let volume = store.files.volume;
            drop(store);

            let store = Rc::new(Store::open(&path, None).unwrap());
            assert_eq!(store.files.volume, volume);
            assert_eq!(write(&store, 11, 9, 4).await, Answer::Fenced);
            assert_eq!(write(&store, 12, 1, 5).await, Answer::DONE);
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
            let short =
                Call::Write { stripe: 0, token: Token::new(1), serial: 1, data: "x".into() };
            let for_a_backup = Call::Drop {
                stream: StreamId { session: SessionId::new(1), number: 1 },
                stripe: 0,
            };
            let [beyond, last] =
                [2, u64::MAX].map(|stripe| Call::Read { stripe, token: Token::new(1) });
            for call in [beyond, last, short, for_a_backup] {
                assert!(matches!(store.clone().answer(call).await, Answer::Refused(_)));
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
