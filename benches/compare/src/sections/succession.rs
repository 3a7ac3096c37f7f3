//! The pause in grants while the table passes to another server, and what `--replicate` costs.

use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use heirlock::{Config, Connection, Event, LockId, Mode, Release};
use heirlock_harness::{Process, Shell, wait_until};
use rustix::process::Signal;

use super::await_event;
use crate::Args;
use crate::drive::Load;
use crate::rounds::{heading, interleave, measures, row};
use crate::server::{Server, System};
use crate::session::LEASE;

const HOLDERS: u64 = 4;
/// Between a grant and the next request, so that the asker leaves its core to the holders.
const ASKING_PAUSE: Duration = Duration::from_millis(1);
/// The same goes for whoever waits for a cluster to change.
const POLLING_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    File,
    Standby,
    Replicated,
}

pub fn run(args: &Args) -> Result<()> {
    let etcd = Server::start(System::Etcd)?;
    let peer = args.peers(&[System::Etcd]).pop().map(Server::start).transpose()?;
    let start = |setup| Cluster::start(setup, &etcd, args.held);
    let figures = etcd.during(|| {
        interleave(args.rounds, || {
            let restart = start(Setup::File)?.pause_at(Signal::TERM)?;
            let cluster = start(Setup::Standby)?;
            let (without, hand_over) = (cluster.costs(args.time)?, cluster.pause_at(Signal::TERM)?);
            let cluster = start(Setup::Replicated)?;
            let (with, warm) = (cluster.costs(args.time)?, cluster.pause_at(Signal::TERM)?);
            let crash = start(Setup::Replicated)?.pause_at(Signal::KILL)?;
            let silence = start(Setup::Replicated)?.pause_at(Signal::STOP)?;
            let mut figures =
                [&[restart, hand_over, warm, crash, silence][..], &without, &with].concat();
            if let Some(peer) = &peer {
                figures.push(peer.measure(Load::closed((4, 64), args.time))?.pairs_per_second);
            }
            Ok(figures)
        })
    })?;
    let pauses = [
        "SIGTERM and a restart, on a file",
        "SIGTERM, with a standby",
        "SIGTERM, with --replicate",
        "the active server and a node are killed, with --replicate",
        "they go silent, with --replicate",
    ];
    heading(&["event", "pause in grants, ms"]);
    pauses.iter().zip(&figures).for_each(|(name, pause)| row(name, [pause]));

    let costs = ["1×1 p50, µs", "ns of the servers' CPU time a pair at 4×64", "4×64 pairs/s"];
    let (without, rest) = figures[pauses.len()..].split_at(costs.len());
    let (with, peer) = rest.split_at(costs.len());
    heading(&["measure", "without", "with --replicate", "with ÷ without"]);
    for ((name, without), with) in costs.iter().zip(without).zip(with) {
        row(name, [without, with, &with.over(without)]);
    }
    if let [peer] = peer {
        measures([("4×64 with --replicate ÷ etcd's locks", &with[2].over(peer))]);
    }
    Ok(())
}

/// Running servers with a full table. The first is the active one.
struct Cluster {
    setup: Setup,
    holders: Vec<Client<()>>,
    /// It has one lock, and will be absent.
    node: Shell,
    servers: Vec<Server>,
    config: Config,
}

impl Cluster {
    fn start(setup: Setup, etcd: &Server, held: u64) -> Result<Self> {
        let on_etcd = format!("--etcd {} --etcd-prefix /{}", etcd.http_url(), fastrand::u64(..));
        let (count, flags) = match setup {
            Setup::File => (1, String::new()),
            Setup::Standby => (2, on_etcd),
            Setup::Replicated => (2, on_etcd + " --replicate"),
        };
        let flags = Vec::from_iter(flags.split_whitespace());
        let servers = (0..count).map(|_| Server::start_running(System::HeirlockAsleep, &flags));
        let servers = servers.collect::<Result<Vec<_>>>()?;
        let addresses = Vec::from_iter(servers.iter().map(|it| it.address.to_string()));
        let config = Config::new(addresses.join(","));

        let holders = (0..HOLDERS).map(|owner| hold(&config, owner, held / HOLDERS));
        let holders = holders.collect::<Result<_>>()?;
        let shell = format!("shell --lease {}s", LEASE.as_secs());
        let mut node = Shell::start(&mut servers[0].command(&shell));
        node.acquire("its-own", "ex");
        let cluster = Self { setup, holders, node, servers, config };
        cluster.await_standby();
        Ok(cluster)
    }

    fn await_standby(&self) {
        let wanted = match self.setup {
            Setup::File => return,
            Setup::Standby => "cold",
            Setup::Replicated => "in-step",
        };
        wait_until("the standby", || {
            thread::sleep(POLLING_PAUSE);
            self.servers[0].ask("status").is_ok_and(|it| it["standbys"][0]["state"] == wanted)
        });
    }

