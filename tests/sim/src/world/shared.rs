//! The core as a `Client` has it, with the world in place of its threads.
//!
//! Nothing here runs unasked. The driver has a turn after input or at its deadline, the hooks after
//! their waker's call, and a future is polled after its own. So a lost wake-up shows.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};

use heirlock::internals::client::core::{
    Admission, Cache, CacheTerms, Caches, Chore, Common, Entered, Lane, Lanes, Line, Link,
    LocalRequest, Part, Phase, Seat, Session, Share, Standing, Ticket, next_chore, reshard,
};
use heirlock::internals::model::{CoarseTime, Time};
use heirlock::internals::wire::Route;
use heirlock::{ByteRange, Error, Grant, LockId, Mode, Token};

/// More turns than this at one instant are a busy loop.
const TURNS_AT_ONCE_MAX: u32 = 10_000;

pub struct Shared {
    pub common: Common,
    pub caches: Arc<Caches>,
    shards: Shards,
    chore_bell: Arc<Bell>,
    last_shard: usize,
    /// The time of the last turn, and how many there have been then.
    turns: (Time, u32),
    /// Every grant that a server has sent it.
    pub grants: Vec<Grant>,
    /// How often it has seen to the heartbeat while dealing its locks out anew.
    pub keep_alives: usize,
}

struct Shards {
    all: Vec<Cache>,
    standing: Arc<Standing>,
    now: Time,
    /// Of the driver's next turn.
    due: Time,
    /// How many wakers they have woken.
    wakes: usize,
}

impl Shards {
    /// Of about four milliseconds, like the kernel's.
    fn tick(&self) -> CoarseTime {
        CoarseTime(NonZeroU64::MIN | self.now.0 >> 22 << 1)
    }

    fn wake(woken: &mut Vec<Waker>) -> usize {
        woken.drain(..).map(Waker::wake).count()
    }
}

impl Lanes for Shards {
    type Part = Cache;

    fn count(&self) -> usize {
        self.all.len()
    }

    fn with<R>(&mut self, shard: usize, act: impl FnOnce(&mut Cache) -> R) -> R {
        let lasts = self.standing.lasts(self.tick(), || self.now);
        let cache = &mut self.all[shard];
        cache.observe(lasts);
        let result = act(cache);
        self.wakes += Self::wake(&mut cache.lane_mut().woken);
        self.due = self.due.min(cache.deadline());
        result
    }
}

/// The driver's side.
impl Shared {
    pub(super) fn new(session: Session, terms: CacheTerms, seed: u64, now: Time) -> Self {
        let (standing, chore_bell) = (session.standing().clone(), Bell::rung());
        let caches = Arc::new(Caches::new(terms, standing.clone(), chore_bell.clone().into()));
        let all = vec![Cache::new(session.first_lane(seed), caches.clone())];
        Self {
            common: Common::new(session),
            caches,
            shards: Shards { all, standing, now, due: now, wakes: 0 },
            chore_bell,
            last_shard: 0,
            turns: (now, 0),
            grants: Vec::new(),
            keep_alives: 0,
        }
    }

    pub(super) fn set_clock(&mut self, now: Time) {
        self.shards.now = now;
    }

    pub(super) fn due(&self) -> Time {
        self.shards.due
    }

    /// Whether the driver has been called and has yet to come.
    pub fn is_due(&self) -> bool {
        self.shards.due <= self.shards.now
    }

    pub(super) fn shards(&self) -> usize {
        self.shards.count()
    }

    pub(super) fn link(&mut self, line: Line) -> &mut Link {
        match line {
            Line::Lookout => &mut self.common.session.lookout.link,
            Line::Session(Route::Control) => &mut self.common.session.control,
            Line::Session(Route::Shard(shard)) => &mut self.shards.all[shard].lane_mut().link,
        }
    }

    pub(super) fn turn(&mut self) {
        let Self { common, shards, turns, .. } = self;
        let now = shards.now;
        *turns = (now, if turns.0 == now { turns.1 + 1 } else { 0 });
        assert!(turns.1 < TURNS_AT_ONCE_MAX, "the driver never sleeps");
        let had_ended = shards.standing.is(Phase::Ended);
        common.turn(now, shards);
        common.session.take_wish_for_keys();
        let count = common.wants_resharding(shards.count());
        if let Some(count) = count {
            shards.all = reshard(&mut shards.all, count, || {
                self.keep_alives += 1;
                common.session.keep_alive(now);
            });
        }
        shards.wakes += Shards::wake(common.woken());
        shards.due = common.deadline();
        shards.each(|_| {});
        if had_ended {
            shards.due = Time::NEVER;
        } else if count.is_some() || shards.standing.is(Phase::Ended) {
            shards.due = now;
        }
    }

