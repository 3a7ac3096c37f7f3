//! The side of the backup: keeping copies, and inheriting when their owner fails.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Call, Declined, Order, Receipt, Writes, weight};
use crate::model::{LockId, Member, NodeId, Refusal, SessionId, Token};

/// Sessions that it keeps copies for.
const PRIMARIES_MAX: usize = 16;
/// Failures with nothing left to flush for which it can vouch again, should a server forget that it has.
const FINISHED_MAX: usize = 256;
/// Stores of one failure's copies that are under way at a time.
const STORES_MAX: usize = 256;

/// What [`Copies`] needs its host to do about a failed session. Start them in order.
#[derive(Debug, PartialEq, Eq)]
pub enum Duty<W> {
    /// [Claim](crate::Client::claim_all) these locks, and report each as [claimed](Copies::claimed).
    Claim(SessionId, Vec<LockId>),
    /// Say [`done`](crate::Client::done).
    Done(SessionId),
    /// Say [`give_up`](crate::Client::give_up).
    GiveUp(SessionId),
    /// Write this durably with its token, and report whether it is [stored](Copies::stored).
    Store(SessionId, LockId, Token, W),
    /// Release the inherited hold as [settled](crate::Inherited::release_settled), and report
    /// when that is [confirmed](Copies::settled).
    Settle(SessionId, LockId),
    /// Release it plainly, which leaves its mark.
    Release(SessionId, LockId),
    /// The claim came too late, so this lock's last writes are lost. Tell an operator.
    ReportLoss(SessionId, LockId),
}

/// One stream's copies. That it exists says that the stream has had no gap.
#[derive(Debug)]
struct Mirror<W> {
    naming: u64,
    next_number: u64,
    copies: BTreeMap<LockId, W>,
    bytes: usize,
    /// Storage has their copies, and the lock server may not know it.
    unsettled: BTreeSet<LockId>,
    /// Its session has failed. That may only be paused, and must not be told that a write is safe.
    is_sealed: bool,
    /// This node's present session has been told so.
    is_due: bool,
}

impl<W: Writes> Mirror<W> {
    fn is_finished(&self) -> bool {
        self.is_sealed && self.copies.is_empty() && self.unsettled.is_empty()
    }

    fn remove(&mut self, lock: LockId) -> Option<W> {
        self.copies.remove(&lock).inspect(|copy| self.bytes -= weight(copy))
    }

    fn insert(&mut self, lock: LockId, copy: W) {
        self.remove(lock);
        self.bytes += weight(&copy);
        self.copies.insert(lock, copy);
    }
}

/// How far this node's present session has got with one failure.
#[derive(Debug, Default)]
struct Inheritance {
    undecided: BTreeSet<LockId>,
    granted: BTreeMap<LockId, Token>,
    /// Someone waits for these, so they go first.
    recalled: VecDeque<LockId>,
    storing: BTreeSet<LockId>,
    settling: BTreeSet<LockId>,
}

impl Inheritance {
    fn has(&self, lock: LockId) -> bool {
        self.undecided.contains(&lock)
            || self.granted.contains_key(&lock)
            || self.storing.contains(&lock)
            || self.settling.contains(&lock)
    }

    fn is_over(&self) -> bool {
        [&self.undecided, &self.storing, &self.settling].iter().all(|it| it.is_empty())
            && self.granted.is_empty()
    }

    fn start_storing(&mut self) -> Option<(LockId, Token)> {
        if self.storing.len() >= STORES_MAX {
            return None;
        }
        let mut recalled = std::iter::from_fn(|| self.recalled.pop_front());
        let next = recalled.find_map(|lock| self.granted.remove_entry(&lock));
        next.or_else(|| self.granted.pop_first()).inspect(|it| _ = self.storing.insert(it.0))
    }
}

/// What a node keeps as the backup of others. It outlasts the node's own sessions, so a node that
/// has copies should join again at once, whatever else is wrong.
#[derive(Debug)]
pub struct Copies<W> {
    node: NodeId,
    bytes_max: usize,
    mirrors: BTreeMap<SessionId, Mirror<W>>,
    inheritances: BTreeMap<SessionId, Inheritance>,
    has_resigned: bool,
    duties: VecDeque<Duty<W>>,
}

impl<W: Writes> Copies<W> {
    /// For up to 16 primaries, each of which may have `bytes_max` unflushed.
    pub fn new(node: NodeId, bytes_max: usize) -> Self {
        let (mirrors, inheritances, duties) = Default::default();
        Self { node, bytes_max, mirrors, inheritances, has_resigned: false, duties }
    }

    /// The next thing to do. After each other call, take them all.
    pub fn poll(&mut self) -> Option<Duty<W>> {
        self.duties.pop_front().or_else(|| {
            self.inheritances.iter_mut().find_map(|(&session, inheritance)| {
                let (lock, token) = inheritance.start_storing()?;
                let copy = self.mirrors[&session].copies[&lock].clone();
                Some(Duty::Store(session, lock, token, copy))
            })
        })
    }

