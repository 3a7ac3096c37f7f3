//! A model node on the client's cache: its local users, its hooks and its errands are tasks.

mod errands;
mod hooks;
mod observe;
mod users;

use heirlock::Error;
use heirlock::internals::client::core::Common;

use super::stripe::number;
use super::{Cluster, Message, NodeIndex};
use crate::checks::Violation;
use crate::scenario::{CacheSpec, LOCKS_MAX};
use crate::world::{Shared, Wait};
use errands::Errand;
use hooks::Hooks;
use observe::Outset;
use users::User;

pub struct Host {
    spec: CacheSpec,
    users: Vec<User>,
    errands: Vec<(Errand, Wait)>,
    hooks: Hooks,
    pub is_closing: bool,
    /// By lock.
    outsets: [Outset; LOCKS_MAX],
    has_settled: [bool; LOCKS_MAX],
    /// How many caches it had in its last turn.
    shards: usize,
}

impl Host {
    pub fn new(spec: CacheSpec, shared: &mut Shared) -> Self {
        Self {
            spec,
            users: Vec::from_iter((0..spec.users).map(|_| User::default())),
            errands: vec![(Errand::Join, Wait::new(Ok(shared.with_common(Common::joined))))],
            hooks: Hooks::default(),
            is_closing: false,
            outsets: Default::default(),
            has_settled: Default::default(),
            shards: 1,
        }
    }

    pub fn abandon(&mut self, shared: &mut Shared) {
        self.errands.push((Errand::Confirm, Wait::new(Ok(shared.with_common(Common::abandon)))));
    }

    pub fn has_requests(&self) -> bool {
        self.users.iter().any(|user| user.asking.is_some())
            || self.errands.iter().any(|(errand, _)| errand.must_end())
    }

    /// For each of its futures, whether it has been woken.
    fn futures(&self) -> impl Iterator<Item = bool> {
        let askings = self.users.iter().filter_map(|it| Some(it.asking.as_ref()?.wait.is_woken()));
        let watches = self.users.iter().filter_map(|user| user.watch.as_ref());
        let others = watches.chain(self.errands.iter().map(|(_, wait)| wait));
        askings.chain(others.map(Wait::is_woken))
    }
}

impl Cluster {
    /// Runs the tasks that have been woken. Says how the session has ended, if it has.
    pub(super) fn run_host(&mut self, index: NodeIndex) -> Result<Option<Error>, Violation> {
        // A task may be slow to run, so that things happen between an answer and its collection.
        let dawdles = self.world.random.u8(..8) == 0;
        if !dawdles {
            if let Some(end) = self.poll_errands(index)? {
                self.observe_end(index, &end)?;
                self.drop_everything(index);
                return Ok(Some(end));
            }
            (0..self.host(index).users.len()).try_for_each(|user| self.poll_user(index, user))?;
        }
        if self.life(index).session.is_some() && !self.life(index).ended {
            self.drop_finished_guards(index);
            self.run_hooks(index)?;
            self.run_library(index)?;
            let life = self.life(index);
            if life.leaving && !life.has_claims() && !self.host(index).is_closing {
                self.start_closing(index);
            }
        }
        self.observe_host(index)?;
        if self.host(index).futures().any(|is_woken| is_woken) {
            let delay = self.world.delay(self.scenario.io_time * u32::from(dawdles));
            self.remind(index, delay, Message::Wake);
        }
        Ok(None)
    }

    /// Guards, futures and completions outlive their session.
    fn drop_everything(&mut self, index: NodeIndex) {
        for user in 0..self.host(index).users.len() {
            self.withdraw(index, user);
            self.drop_guard(index, user);
        }
        self.fail_hooks(index);
    }

    fn host(&mut self, index: NodeIndex) -> &mut Host {
        self.life(index).host.as_mut().expect("the node has a cache")
    }

    fn shared(&mut self, index: NodeIndex) -> &mut Shared {
        self.host_and_shared(index).1
    }

    fn host_and_shared(&mut self, index: NodeIndex) -> (&mut Host, &mut Shared) {
        let life = self.nodes[index].life.as_mut().expect("only a living node acts");
        (life.host.as_mut().expect("the node has a cache"), self.world.shared(life.client))
    }

    fn is_valid(&mut self, index: NodeIndex) -> bool {
        let client = self.life(index).client;
        self.world.is_valid(client)
    }

    fn tell(&mut self, index: NodeIndex, line: std::fmt::Arguments<'_>) {
        let client = self.life(index).client;
        self.world.note(format_args!("{client} {line}"));
    }
}
