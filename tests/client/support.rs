//! Servers, clients and ways to wait that fail rather than hang.

use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use heirlock::server::{Server, ServerConfig};
use heirlock::{
    ByteRange, Client, ClientBuilder, Config, Connection, Event, Flush, FlushCompletion, Grant,
    Guard, LockError, LockId, LockState, Mode, Refusal, Release, Request, SessionId,
};

pub use heirlock::Mode::{
    ConcurrentRead as CR, ConcurrentWrite as CW, Exclusive as EX, Null as NL, ProtectedRead as PR,
    ProtectedWrite as PW,
};

/// Only a broken test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const LOCK: LockId = LockId::new(1);
pub const OTHER: LockId = LockId::new(2);

/// Its recoveries end only by a verdict, and it leaves the cores to the tests.
pub fn server_config() -> ServerConfig {
    ServerConfig::new().shards(2).recovery_period(None).spin(Duration::ZERO)
}

pub fn server() -> Server {
    Server::start(server_config()).unwrap()
}

/// With a lease that no busy machine lets run out.
pub fn config(server: &Server) -> Config {
    Config::new(server.url()).lease(Duration::from_secs(60)).connect_timeout(PATIENCE)
}

pub fn client(server: &Server) -> Client {
    Client::connect(config(server)).unwrap()
}

pub fn server_and_clients<const N: usize>() -> (Server, [Client; N]) {
    let server = server();
    let clients = [(); N].map(|()| client(&server));
    (server, clients)
}

/// Flushes that the test finishes by hand.
pub struct Flushes(Receiver<(Flush, FlushCompletion)>);

impl Flushes {
    pub fn start() -> (Server, Client, Self) {
        let server = server();
        let (client, flushes) = Self::of(Client::builder(config(&server)));
        (server, client, flushes)
    }

    pub fn of(builder: ClientBuilder) -> (Client, Self) {
        let (sender, receiver) = channel();
        let builder = builder.on_flush_deferred(move |flush, completion| {
            let _ = sender.send((flush, completion));
        });
        (builder.connect().unwrap(), Self(receiver))
    }

    pub fn next(&self) -> (Flush, FlushCompletion) {
        self.0.recv_timeout(PATIENCE).unwrap()
    }

    pub fn is_empty(&self) -> bool {
        self.0.try_recv().is_err()
    }
}

/// A second session that shows what the server does, with no cache in between.
pub struct Peer(pub Connection);

impl Peer {
    pub fn new(server: &Server) -> Self {
        let mut peer = Self(Connection::connect(config(server)).unwrap());
        assert!(matches!(peer.event(), Event::Ready { .. }));
        peer
    }

    pub fn event(&mut self) -> Event {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.0.next_event() {
                Some(Event::Recall { .. }) => {}
                Some(event) => return event,
                None => self.0.poll(Some(PATIENCE)).unwrap(),
            }
            assert!(Instant::now() < deadline, "no event");
        }
    }

    /// Asks, and says whether the grant came without queueing.
    pub fn is_granted_at_once(&mut self, lock: LockId, mode: Mode) -> bool {
        self.0.acquire(lock, Request::new(mode).tell_queued()).unwrap();
        match self.event() {
            Event::Granted { .. } => true,
            Event::Queued { .. } => false,
            event => panic!("{event:?}"),
        }
    }

    #[track_caller]
    pub fn queue(&mut self, lock: LockId, mode: Mode) {
        assert!(!self.is_granted_at_once(lock, mode));
    }

    #[track_caller]
    pub fn await_grant(&mut self) {
        let event = self.event();
        assert!(matches!(event, Event::Granted { .. }), "{event:?}");
    }

    pub fn release(&mut self, lock: LockId) {
        self.release_range(lock, ..);
    }

    pub fn release_range(&mut self, lock: LockId, range: impl Into<ByteRange>) {
        self.0.release(lock, Release::new().range(range).confirm(0)).unwrap();
        assert!(matches!(self.event(), Event::Released { .. }));
    }

    #[track_caller]
    pub fn ask(&mut self, lock: LockId, request: Request) -> Result<Grant, Refusal> {
        self.0.acquire(lock, request).unwrap();
        self.answer()
    }

    #[track_caller]
    pub fn answer(&mut self) -> Result<Grant, Refusal> {
        match self.event() {
            Event::Granted { grant, .. } => Ok(grant),
            Event::Refused { reason, .. } => Err(reason),
            event => panic!("{event:?}"),
        }
    }

    #[track_caller]
    pub fn queue_range(&mut self, lock: LockId, mode: Mode, range: impl Into<ByteRange>) {
        self.0.acquire(lock, Request::new(mode).range(range).tell_queued()).unwrap();
        let event = self.event();
        assert!(matches!(event, Event::Queued { .. }), "{event:?}");
    }

    /// What this side believes it holds, as [`describe`] puts it.
    pub fn held(&self, lock: LockId) -> String {
        describe(self.0.held_ranges(lock, None).into_iter().map(|(range, it)| (range, it.mode)))
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub trait Drive: Future + Unpin + Sized {
    /// Runs it to its end. A lost wake-up fails the test.
    #[track_caller]
    fn finish(mut self) -> Self::Output {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Poll::Ready(output) = Pin::new(&mut self).poll(&mut Context::from_waker(&waker))
            {
                return output;
            }
            thread::park_timeout(PATIENCE);
            assert!(Instant::now() < deadline, "never woken");
        }
    }

    /// Polls it once and, unless that gives the answer, waits until it is woken.
    fn until_woken(&mut self) -> Option<Self::Output> {
        struct Report(Sender<()>);
        impl Wake for Report {
            fn wake(self: Arc<Self>) {
                let _ = self.0.send(());
            }
        }
        let (sender, woken) = channel();
        match Pin::new(self).poll(&mut Context::from_waker(&Arc::new(Report(sender)).into())) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => woken.recv_timeout(PATIENCE).map(|()| None).expect("never woken"),
        }
    }

    fn poll_once(&mut self) -> Poll<Self::Output> {
        Pin::new(self).poll(&mut Context::from_waker(Waker::noop()))
    }

    /// Polls it, and asserts that it has to wait.
    #[track_caller]
    fn waiting(mut self) -> Self {
        assert!(self.poll_once().is_pending(), "it did not wait");
        self
    }
}