    /// The p50 at 1×1 in µs, and at 4×64 the nanoseconds of CPU time a pair, and the pairs a second.
    fn costs(&self, time: Duration) -> Result<[f64; 3]> {
        let (active, busy) = (&self.servers[0], 1 + usize::from(self.setup == Setup::Replicated));
        let cpu_seconds =
            || self.servers[..busy].iter().map(Server::cpu_seconds).sum::<Result<f64>>();
        let removals = || active.process.read_stderr().matches("giving up the standby").count();
        let removed = removals();
        let p50 = active.drive(Load::closed((1, 1), time))?.microseconds(0.5);
        let before = cpu_seconds()?;
        let rate = active.drive(Load::closed((4, 64), time))?.pairs_per_second;
        let each = (cpu_seconds()? - before) / (rate * time.as_secs_f64());
        ensure!(removals() == removed, "the standby fell out of step, which would flatter it");
        Ok([p50, each * 1e9, rate])
    }

    /// The longest gap between grants in ms, from before the signal until the holders have restated.
    fn pause_at(mut self, signal: Signal) -> Result<f64> {
        let locks = self.servers[0].ask("status")?["locks"].clone();
        let asker = keep_asking(&self.config)?;
        // So that the signal comes at any point between two beats of the servers or the clients.
        thread::sleep(Duration::from_millis(fastrand::u64(100..600)));
        self.node.process.signal(if signal == Signal::STOP { signal } else { Signal::KILL });
        self.servers[0].process.signal(signal);
        if self.setup == Setup::File {
            self.servers[0].restart()?;
        }

        let successor = self.servers.last().expect("there is one");
        successor.process.await_log("this is the active server", 1);
        wait_until("the holders and the asker to restate", || {
            thread::sleep(POLLING_PAUSE);
            let nodes = Process::run(&mut successor.command("nodes")).rows();
            let live = nodes.as_array().into_iter().flatten().filter(|it| it["state"] == "live");
            live.count() as u64 > HOLDERS || self.holders.iter().any(|it| it.thread.is_finished())
        });
        let pause = asker.finish()?;
        let status = successor.ask("status")?;
        self.holders.into_iter().try_for_each(Client::finish)?;
        ensure!(status["locks"] == locks, "{locks} locks should have been passed on: {status}");
        Ok(pause.as_secs_f64() * 1e3)
    }
}

/// A thread that runs until this is finished or dropped.
struct Client<T> {
    stop: Sender<()>,
    thread: JoinHandle<Result<T>>,
}

impl<T: Send + 'static> Client<T> {
    /// `work` is given a way to ask whether it is to go on.
    fn spawn(work: impl FnOnce(&dyn Fn() -> bool) -> Result<T> + Send + 'static) -> Self {
        let (stop, stopped) = mpsc::channel();
        let goes_on = move || stopped.try_recv() == Err(TryRecvError::Empty);
        Self { stop, thread: thread::spawn(move || work(&goes_on)) }
    }

    fn finish(self) -> Result<T> {
        drop(self.stop);
        self.thread.join().expect("it does not panic")
    }
}

fn is_grant(event: &Event) -> bool {
    matches!(event, Event::Granted { .. })
}

fn hold(config: &Config, owner: u64, count: u64) -> Result<Client<()>> {
    let mut connection = Connection::connect(config.clone())?;
    (0..count).try_for_each(|it| connection.acquire(LockId::pair(owner, it), Mode::Exclusive))?;
    (0..count).try_for_each(|_| await_event(&mut connection, is_grant))?;
    Ok(Client::spawn(move |goes_on| {
        while goes_on() {
            connection.poll(Some(POLLING_PAUSE))?;
            while let Some(event) = connection.next_event() {
                if let Event::Lost(error) = event {
                    bail!("a holder was lost: {error}");
                }
            }
        }
        Ok(())
    }))
}

/// Gives its longest gap. Its lease is the longest, since a client's timers grow with that.
fn keep_asking(config: &Config) -> Result<Client<Duration>> {
    let mut connection = Connection::connect(config.clone().lease(LEASE))?;
    let (mut granted_at, mut longest) = (Instant::now(), Duration::ZERO);
    Ok(Client::spawn(move |goes_on| {
        while goes_on() {
            let lock = LockId::pair(HOLDERS, fastrand::u64(..));
            connection.acquire(lock, Mode::Exclusive)?;
            await_event(&mut connection, is_grant)?;
            longest = longest.max(granted_at.elapsed());
            granted_at = Instant::now();
            connection.release(lock, Release::new().confirm(0))?;
            await_event(&mut connection, |event| matches!(event, Event::Released { .. }))?;
            thread::sleep(ASKING_PAUSE);
        }
        Ok(longest.max(granted_at.elapsed()))
    }))
}
