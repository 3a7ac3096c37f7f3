//! A block store that fences: it refuses a write whose token is lower than one it has seen.

mod client;
mod commits;
mod files;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::TcpListener;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use heirlock::internals::metrics::Page;

use super::monitor::{self, Counter, Monitored};
use super::patch::Patch;
use super::rpc::{self, Answer, Call};
use super::waits::{Cause, Waits};
use super::{STRIPE_BYTES, Stripe, net};
pub use client::StoreClient;
use commits::Commits;
use files::Files;

const SYNC: Cause = ("sync", "the disk to sync");
const READ: Cause = ("read", "the disk to read");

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

    pub fn lock(self, stripe: Stripe) -> heirlock::LockId {
        heirlock::LockId::pair(self.id.into(), stripe)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    pub volume: Volume,
    /// The highest token that it has seen, and on which stripe.
    pub highest_fence: (u64, Stripe),
}

pub struct Store {
    files: Files,
    commits: Commits,
    /// A write that was given up with its connection may still arrive. No connection outlives the
    /// process, so nor need this.
    last_writes: RefCell<HashMap<Stripe, WriteOrder>>,
    /// Why the last write failed, if it did.
    failure: RefCell<Option<String>>,
    waits: Waits,
    counts: Counts,
}

#[derive(Default)]
struct Counts {
    read_bytes: Counter,
    written_bytes: Counter,
    fenced: Counter,
    errors: Counter,
}

impl Store {
    /// Opens a volume, or makes one of `bytes` bytes.
    pub fn open(path: &Path, bytes: Option<u64>) -> anyhow::Result<Rc<Self>> {
        let (commits, last_writes, failure, counts) = Default::default();
        let (files, waits) = (Files::open(path, bytes)?, Waits::new(&[SYNC, READ]));
        Ok(Rc::new(Self { files, commits, last_writes, failure, waits, counts }))
    }

    pub async fn serve(
        self: Rc<Self>,
        listener: TcpListener,
        metrics: Option<TcpListener>,
        keys: Option<heirlock::Keys>,
    ) -> io::Result<()> {
        monitor::start(metrics)?.watch(self.clone());
        let accepting = net::accept(listener, |reader, writer| {
            let store = self.clone();
            rpc::serve(reader, writer, keys.clone(), move |call| store.clone().answer(call))
        });
        tokio::join!(accepting, self.commits.run(&self.files), self.waits.log_long_ones());
        Ok(())
    }

    async fn answer(self: Rc<Self>, call: Call) -> Answer {
        let Files { volume, ref highest_fence, .. } = self.files;
        let (stripe, outcome) = match call {
            Call::Describe => {
                return Answer::Described(Description {
                    volume,
                    highest_fence: highest_fence.get(),
                });
            }
            Call::Read { stripe, token, range }
                if !range.is_empty() && range.end <= volume.stripe_bytes(stripe) =>
            {
                (stripe, self.read(stripe, token.get(), range).await)
            }
            Call::Write { stripe, token, serial, patch }
                if (1..=volume.stripe_bytes(stripe)).contains(&patch.end()) =>
            {
                (stripe, self.write(stripe, (token.get(), serial), patch).await)
            }
            _ => {
                return Answer::refusal(
                    "this is a store, and that is no read or write of a stripe",
                );
            }
        };
        outcome.unwrap_or_else(|error| {
            self.counts.errors.add(1);
            if self.failure.replace(Some(error.to_string())) != Some(error.to_string()) {
                tracing::error!(stripe, %error, "I/O failed; the node repeats it until it works");
            }
            Answer::Failed(error.to_string())
        })
    }

    /// A read raises the fence too. Else a paused writer could change what a reader has cached.
    async fn read(&self, stripe: Stripe, token: u64, range: Range<usize>) -> io::Result<Answer> {
        self.raise_fence(stripe, token)?;
        self.waits.during(SYNC, Some(stripe), self.commits.durable(stripe)).await?;
        self.counts.read_bytes.add(range.len());
        Ok(Answer::Done(
            self.waits.during(READ, Some(stripe), self.files.read(stripe, range)).await?,
        ))
    }