impl<F: Future + Unpin> Drive for F {}

#[track_caller]
pub fn take(client: &Client, lock: impl Into<LockId>, mode: Mode) -> Guard {
    client.lock(lock, mode).finish().unwrap()
}

/// The session takes as much of `LOCK` around it as it likes.
#[track_caller]
pub fn take_range(client: &Client, mode: Mode, range: impl Into<ByteRange>) -> Guard {
    client.lock(LOCK, mode).range(range).finish().unwrap()
}

#[track_caller]
pub fn take_exact(client: &Client, mode: Mode, range: impl Into<ByteRange>) -> Guard {
    client.lock(LOCK, mode).range(range).exact().finish().unwrap()
}

/// Such as `0..10 ex, 20.. pr`: in order, with neighbours of one mode joined.
pub fn describe(holds: impl IntoIterator<Item = (ByteRange, Mode)>) -> String {
    let mut holds = Vec::from_iter(holds);
    holds.sort_by_key(|it| it.0);
    let runs = holds.chunk_by(|one, next| one.0.end() == next.0.start() && one.1 == next.1);
    let runs = runs.map(|run| format!("{} {}", run[0].0.hull(run[run.len() - 1].0), run[0].1));
    Vec::from_iter(runs).join(", ")
}

pub fn describe_holds(state: &LockState, session: SessionId) -> String {
    assert_eq!(state.holders.len(), state.holder_count, "the list is cut short");
    describe(state.holders.iter().filter(|it| it.session == session).map(|it| (it.range, it.mode)))
}

/// What the server has `client` hold, once it has all that `client` has said about `lock`.
pub fn held(client: &Client, lock: LockId) -> String {
    describe_holds(&client.inspect(lock).finish().unwrap(), client.session())
}

/// A server that shows its [`counter`]s.
pub fn counting_server() -> Server {
    Server::start(server_config().metrics_listen("127.0.0.1:0")).unwrap()
}

/// Added up over the shards.
pub fn counter(server: &Server, name: &str) -> u64 {
    let url = server.metrics_url().unwrap();
    let (_, page) = heirlock_harness::get(url.trim_end_matches("/metrics"), "/metrics");
    let lines = page.lines().filter(|line| line.starts_with(&format!("heirlock_{name}{{")));
    let values = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
    values.reduce(|sum, value| sum + value).expect("there is such a counter")
}

#[track_caller]
pub fn refusal<T: Debug>(result: Result<T, LockError>) -> Refusal {
    match result {
        Err(LockError::Refused(reason)) => reason,
        other => panic!("not a refusal: {other:?}"),
    }
}

/// Returns once the server has everything that `client` has said about `lock`, and the client
/// everything that the server had said: a shard answers in order.
pub fn sync(client: &Client, lock: LockId) {
    let mut spare = (0..).map(|low| LockId::pair(u64::MAX, low));
    let neighbour = spare.find(|it| it.shard(2) == lock.shard(2)).unwrap();
    take(client, neighbour, NL).release().finish().unwrap();
}