    /// A blocked caller reads a shard's input in the driver's place. Says whether it may.
    pub(super) fn lead(&mut self, shard: usize) -> bool {
        self.shards.with(shard, |cache| {
            let link = &cache.lane().link;
            let may_lead = cache.is_trusted() && link.is_up() && !link.calls();
            may_lead.then(|| cache.read_answers()).is_some()
        })
    }

    /// Room on a link may let bulk work go on.
    pub(super) fn note_written(&mut self, shard: usize) {
        self.shards.with(shard, |_| {});
    }

    /// Heartbeats give the driver turns anyway, so a missing deadline would only make work late.
    /// A turn that nobody has asked for must therefore find nothing to do.
    pub(super) fn check_idle(&mut self) {
        if self.shards.standing.phase() > Phase::Confirming {
            return;
        }
        let wakes = self.shards.wakes;
        self.turn();
        assert_eq!(wakes, self.shards.wakes, "someone was to be woken, and the driver slept");
        for line in (0..self.shards() + 2).map(Line::numbered) {
            let has_output = !self.link(line).output().is_empty();
            assert!(!has_output, "there was work for {line:?}, and the driver slept");
        }
        if !self.has_chore_call() {
            let chore = next_chore(&mut self.shards, &mut self.last_shard);
            assert!(chore.is_none(), "the hooks slept through {chore:?}");
        }
    }
}

/// The users' side. Afterwards, [`flush`](super::World::flush).
impl Shared {
    pub fn standing(&self) -> &Standing {
        &self.shards.standing
    }

    pub fn lane(&self, lock: LockId) -> &Lane {
        self.shards.all[lock.shard(self.shards())].lane()
    }

    /// For a look that is to change nothing.
    pub fn caches(&self) -> &[Cache] {
        &self.shards.all
    }

    pub fn with_cache<R>(&mut self, lock: LockId, act: impl FnOnce(&mut Cache) -> R) -> R {
        self.shards.with_lock(lock, act)
    }

    pub fn with_common<R>(&mut self, act: impl FnOnce(&mut Common) -> R) -> R {
        let result = act(&mut self.common);
        Shards::wake(self.common.woken());
        self.shards.due = Time(0);
        result
    }

    pub fn has_chore_call(&self) -> bool {
        self.chore_bell.is_rung()
    }

    /// The hooks' thread goes on until it finds none, and then sleeps.
    pub fn next_chore(&mut self) -> Option<Chore> {
        self.chore_bell.take().then_some(())?;
        next_chore(&mut self.shards, &mut self.last_shard)
            .inspect(|_| self.chore_bell.wake_by_ref())
    }

    pub fn finish_chore(&mut self, chore: Chore, outcome: Result<(), &str>) {
        let (lock, now) = (chore.lock(), self.shards.now);
        self.with_cache(lock, |cache| cache.finish_chore(lock, outcome.map_err(Arc::from), now));
    }

    /// Starts to take a lock, or with `held` to upgrade a guard.
    pub fn ask(&mut self, request: LocalRequest) -> Asking {
        let LocalRequest { lock, range, mode, held, .. } = request;
        let enter = || self.caches.enter(lock, mode, self.shards.tick(), || self.shards.now);
        let seated = (held.is_none() && range.is_whole()).then(enter).flatten();
        let entered = match seated {
            Some((_, token)) => Ok(Entered::Now(Admission { token, needs_repair: false })),
            None => self.with_cache(lock, |cache| cache.enter(&request)),
        };
        let ticket = entered.map(|entered| match entered {
            Entered::Now(admission) => Ticket::answered(Ok(admission)),
            Entered::Queued(place) => place,
        });
        Asking { request, seat: seated.map(|(seat, _)| seat), wait: Wait::new(ticket) }
    }

    /// The guard that an upgrade gives is for [`finish_upgrade`](Self::finish_upgrade).
    pub fn poll(&mut self, asking: &mut Asking) -> Option<Result<Guard, Error>> {
        let Asking { request: LocalRequest { lock, range, mode, .. }, seat, .. } = *asking;
        let admission = self.caches.collect(asking.wait.poll()?);
        Some(admission.map(|Admission { token, needs_repair }| Guard {
            lock,
            range,
            mode,
            token,
            needs_repair,
            seat,
            id: 0,
        }))
    }

