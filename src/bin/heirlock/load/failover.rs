//! A node takes locks and fails, and its backup inherits them, while other load goes on.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use heirlock::{Backup, Config, Connection, Error, Event, LockId, Mode, Release};

use super::meter::{Meter, Phase};
use super::sessions::{check_event, poll_now};
use crate::remedies::with_remedy;

/// The load runs alone for this long before each failure, for comparison.
const CALM_NANOSECONDS: u64 = 100_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Failover {
    pub orphans: u64,
    /// Requests that the node or its backup has in flight.
    pub depth: u64,
}

/// Runs whole failovers until the time is up, and one at least. `load` gets a turn between any two
/// steps.
pub fn run(
    config: &Config,
    Failover { orphans, depth }: Failover,
    meter: &mut Meter<'_>,
    load: impl FnMut(&mut Meter<'_>) -> Result<()>,
) -> Result<()> {
    let mut driver = Driver { meter, load, prefix: fastrand::u64(..), orphans, depth };
    let mut backup = Connection::start(config.clone().backup(Backup::WriteThrough))?;
    driver.await_event(&mut backup, |event| matches!(event, Event::Ready { .. }))?;
    loop {
        driver.fail_over(config, &mut backup)?;
        if !driver.meter.goes_on() {
            backup.close()?;
            return driver.await_event(&mut backup, |event| matches!(event, Event::Closed));
        }
    }
}

struct Driver<'a, 'b, Load> {
    meter: &'a mut Meter<'b>,
    load: Load,
    /// The node's locks are `prefix:0`, `prefix:1` and so on.
    prefix: u64,
    orphans: u64,
    depth: u64,
}

impl<Load: FnMut(&mut Meter<'_>) -> Result<()>> Driver<'_, '_, Load> {
    fn fail_over(&mut self, config: &Config, backup: &mut Connection) -> Result<()> {
        let named = Backup::Node(backup.node().expect("it has joined"));
        let mut node = Connection::start(config.clone().backup(named))?;
        // Failing with some of its locks taken would leave marks for the operator to clear.
        if let Err(error) = self.take_locks(&mut node, backup) {
            let _ = node
                .close()
                .map(|()| self.await_event(&mut node, |it| matches!(it, Event::Closed)));
            return Err(error);
        }
        let session = node.session().expect("it has joined");

        let abandoned_at = self.meter.read_clock();
        node.abandon();
        node.flush();
        self.await_event(backup, |event| matches!(event, Event::NodeFailed { .. }))?;
        let told_at = self.meter.read_clock();
        let granted =
            self.for_each_lock(backup, None, |it, lock| it.claim(session, lock, Mode::Exclusive))?;
        backup.done(session)?;
        self.await_event(backup, |event| matches!(event, Event::Done { result: Ok(()), .. }))?;
        let settled = Release::new().inherited_from(session).settled().confirm(0);
        self.for_each_lock(backup, None, |it, lock| it.release(lock, settled))?;
        let (first_grant, last_grant) = (granted.start - told_at, granted.end - told_at);
        self.meter.cut(Phase::Recovery { notice: told_at - abandoned_at, first_grant, last_grant });
        Ok(())
    }

    fn take_locks(&mut self, node: &mut Connection, backup: &mut Connection) -> Result<()> {
        self.for_each_lock(node, Some(backup), |it, lock| it.acquire(lock, Mode::Exclusive))?;
        self.meter.cut(Phase::Unknown);
        let calm_until = self.meter.read_clock() + CALM_NANOSECONDS;
        while self.meter.read_clock() < calm_until {
            (self.load)(self.meter)?;
            keep_alive(node).and(keep_alive(backup))?;
        }
        self.meter.cut(Phase::Calm);
        Ok(())
    }

    /// Makes a request about each of the node's locks. Returns the times of the first answer and
    /// the last.
    fn for_each_lock(
        &mut self,
        connection: &mut Connection,
        mut bystander: Option<&mut Connection>,
        ask: impl Fn(&mut Connection, LockId) -> Result<(), Error>,
    ) -> Result<Range<u64>> {
        let (mut asked, mut answered, mut first) = (0, 0, None);
        while answered < self.orphans {
            while asked < self.orphans.min(answered + self.depth) {
                ask(connection, LockId::pair(self.prefix, asked))?;
                asked += 1;
            }
            connection.flush();
            (self.load)(self.meter)?;
            bystander.as_deref_mut().map(keep_alive).transpose()?;
            poll_now(connection)?;
            while let Some(event) = connection.next_event() {
                match event {
                    Event::Granted { grant, .. } => {
                        ensure!(
                            grant.mode == Mode::Exclusive && !grant.unrecovered,
                            "a wrong grant, {grant:?}"
                        );
                        first.get_or_insert_with(|| self.meter.read_clock());
                        answered += 1;
                    }
                    Event::Released { .. } => answered += 1,
                    Event::Refused { reason, .. } => {
                        bail!("a failover's request was refused with {}", with_remedy(reason))
                    }
                    event => check_event(event, connection)?,
                }
            }
        }
        let last = self.meter.read_clock();
        Ok(first.unwrap_or(last)..last)
    }

    fn await_event(
        &mut self,
        connection: &mut Connection,
        is_awaited: fn(&Event) -> bool,
    ) -> Result<()> {
        loop {
            poll_now(connection)?;
            while let Some(event) = connection.next_event() {
                match event {
                    event if is_awaited(&event) => return Ok(()),
                    Event::Done { result, .. } => result?,
                    event => check_event(event, connection)?,
                }
            }
            (self.load)(self.meter)?;
        }
    }
}

fn keep_alive(connection: &mut Connection) -> Result<()> {
    poll_now(connection)?;
    connection.next_event().map_or(Ok(()), |event| check_event(event, connection))
}
