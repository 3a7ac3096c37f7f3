//! A standby beside the shard. Its replica must equal the shard's own description of itself, and
//! so must the shards that load it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use heirlock::SessionId;
use heirlock::internals::model::Time;
use heirlock::internals::replica::{PassedTable, Replica, Stamp};
use heirlock::internals::roster::mail::{News, Term};
use heirlock::internals::shard::{Shard, ShardConfig};
use heirlock::internals::transport::{Endpoint, Outbox, PeerId};
use heirlock::internals::wire::change::{Holding, MemberNumber, Remains};
use heirlock::internals::wire::standby::{Changes, StandbyWord};
use heirlock::internals::wire::{Hello, Message, Role, Route};

use crate::driver::joined;
use crate::model::{Life, World};

/// No session has this number.
const LINK: PeerId = PeerId(1000);

pub struct Standby {
    replica: Replica,
    applied: u64,
}

impl Standby {
    pub fn link(shard: &mut Shard, out: &mut Outbox) -> Self {
        shard.handle_news(News::Replicate(1, Duration::from_secs(1)), out);
        out.reset(LINK);
        say(Hello::new(Route::Shard(0), Role::Standby { life: 1, epoch: 1 }), shard, out);
        out.unsent(LINK).clear();
        Self { replica: Replica::new(0), applied: 0 }
    }

    /// Call it after each turn. Says whether it has caught up.
    pub fn follow(&mut self, shard: &mut Shard, out: &mut Outbox) -> bool {
        let bytes = std::mem::take(out.unsent(LINK));
        if let Some(changes) = Changes::split(&mut &bytes[..]).unwrap() {
            self.replica.apply(changes).unwrap();
            self.applied += bytes.len() as u64;
            say(StandbyWord::Applied(self.applied), shard, out);
        }
        // Between batches it may lack releases.
        if self.replica.is_whole() && !bytes.is_empty() {
            let saved = save(shard);
            let all = |replica| contents([replica], |_| true);
            assert_eq!(all(&self.replica), all(&saved), "the replica (left)");
        }
        self.replica.is_whole()
    }
}

/// For a shard that is up to date with the news.
pub fn check_succession(shard: &Shard, world: &World, shards: usize) {
    let stamp = Stamp { cluster: 1, epoch: 1, writes: 0 };
    let table = Arc::new(PassedTable { stamp, shards: vec![save(shard)] });
    let (first_token, token_limit) = (1 << 41, 1 << 42);
    let mut term = Term { first_token, token_limit, table: Some(table.clone()), ..Term::default() };
    for (&session, it) in &world.sessions {
        match it.life {
            Life::Live | Life::Frozen => {
                term.sessions.push(joined(session, it.node, it.backup));
            }
            Life::Failed(recovery) => {
                term.recoveries.push(recovery);
                term.known.push(session);
            }
            Life::Gone => {}
        }
    }
    let successors = Vec::from_iter((0..shards).map(|index| {
        let (scope, quota) = (world.scope, Default::default());
        let config = ShardConfig { index, shards, scope, quota, seed: 0 };
        let mut successor = Shard::new(config, term.clone(), Time(0));
        while successor.work(&mut Outbox::default()) {}
        save(&successor)
    }));
    // Nobody can claim from a failure that the record has forgotten, so its orphans are not loaded.
    let loaded = |shards| contents(shards, |from| term.known.contains(&from));
    assert_eq!(loaded(&successors), loaded(&table.shards), "the successors (left)");
}

fn say<'a>(message: impl Message<'a>, shard: &mut Shard, out: &mut Outbox) {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    shard.handle_bytes(LINK, &bytes, out);
    assert!(!out.is_closing(LINK));
}

fn save(shard: &Shard) -> Replica {
    let mut replica = Replica::new(0);
    shard.save(|it| replica.apply(Changes { frames: &it.frames, is_whole: it.is_last }).unwrap());
    assert!(replica.is_whole());
    replica
}

/// With sessions in place of members' numbers, which differ from shard to shard.
fn contents<'a>(
    replicas: impl IntoIterator<Item = &'a Replica>,
    has_orphans: impl Fn(SessionId) -> bool,
) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for replica in replicas {
        let sessions = Vec::from_iter(replica.sessions());
        let session = |number: MemberNumber| sessions[usize::from(number.get())].unwrap();
        let hold = |Holding { token, member, mode }| (session(member), mode, token);
        lines.extend(replica.holds().map(|(lock, it)| format!("{lock} held {:?}", hold(it))));
        for (&(lock, _), &Remains { from, marked, orphan, heir, reprieved }) in &replica.remnants {
            let orphan = orphan.filter(|_| has_orphans(session(from)));
            let remains = (session(from), marked, orphan, heir.map(hold), reprieved);
            lines.insert(format!("{lock} left {remains:?}"));
        }
        for (lock, queue) in &replica.queues {
            let queue = queue.iter().map(|it| (session(it.member), it.mode, it.want_value));
            lines.insert(format!("{lock} awaited {:?}", Vec::from_iter(queue)));
        }
        for ((lock, _), runs) in &replica.ranges.holds {
            lines.extend(
                runs.iter().map(|(range, &it)| format!("{lock} {range} held {:?}", hold(it))),
            );
        }
        for ((lock, _), runs) in &replica.ranges.remnants {
            lines.extend(runs.iter().map(|(range, it)| format!("{lock} {range} left {it:?}")));
        }
        lines.extend(replica.ranges.queues.iter().map(|it| format!("{it:?}")));
        lines.extend(replica.values.iter().map(|(lock, it)| format!("{lock} value {}", it[0])));
    }
    lines
}
