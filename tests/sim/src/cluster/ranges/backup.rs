//! A node as the backup of one that wrote ranges: claim, pass the verdict, flush, settle.

use std::collections::{BTreeMap, BTreeSet};

use heirlock::internals::client::core::{BatchId, ClaimKey};
use heirlock::internals::model::Time;
use heirlock::internals::wire::Verdict;
use heirlock::{ByteRange, LockId, Mode, Refusal, Release, Request, SessionId};

use super::{ByteWrite, places};
use crate::checks::Checked;
use crate::cluster::stripe::lock_id;
use crate::cluster::{Cluster, Message, NodeIndex};
use crate::scenario::BYTES;
use crate::tally::Path;
use crate::world::Wait;

#[derive(Default)]
pub struct Recoveries {
    /// The library repeats a verdict, so one recovery of each is enough for a life.
    heard_of: BTreeSet<SessionId>,
    /// By failed session. It counts one until the claims have been made.
    unanswered: BTreeMap<SessionId, usize>,
    batches: Vec<(SessionId, BatchId, Wait)>,
}

impl Recoveries {
    pub fn are_under_way(&self) -> bool {
        !self.unanswered.is_empty()
    }
}

impl Cluster {
    pub(super) fn note_failure(&mut self, index: NodeIndex, failed: SessionId) {
        let has_ended = self.life(index).ended;
        let recoveries = &mut self.writer(index).recoveries;
        if !has_ended && recoveries.heard_of.insert(failed) {
            recoveries.unanswered.insert(failed, 1);
            let delay = self.io_delay();
            self.remind(index, delay, Message::Recover(failed));
        }
    }

    /// It claims what it has copies of. Now and then it claims more, which must do no harm but marks.
    pub(super) fn claim_copies(&mut self, index: NodeIndex, failed: SessionId) {
        let mirror = self.disks.mirrors.get_mut(&failed);
        let copies = mirror.map(|it| (it.is_sealed = true, it.copies).1).unwrap_or_default();
        let mut claims = Vec::new();
        for (lock, copies) in
            copies.chunks(BYTES).enumerate().filter(|it| it.1.iter().any(Option::is_some))
        {
            let (mut start, is_wild) = (0, self.is_wild());
            match self.world.random.u8(..6) {
                0 if is_wild => claims.push((lock_id(lock), ByteRange::WHOLE)),
                1 if is_wild => claims.push((lock_id(lock), (0..BYTES as u64).into())),
                _ => {
                    for run in copies.chunk_by(|one, next| one.is_some() == next.is_some()) {
                        let range = ByteRange::new(start, start + run.len() as u64);
                        claims.extend(run[0].map(|_| (lock_id(lock), range)));
                        start = range.end();
                    }
                }
            }
        }
        self.say(index, format_args!("claims {claims:?} from {failed}"));
        self.writer(index).recoveries.unanswered.insert(failed, claims.len() + 1);
        if self.has_cache(index) {
            let started = self.cache_of(index).with_common(|common| common.claim(failed, claims));
            let (id, ticket) = started.expect("it is open");
            self.writer(index).recoveries.batches.push((failed, id, Wait::new(Ok(ticket))));
        } else {
            for (lock, range) in claims {
                let request = Request::new(Mode::ProtectedWrite).range(range);
                self.machine(index)
                    .request(lock, Some(failed), request, || Time::NEVER)
                    .expect("it is open");
            }
        }
        self.count_answer(index, failed);
    }

    pub(super) fn collect_claimed_ranges(&mut self, index: NodeIndex) {
        let batches = &mut self.writer(index).recoveries.batches;
        for (from, id, _) in Vec::from_iter(batches.extract_if(.., |it| it.2.poll().is_some())) {
            let outcomes = self.cache_of(index).with_common(|common| common.collect_claims(id));
            for (key, outcome) in outcomes.expect("it is open") {
                self.handle_claimed_range(
                    index,
                    (from, key.lock, key.range),
                    outcome.map(|it| it.unverified),
                );
            }
        }
    }

    /// A grant says whether it is unverified.
    pub(super) fn handle_claimed_range(
        &mut self,
        index: NodeIndex,
        (from, lock, range): (SessionId, LockId, ByteRange),
        outcome: Result<bool, Refusal>,
    ) {
        match outcome {
            Ok(is_blind) => {
                self.tally.reach(if is_blind { Path::BlindClaim } else { Path::Inherited });
                self.writer(index).inherited.push(ClaimKey { from, lock, range });
            }
            Err(Refusal::TooLate) => self.tally.reach(Path::TooLate),
            Err(_) => {}
        }
        self.count_answer(index, from);
    }

    fn count_answer(&mut self, index: NodeIndex, failed: SessionId) {
        let unanswered = &mut self.writer(index).recoveries.unanswered;
        *unanswered.get_mut(&failed).expect("it has claimed") -= 1;
        if unanswered[&failed] > 0 {
            return;
        }
        unanswered.remove(&failed);
        // A session that never came to write has nothing to lose.
        let has_gap = self.disks.mirrors.get(&failed).is_some_and(|mirror| mirror.has_gap);
        let verdict = if has_gap { Verdict::GiveUp } else { Verdict::Done };
        self.observe_verdict(failed);
        if self.has_cache(index) {
            let ticket =
                self.cache_of(index).with_common(|common| common.conclude(failed, verdict));
            ticket.into_iter().for_each(|ticket| ticket.discard());
        } else {
            let _ = self.machine(index).conclude(failed, verdict);
        }
    }

    /// One claim at a time, so that faults come between.
    pub(super) fn flush_inherited(&mut self, index: NodeIndex) -> Checked {
        let Some(key @ ClaimKey { from, lock, range }) = self.writer(index).inherited.pop() else {
            return Ok(());
        };
        let client = self.life(index).client;
        let mut is_settled = !self.disks.mirrors[&from].has_gap;
        for (run, held) in self.world.held_ranges(client, lock, Some(from)) {
            if run.overlaps(range) && run.intersection(range) != range {
                self.tally.reach(Path::PartlyInherited);
            }
            for place in places(lock, run.intersection(range)) {
                let Some(version) = self.disks.mirrors[&from].copies[place] else { continue };
                match self.send_byte(index, ByteWrite { place, token: held.token, version })? {
                    true => {
                        self.disks.mirrors.get_mut(&from).expect("it has copies").copies[place] =
                            None
                    }
                    false => is_settled = false,
                }
            }
        }
        if !self.has_cache(index) {
            let how = Release::new().inherited_from(from).range(range);
            let how = if is_settled { how.settled() } else { how };
            self.machine(index).lower(lock, None, how).expect("it is held");
        } else if is_settled {
            let ticket = self.cache_of(index).with_cache(lock, |cache| cache.settle_claim(key));
            ticket.expect("it is open").discard();
        } else {
            self.cache_of(index).with_cache(lock, |cache| cache.leave_claim(key));
        }
        Ok(())
    }
}
