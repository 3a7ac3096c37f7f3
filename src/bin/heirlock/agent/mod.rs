//! The agent, which has one session for all programs of a host that use the stand-in for libdlm.
//!
//! ```text
//! callers ─ calls → lockspaces → resources → resource ─ requests → session → the servers
//!                   └ configfs                                     └ fence → watchdog
//! ```
//!
//! Each turn takes the servers' events and the programs' calls, writes the journal, tends the
//! watchdog, and only then lets anything out.

mod callers;
mod configfs;
mod fence;
mod journal;
mod lockspaces;
mod resource;
mod resources;
mod session;
mod watchdog;

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use heirlock::internals::agent::{Handle, Reply};
use heirlock::internals::model::Time;
use heirlock::{Backup, Config, Error, Event, LockId, Mode, Token};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use callers::Callers;
use configfs::Configfs;
use fence::Fence;
pub use fence::TIMEOUTS_PER_LEASE;
pub use journal::Identity;
use journal::{Changes, Journal};
use lockspaces::Lockspaces;
use resource::Resource;
use resources::Resources;
use session::Session;
use watchdog::Device;

/// The longest between turns, and between two tries at what has had to wait.
const TICK: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// A reply, and who it is for.
type Letter = (Handle, Reply);

pub struct Settings {
    pub config: Config,
    pub identity: Identity,
    pub directory: PathBuf,
    pub watchdog: Option<PathBuf>,
}

pub struct Agent {
    callers: Callers,
    lockspaces: Lockspaces,
    journal: Journal,
    /// Of the session, or of the last.
    cluster: Option<u128>,
    /// It has found nothing to go on with, and has yet to join. A failure to is likely a mistake in
    /// its settings, and ends it.
    is_on_trial: bool,
    ticked_at: Time,
    _exclusive: File,
}

impl Agent {
    pub fn start(settings: Settings) -> anyhow::Result<Self> {
        let Settings { config, mut identity, directory, watchdog } = settings;
        let exclusive = fs::create_dir_all(&directory).and_then(|()| File::open(&directory));
        let exclusive = exclusive.with_context(|| format!("cannot use {directory:?}"))?;
        match exclusive.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another agent is using {directory:?}"),
            locked => locked?,
        }
        let path = directory.join("journal");
        let saved = journal::read(&path).with_context(|| format!("cannot read {path:?}"))?;
        let (earlier, mut saved) = saved.unwrap_or((identity.clone(), Changes::default()));

        let (mut resources, mut holds, mut is_covered) = (Vec::new(), Vec::new(), true);
        for saved in saved.resources.drain(..) {
            let lock = LockId::named(&saved.name);
            holds.extend(saved.hold.map(|hold| (lock, hold.mode, Token::new(hold.token))));
            let resource = Resource::new(saved.name, saved.locks);
            let held = saved.hold.map_or(Mode::Null, |hold| hold.mode);
            is_covered &= resource.mode().is_none_or(|mode| held.covers(mode));
            resources.push(resource);
        }
        let is_in_use = resources.iter().any(Resource::is_in_use);
        if is_in_use && identity != earlier {
            tracing::warn!(?earlier, "locks are in use, so it keeps its earlier settings");
            identity = earlier.clone();
        }

        let lease = Duration::from_millis(identity.lease_ms);
        let config = config.node(identity.node).space(&identity.space).lease(lease);
        let timeout = Duration::from_secs((lease / TIMEOUTS_PER_LEASE).as_secs());
        let fence = watchdog.map(|path| Fence::new(Device::new(path, timeout, is_in_use), timeout));
        let mut session = Session::new(config.backup(Backup::WriteThrough), fence);
        if let Some(resumption) = saved.session.filter(|_| is_covered && identity == earlier) {
            session.resume(&resumption, holds)?;
        }

