//! The words for a node that has a cache. Its hooks run only when the story says so.

use heirlock::internals::client::core::{CacheTerms, Chore, Common, LocalRequest};
use heirlock::{Config, Mode};

use super::{Life, MOMENT, Script};
use crate::world::{Asking, Guard, Shared, Wait};

pub const PLAIN: CacheTerms =
    CacheTerms { capacity: 8, has_flush_hook: false, has_invalidate_hook: false };
pub const FLUSHED: CacheTerms = CacheTerms { has_flush_hook: true, ..PLAIN };
pub const HOOKED: CacheTerms = CacheTerms { has_invalidate_hook: true, ..FLUSHED };

/// For a new guard, however long it takes.
pub fn wish(lock: u64, mode: Mode) -> LocalRequest {
    LocalRequest::new(lock.into(), mode)
}

impl Script {
    #[track_caller]
    pub fn join_cached(&mut self, config: Config, terms: CacheTerms) -> Life {
        let client = self.world.start_client_of(self.world.hosts(), config, Some(terms));
        self.wait(MOMENT);
        let joined = self.world.shared(client).with_common(Common::joined);
        assert!(matches!(joined.take_answer(), Some(Ok(()))));
        Life { client, session: self.world.session(client).identity().unwrap().1 }
    }

    /// Does something as a local user, and lets all that follows arrive.
    pub fn user<R>(&mut self, life: Life, action: impl FnOnce(&mut Shared) -> R) -> R {
        let result = action(self.world.shared(life.client));
        self.world.flush(life.client);
        self.wait(MOMENT);
        result
    }

    /// Asks for a guard, and has to wait.
    #[track_caller]
    pub fn queue(&mut self, life: Life, request: LocalRequest) -> Asking {
        let mut asking = self.user(life, |it| it.ask(request));
        let answer = self.user(life, |it| it.poll(&mut asking));
        assert!(answer.is_none(), "{answer:?}");
        asking
    }

    #[track_caller]
    pub fn collect(&mut self, life: Life, mut asking: Asking) -> Guard {
        self.user(life, |it| it.poll(&mut asking)).expect("it still waits").unwrap()
    }

    #[track_caller]
    pub fn guard(&mut self, life: Life, lock: u64, mode: Mode) -> Guard {
        let asking = self.user(life, |it| it.ask(wish(lock, mode)));
        self.collect(life, asking)
    }

    /// Takes a guard and drops it.
    #[track_caller]
    pub fn touch(&mut self, life: Life, lock: u64, mode: Mode) {
        let guard = self.guard(life, lock, mode);
        self.user(life, |it| it.drop_guard(guard));
    }

    /// Lets the hook that is due succeed.
    #[track_caller]
    pub fn run_hook(&mut self, life: Life) -> Chore {
        let chore = self.user(life, Shared::next_chore).expect("no hook is due");
        self.user(life, |it| it.finish_chore(chore, Ok(())));
        chore
    }

    pub fn close(&mut self, life: Life) -> Wait {
        Wait::new(Ok(self.user(life, |it| it.with_common(Common::close))))
    }

    pub fn held(&self, life: Life, lock: u64) -> Option<Mode> {
        self.world.held(life.client, lock.into(), None)
    }

    /// What a client has sent to shards since this was last asked of any, without the tokens.
    pub fn take_sent(&mut self, life: Life) -> Vec<String> {
        let (text, prefix) = (self.world.trace.text(), format!(" {} -> Shard", life.client));
        let news = &text[std::mem::replace(&mut self.trace_read, text.len())..];
        let frames = news.lines().filter_map(|line| line.split_once(&prefix)?.1.split_once(": "));
        frames
            .filter_map(|(_, it)| {
                Some(it.split(" token").next()?.split('(').next()?.to_lowercase())
            })
            .collect()
    }
}