    /// Drops a future that has not been ready.
    pub fn withdraw(&mut self, Asking { request, seat, wait }: Asking) {
        if !seat.is_some_and(|seat| self.caches.leave(seat)) {
            wait.ticket.forget_waker();
            self.with_cache(request.lock, |cache| cache.withdraw(&request, &wait.ticket));
        }
    }

    pub fn finish_upgrade(&mut self, guard: &mut Guard, upgraded: Guard) {
        let Guard { lock, seat, id, .. } = *guard;
        self.with_cache(lock, |cache| cache.finish_upgrade(guard.share(), id, upgraded.mode));
        *guard = Guard { seat, id, ..upgraded };
    }

    pub fn downgrade(&mut self, guard: &mut Guard, mode: Mode) {
        self.with_cache(guard.lock, |cache| cache.downgrade(guard.share(), guard.id, mode));
        guard.mode = mode;
    }

    /// Returns the part from `at` on.
    pub fn split_off(&mut self, guard: &mut Guard, at: u64) -> Guard {
        self.with_cache(guard.lock, |cache| cache.split_lock(guard.lock)).expect("it takes ranges");
        let rest = ByteRange::new(at, guard.range.end());
        (guard.range, guard.seat) = (ByteRange::new(guard.range.start(), at), None);
        Guard { range: rest, id: 0, ..*guard }
    }

    pub fn downgrade_confirmed(&mut self, guard: &mut Guard, mode: Mode) -> Wait {
        self.downgrade(guard, mode);
        Wait::new(self.with_cache(guard.lock, |cache| cache.lower_hold(guard.share())))
    }

    pub fn clean(&mut self, lock: LockId) -> Wait {
        Wait::new(self.with_cache(lock, |cache| cache.clean(lock)))
    }

    pub fn watch(&mut self, guard: &mut Guard) -> Wait {
        if guard.id == 0 {
            guard.id = self.caches.new_guard_id();
        }
        Wait::new(Ok(self.with_cache(guard.lock, |cache| cache.watch(guard.share(), guard.id))))
    }

    pub fn release(&mut self, guard: Guard) -> Wait {
        Wait::new(Ok(self.with_cache(guard.lock, |cache| cache.release(guard.share()))))
    }

    pub fn drop_guard(&mut self, guard: Guard) {
        if !guard.seat.is_some_and(|seat| self.caches.leave(seat)) {
            self.with_cache(guard.lock, |cache| cache.leave(guard.share()));
        }
    }
}

#[derive(Debug)]
#[must_use]
pub struct Guard {
    pub lock: LockId,
    pub range: ByteRange,
    pub mode: Mode,
    pub token: Token,
    pub needs_repair: bool,
    pub seat: Option<Seat>,
    id: u64,
}

impl Guard {
    pub fn share(&self) -> Share {
        Share { lock: self.lock, range: self.range, mode: self.mode }
    }
}

/// The future of a lock or an upgrade.
#[must_use]
pub struct Asking {
    pub request: LocalRequest,
    seat: Option<Seat>,
    pub wait: Wait<Admission>,
}

/// A future, in a task of its own.
pub struct Wait<T = ()> {
    ticket: Ticket<T>,
    bell: Arc<Bell>,
}

impl<T> Wait<T> {
    pub fn new(ticket: Result<Ticket<T>, Error>) -> Self {
        let ticket = ticket.unwrap_or_else(|error| Ticket::answered(Err(error)));
        Self { ticket, bell: Bell::rung() }
    }

    /// Whether it is to be polled.
    pub fn is_woken(&self) -> bool {
        self.bell.is_rung()
    }

    pub fn poll(&mut self) -> Option<Result<T, Error>> {
        match self.bell.take().then(|| self.ticket.poll(&self.bell.clone().into()))? {
            Poll::Ready(answer) => Some(answer),
            Poll::Pending => None,
        }
    }

    pub fn discard(self) {
        self.ticket.discard();
    }
}

struct Bell(AtomicBool);

impl Bell {
    fn rung() -> Arc<Self> {
        Arc::new(Self(AtomicBool::new(true)))
    }

    fn is_rung(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}