        let is_on_trial = session.is_lost() && saved.lockspaces.is_empty() && !is_in_use;
        let cluster = saved.cluster;
        let (resources, configfs) =
            (Resources::new(session, resources), Configfs::new(&directory.join("config")));
        let lockspaces = Lockspaces::new(resources, identity.node, configfs, saved.lockspaces)?;
        let callers = Callers::listen(&directory, lockspaces.handles());
        let mut agent = Self {
            callers: callers.with_context(|| format!("cannot listen in {directory:?}"))?,
            lockspaces,
            journal: Journal::new(path, identity)?,
            cluster: cluster.filter(|_| !is_on_trial),
            is_on_trial,
            ticked_at: Time(0),
            _exclusive: exclusive,
        };
        agent.finish_turn()?;
        Ok(agent)
    }

    /// Whether programs can find what they need.
    pub fn is_ready(&self) -> bool {
        self.cluster.is_some()
    }

    /// On how many resources a program holds more than NL.
    pub fn in_use(&self) -> usize {
        self.lockspaces.resources.in_use()
    }

    pub fn turn(&mut self) -> anyhow::Result<()> {
        let pause = if self.lockspaces.resources.has_retries() { RETRY_PAUSE } else { TICK };
        let ready = self.wait(self.ticked_at + pause - Time::now())?;
        self.take_events()?;
        if Time::now() >= self.ticked_at + pause {
            self.ticked_at = Time::now();
            self.callers.close_the_departed(&mut self.lockspaces)?;
            self.lockspaces.resources.retry();
        }
        self.callers.read(&ready, &mut self.lockspaces)?;
        self.finish_turn()
    }

    fn wait(&mut self, mut timeout: Duration) -> anyhow::Result<Vec<PollFlags>> {
        let mut interests = self.callers.interests();
        if let Some((servers, due_in)) = self.lockspaces.resources.session.flush() {
            interests.push(PollFd::from_borrowed_fd(servers, PollFlags::IN));
            timeout = timeout.min(due_in);
        }
        match poll(&mut interests, Some(&timeout.try_into()?)) {
            Ok(_) | Err(Errno::INTR) => Ok(interests.iter().map(PollFd::revents).collect()),
            Err(error) => Err(error.into()),
        }
    }

    fn take_events(&mut self) -> anyhow::Result<()> {
        let mut awaited = Vec::new();
        self.lockspaces.resources.session.read()?;
        while let Resources { session, letters, .. } = &mut self.lockspaces.resources
            && let Some(event) = session.next_event(&mut awaited, letters)
        {
            match event {
                Event::Ready { node, session: id, .. } => {
                    let cluster = session.resumption().expect("it has joined").cluster;
                    self.lockspaces.set_cluster(cluster)?;
                    (self.cluster, self.is_on_trial) = (Some(cluster), false);
                    tracing::info!(node, session = %id, "in the cluster");
                }
                Event::Lost(error) if self.is_on_trial => return Err(error.into()),
                Event::Lost(Error::Lost) => tracing::warn!("the session is lost"),
                Event::Lost(ref error) => tracing::warn!(%error, "there is no session"),
                _ => {}
            }
            self.lockspaces.handle_event(&event)?;
        }
        for lock in awaited {
            self.lockspaces.resources.visit(lock, |_, _, _| {});
        }
        Ok(())
    }

    fn finish_turn(&mut self) -> anyhow::Result<()> {
        self.write_journal()?;
        let tie = self.cluster.filter(|_| self.lockspaces.len() > 0);
        let resources = &mut self.lockspaces.resources;
        let is_in_use = resources.in_use() > 0;
        // An agent whose journal is gone may have left the watchdog running. Its session keeps this
        // one out until that has reset the host.
        if !self.is_on_trial {
            resources.session.tend_fence(is_in_use)?;
        }
        resources.session.tend(is_in_use, tie)?;
        let letters = std::mem::take(&mut resources.letters);
        self.callers.send(letters, |handle| self.lockspaces.is_listing_members(handle));
        Ok(())
    }

    fn take_changes(&mut self) -> Changes {
        let lockspaces = &mut self.lockspaces;
        let session = lockspaces.resources.session.resumption();
        let size = lockspaces.len() + lockspaces.resources.len();
        let all = self.journal.wants_all(session.as_ref(), size);
        Changes {
            cluster: self.cluster,
            session,
            lockspaces: lockspaces.take_saved(all),
            resources: lockspaces.resources.take_saved(all),
        }
    }

    fn write_journal(&mut self) -> anyhow::Result<()> {
        let changes = self.take_changes();
        self.journal.write(changes)
    }

    /// Closes the session. Lockspaces and locks in NL are left for the next agent.
    pub fn stop(mut self) -> anyhow::Result<()> {
        assert_eq!(self.in_use(), 0);
        // A session that is about to close has no holds to go on with.
        self.journal.start_anew();
        let mut all = self.take_changes();
        all.resources.iter_mut().for_each(|resource| resource.hold = None);
        self.journal.write(all)?;
        let mut letters = Vec::new();
        self.lockspaces.resources.session.close(&mut letters)?;
        self.callers.send(letters, |_| false);
        self.write_journal()
    }
}