    /// Does a primary's call. `is_valid` is [that](crate::Client::is_valid) of this node's session:
    /// a copy makes a write safe only at a node that could claim its lock.
    pub fn take(&mut self, call: Call<W>, is_valid: bool) -> Result<Receipt, Declined> {
        let Call { session, naming, number, order } = call;
        match (self.mirrors.get(&session), &order) {
            (Some(mirror), _) if mirror.is_sealed => return Err(Declined::Sealed),
            _ if self.has_resigned => return Err(Declined::Resigned),
            (_, Order::Open(_) | Order::Keep(..)) if !is_valid => {
                return Err(Declined::CannotClaim);
            }
            // One that was given up on may still arrive, and must not wipe its successor.
            (earlier, &Order::Open(node))
                if number == 0 && earlier.is_none_or(|it| it.naming < naming) =>
            {
                self.open(session, naming, node)?;
            }
            _ => {}
        }
        let mirror = self.mirrors.get_mut(&session);
        let mirror = mirror.filter(|it| (it.naming, it.next_number) == (naming, number));
        let mirror = mirror.ok_or(Declined::Gap)?;
        match order {
            Order::Open(_) => {}
            // The primary keeps the limit. This is for one that does not.
            Order::Keep(..) | Order::Replace(..) if mirror.bytes / 2 > self.bytes_max => {
                return Err(Declined::Full);
            }
            Order::Keep(lock, writes) => match mirror.remove(lock) {
                Some(mut copy) => {
                    copy.absorb(writes);
                    mirror.insert(lock, copy);
                }
                None => mirror.insert(lock, writes),
            },
            Order::Replace(lock, writes) => mirror.insert(lock, writes),
            Order::Drop(lock) => _ = mirror.remove(lock),
        }
        mirror.next_number += 1;
        Ok(Receipt { naming, number, room: self.bytes_max })
    }

    fn open(&mut self, session: SessionId, naming: u64, node: NodeId) -> Result<(), Declined> {
        if node != self.node {
            return Err(Declined::OtherNode { own: self.node, wanted: node });
        }
        if !self.mirrors.contains_key(&session) && self.primaries().count() >= PRIMARIES_MAX {
            return Err(Declined::Full);
        }
        let (next_number, copies, bytes, unsettled, is_sealed, is_due) = Default::default();
        let mirror = Mirror { naming, next_number, copies, bytes, unsettled, is_sealed, is_due };
        self.mirrors.insert(session, mirror);
        Ok(())
    }

    /// Takes a [`Notice::NodeFailed`](crate::Notice::NodeFailed). Taking it again does no harm.
    ///
    /// Copies of another naming are out of date: another process has been the backup since. It
    /// then gives up and writes nothing, as it does if it has no copies. It says whether it has
    /// dropped any as out of date.
    pub fn failed(&mut self, session: SessionId, naming: Option<u64>) -> bool {
        let mirror = self.mirrors.get_mut(&session);
        let Some(mirror) = mirror.filter(|it| naming.is_none_or(|naming| naming == it.naming))
        else {
            self.inheritances.remove(&session);
            self.duties.push_back(Duty::GiveUp(session));
            return self.mirrors.remove(&session).is_some_and(|it| !it.copies.is_empty());
        };
        (mirror.is_sealed, mirror.is_due) = (true, true);
        let inheritance = self.inheritances.entry(session).or_default();
        let locks = mirror.copies.keys().chain(&mirror.unsettled).copied();
        let locks = Vec::from_iter(locks.filter(|&it| !inheritance.has(it)));
        inheritance.undecided.extend(&locks);
        if !locks.is_empty() {
            self.duties.push_back(Duty::Claim(session, locks));
        } else if inheritance.undecided.is_empty() {
            self.duties.push_back(Duty::Done(session));
        }
        self.tidy(session);
        false
    }

    /// Reports one lock of a [`Duty::Claim`]. A claim that is left undecided, as by `Limit`, is
    /// asked for again, so pause before reporting that.
    pub fn claimed(&mut self, session: SessionId, lock: LockId, outcome: Result<Token, Refusal>) {
        let inheritance = self.inheritances.get_mut(&session);
        let Some(inheritance) = inheritance.filter(|it| it.undecided.contains(&lock)) else {
            return self.duties.extend(outcome.ok().map(|_| Duty::Release(session, lock)));
        };
        let mirror = self.mirrors.get_mut(&session).expect("it lasts as long as its inheritance");
        match outcome {
            // An earlier session has stored it, and was lost before it could say so.
            Ok(_) if mirror.unsettled.contains(&lock) => {
                inheritance.settling.insert(lock);
                self.duties.push_back(Duty::Settle(session, lock));
            }
            Ok(token) => _ = inheritance.granted.insert(lock, token),
            Err(Refusal::Limit | Refusal::Overlap | Refusal::Timeout | Refusal::Cancelled) => {
                return self.duties.push_back(Duty::Claim(session, vec![lock]));
            }
            Err(refusal) => {
                mirror.unsettled.remove(&lock);
                let is_lost = mirror.remove(lock).is_some() && refusal == Refusal::TooLate;
                self.duties.extend(is_lost.then_some(Duty::ReportLoss(session, lock)));
            }
        }
        inheritance.undecided.remove(&lock);
        // Others need wait only for the locks that are claimed, so this does not wait for the flush.
        self.duties.extend(inheritance.undecided.is_empty().then_some(Duty::Done(session)));
        self.tidy(session);
    }