    async fn write(&self, stripe: Stripe, order: WriteOrder, patch: Patch) -> io::Result<Answer> {
        let (token, highest) = (order.0, self.raise_fence(stripe, order.0)?);
        let answer = if token < highest || self.last_writes.borrow().get(&stripe) > Some(&order) {
            tracing::warn!(stripe, token, highest, "fenced: refused a stale write");
            self.counts.fenced.add(1);
            Answer::Fenced
        } else {
            self.last_writes.borrow_mut().insert(stripe, order);
            self.commits.note_change(stripe);
            self.files.write(stripe, &patch)?;
            self.counts.written_bytes.add(patch.extents().iter().map(|it| it.1.len()).sum());
            self.failure.take();
            Answer::DONE
        };
        drop(patch);
        self.waits.during(SYNC, Some(stripe), self.commits.durable(stripe)).await.map(|()| answer)
    }

    /// Returns the stripe's highest token.
    fn raise_fence(&self, stripe: Stripe, token: u64) -> io::Result<u64> {
        self.commits.check()?;
        let highest = self.files.fence(stripe)?;
        if token > highest {
            self.commits.note_change(stripe);
            self.files.raise_fence(stripe, token)?;
        }
        Ok(highest.max(token))
    }
}

impl Monitored for Store {
    #[rustfmt::skip]
    fn describe(&self, page: &mut Page) {
        let Self { counts, commits, .. } = self;
        page.single("store_ready", "1 while its disk works.", u8::from(self.trouble().is_none()));
        page.single("store_read_bytes_total", "Bytes that nodes have read.", counts.read_bytes.get());
        page.single("store_written_bytes_total", "Bytes that nodes have written, zeroed or trimmed.", counts.written_bytes.get());
        page.single("store_fenced_total", "Writes that were refused as stale.", counts.fenced.get());
        page.single("store_errors_total", "Reads and writes that have failed.", counts.errors.get());
        page.single("store_syncs_total", "Rounds of syncing.", commits.rounds.get());
        page.single("store_sync_seconds_total", "Time that those have taken.", commits.sync_micros.get() as f64 / 1e6);
        self.waits.describe("store_longest_wait_seconds", page);
    }

    fn trouble(&self) -> Option<&'static str> {
        let troubles = [
            (self.commits.check().is_err(), "a sync has failed"),
            (self.failure.borrow().is_some(), "its disk fails, or is full"),
            (self.waits.is_long(SYNC) || self.waits.is_long(READ), "its disk does not answer"),
        ];
        troubles.into_iter().find(|it| it.0).map(|it| it.1)
    }
}

#[cfg(test)]
mod tests {
    use heirlock::Token;

    use super::*;
    use crate::reference::patch::Content;

    const BYTES: u64 = STRIPE_BYTES as u64 + 100;

    async fn call(store: &Rc<Store>, call: Call) -> Answer {
        tokio::select! {
            answer = store.clone().answer(call) => answer,
            () = store.commits.run(&store.files) => unreachable!(),
        }
    }

    async fn write(store: &Rc<Store>, token: u64, serial: u64, byte: u8) -> Answer {
        let patch = Patch::new(0, Content::Data(vec![byte; 100].into()));
        call(store, Call::Write { stripe: 1, token: Token::new(token), serial, patch }).await
    }

    async fn read(store: &Rc<Store>, token: u64) -> Answer {
        call(store, Call::Read { stripe: 1, token: Token::new(token), range: 0..100 }).await
    }

    #[test]
    fn a_write_below_the_highest_token_is_refused_also_after_a_restart() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("volume");
        tokio_uring::start(async {
            let store = Store::open(&path, Some(BYTES)).unwrap();
            assert_eq!(write(&store, 10, 2, 1).await, Answer::DONE);
            assert_eq!(write(&store, 9, 3, 2).await, Answer::Fenced);
            assert_eq!(write(&store, 10, 1, 3).await, Answer::Fenced);
            assert_eq!(read(&store, 12).await, Answer::Done(vec![1; 100].into()));
            assert_eq!(read(&store, 11).await, Answer::Done(vec![1; 100].into()));
            let volume = store.files.volume;
            drop(store);

            let store = Store::open(&path, None).unwrap();
            assert_eq!((store.files.volume, store.files.highest_fence.get()), (volume, (12, 1)));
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
            let store = Store::open(&path, Some(BYTES)).unwrap();
            let (token, patch) = (Token::new(1), Patch::new(100, Content::Hole(1)));
            let past_the_end = Call::Write { stripe: 1, token, serial: 1, patch };
            let [beyond, last] =
                [2, u64::MAX].map(|stripe| Call::Read { stripe, token, range: 0..1 });
            for call in
                [beyond, last, past_the_end, Call::CanInherit(heirlock::SessionId::new(1), 1)]
            {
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
