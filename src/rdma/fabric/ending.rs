//! How a stream ends. Its owner hears at once, and what it has is freed when that is safe.
//!
//! Destroying a queue pair makes some providers discard its completions, and with them buffers of a
//! shared receive queue. So such a one goes only after the device has said that it will take no more,
//! and its completion queue has been emptied.

use std::mem::take;
use std::time::{Duration, Instant};

use super::{Fabric, Stage, Stream, StreamEvent, StreamKey};
use crate::rdma::verbs::{Addressee, Note};

/// How long last words may take.
const LINGER: Duration = Duration::from_secs(5);
/// How long to wait for word of the last receive. The software devices never give it.
const DRAIN_TIME: Duration = Duration::from_secs(1);

impl Fabric {
    /// Ends a stream, after one try at sending `last_words`. Nothing more is reported of it.
    pub fn close(&mut self, key: StreamKey, last_words: &[u8]) {
        self.established.retain(|&it| it != key);
        let is_lingering = self.send(key, last_words, true, true) > 0;
        match &mut self.streams[key] {
            Stream::Open(open) if is_lingering && open.stage == Stage::Flowing => {
                open.stage = Stage::Lingering;
                self.deadlines.insert(key, Instant::now() + LINGER);
            }
            _ => self.shut_down(key, "closed"),
        }
        self.endings.remove(&key);
        self.disown(key);
    }

    /// What it has received so far is still reported.
    pub(super) fn shut_down(&mut self, key: StreamKey, cause: &str) {
        let Stream::Open(open) = &mut self.streams[key] else {
            if self.finished.insert(key) {
                self.endings.insert(key, cause.into());
            }
            return;
        };
        if std::mem::replace(&mut open.stage, Stage::Draining) == Stage::Draining {
            return;
        }
        self.endings.extend(open.owned.then(|| (key, cause.into())));
        if open.queue_pair.shut_down().is_ok() && self.pools[open.pool].queues.shares_receives() {
            self.deadlines.insert(key, Instant::now() + DRAIN_TIME);
            if self.tuning.assumes_last_receive {
                open.queue_pair.subject().announce(Note::LastReceive);
            }
        } else {
            self.finished.insert(key);
        }
    }

    pub(super) fn take_note(&mut self, addressee: Addressee, note: Note) {
        match (addressee, note) {
            (Addressee::Pool(index), _) => self.pools[index].broken = true,
            (Addressee::Stream(key), Note::Failed(cause)) => self.shut_down(key, cause),
            (Addressee::Stream(key), Note::LastReceive) => {
                tracing::debug!("an RDMA connection has had its last receive");
                self.finish(key, "the RDMA connection has failed");
            }
        }
    }

    pub(super) fn end_what_is_due(&mut self, report: &mut impl FnMut(StreamKey, StreamEvent<'_>)) {
        self.enforce_deadlines();
        let broken = self.pools.iter().filter(|(_, pool)| pool.broken);
        for key in Vec::from_iter(broken.flat_map(|(_, pool)| pool.streams.values().copied())) {
            self.finish(key, "the RDMA device has failed or gone");
        }
        while !(self.endings.is_empty() && self.finished.is_empty()) {
            let (endings, finished) = (take(&mut self.endings), take(&mut self.finished));
            self.complete_all(report);
            for (key, cause) in endings {
                self.disown(key);
                report(key, StreamEvent::Ended(&cause));
            }
            finished.into_iter().for_each(|key| self.destroy(key));
            // Before another queue pair can get one of their numbers.
            self.complete_all(report);
        }
        self.pools.retain(|_, pool| !pool.broken || !pool.streams.is_empty());
    }

    fn enforce_deadlines(&mut self) {
        if self.deadlines.is_empty() {
            return;
        }
        let now = Instant::now();
        let overdue = self.deadlines.iter().filter(|&(_, &deadline)| deadline <= now);
        for key in Vec::from_iter(overdue.map(|(&key, _)| key)) {
            match &self.streams[key] {
                Stream::Open(open) if open.stage == Stage::Draining => {
                    _ = self.finished.insert(key)
                }
                _ => self.shut_down(key, "it said nothing"),
            }
        }
    }

    fn finish(&mut self, key: StreamKey, cause: &str) {
        self.shut_down(key, cause);
        self.finished.insert(key);
    }

    fn disown(&mut self, key: StreamKey) {
        if let Stream::Open(open) = &mut self.streams[key] {
            open.owned = false;
        }
    }

    fn destroy(&mut self, key: StreamKey) {
        self.deadlines.remove(&key);
        self.by_id.retain(|_, stream| *stream != key);
        if let Stream::Open(open) = self.streams.remove(key) {
            drop(open.subscription);
            self.pools[open.pool].dismiss(open.queue_pair, open.credits.borrowed());
        }
    }
}