    /// Takes a [`Notice::InheritedRecalled`](crate::Notice::InheritedRecalled).
    pub fn recalled(&mut self, session: SessionId, lock: LockId) {
        if let Some(inheritance) = self.inheritances.get_mut(&session).filter(|it| it.has(lock)) {
            inheritance.recalled.push_back(lock);
        }
    }

    /// Reports a [`Duty::Store`]. A copy that storage has not taken is kept for the next notice.
    pub fn stored(&mut self, session: SessionId, lock: LockId, is_stored: bool) {
        let was_asked =
            self.inheritances.get_mut(&session).is_some_and(|it| it.storing.remove(&lock));
        // The copy goes first. One that outlived its lock could be claimed blind after a restart.
        if was_asked && is_stored {
            let mirror =
                self.mirrors.get_mut(&session).expect("it lasts as long as its inheritance");
            mirror.remove(lock);
            mirror.unsettled.insert(lock);
            self.inheritances.entry(session).or_default().settling.insert(lock);
            self.duties.push_back(Duty::Settle(session, lock));
        } else {
            self.duties.push_back(Duty::Release(session, lock));
        }
        self.tidy(session);
    }

    /// Reports that the lock server has confirmed a [`Duty::Settle`].
    pub fn settled(&mut self, session: SessionId, lock: LockId) {
        if self.inheritances.get_mut(&session).is_some_and(|it| it.settling.remove(&lock)) {
            self.mirrors.entry(session).and_modify(|it| _ = it.unsettled.remove(&lock));
            self.tidy(session);
        }
    }

    /// This node's own session has ended. Report no duty from before; the next session is told of
    /// the failures again.
    pub fn session_ended(&mut self) {
        self.inheritances.clear();
        self.duties.clear();
        self.mirrors.values_mut().for_each(|mirror| mirror.is_due = false);
    }

    /// Takes a [`Notice::MemberLeft`](crate::Notice::MemberLeft), in its order among the notices.
    pub fn left(&mut self, session: SessionId) {
        self.mirrors.retain(|&id, mirror| id != session || mirror.is_sealed);
    }

    /// Drops the copies that nobody can need: of a session that has gone or moved to another backup,
    /// and of a failure that is over. Call it after joining and whenever the members change, and
    /// first take every notice that had arrived when the list did.
    pub fn retain(&mut self, members: &[Member]) {
        let newest = members.iter().map(|it| it.session).max();
        self.mirrors.retain(|&id, mirror| match members.iter().find(|it| it.session == id) {
            _ if mirror.is_sealed => mirror.is_due || mirror.is_finished(),
            Some(primary) => primary.naming <= mirror.naming,
            None => Some(id) > newest,
        });
    }

    /// Whether it could flush for this session, were that to fail under this naming.
    pub fn covers(&self, session: SessionId, naming: u64) -> bool {
        self.mirrors.get(&session).is_some_and(|it| it.naming == naming)
    }

    /// Declines every call from now on. Hang up on the primaries, so that each un-names this node.
    pub fn resign(&mut self) {
        self.has_resigned = true;
    }

    /// Whether any session still depends on this node. Take the notices first, as for `retain`.
    pub fn is_needed(&self, members: &[Member]) -> bool {
        let names_it = |it: &&Member| it.backup.node() == Some(self.node);
        !self.inheritances.is_empty()
            || members.iter().filter(names_it).any(|it| self.primaries().any(|id| id == it.session))
    }

    /// The sessions whose copies it keeps.
    pub fn primaries(&self) -> impl Iterator<Item = SessionId> {
        let in_use = self.mirrors.iter().filter(|(_, it)| !it.is_finished());
        in_use.map(|(&session, _)| session)
    }

    /// What all of its copies take.
    pub fn bytes(&self) -> usize {
        self.mirrors.values().map(|mirror| mirror.bytes).sum()
    }

    fn tidy(&mut self, session: SessionId) {
        if !self.inheritances.get(&session).is_some_and(Inheritance::is_over) {
            return;
        }
        self.inheritances.remove(&session);
        if self.mirrors.len() > PRIMARIES_MAX + FINISHED_MAX {
            let oldest = self.mirrors.iter().find(|(_, it)| it.is_finished());
            oldest.map(|it| *it.0).and_then(|oldest| self.mirrors.remove(&oldest));
        }
    }
}
