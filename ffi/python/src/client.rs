//! The calls on a session. What has several fields goes to Python as a tuple.

use heirlock::{
    Backup, ByteRange, Error, LockAllError, LockError, LockId, Member, Mode, NodeId, Notice, Party,
    SessionId,
};
use pyo3::prelude::*;

use crate::convert::Wrap;
use crate::failure::{Failure, Outcome};
use crate::guard::Guard;
use crate::inherited::Inherited;
use crate::local::Local;
use crate::operation::Operation;

type Wanted = (Wrap<LockId>, Wrap<Mode>, Wrap<ByteRange>);

#[pyclass(frozen, module = "heirlock._native")]
pub struct Client {
    #[pyo3(get)]
    node: NodeId,
    #[pyo3(get)]
    session: u64,
    #[pyo3(get)]
    cluster: String,
    client: Local<heirlock::Client>,
}

impl Client {
    pub fn new(client: heirlock::Client) -> Self {
        let (node, session) = (client.node(), client.session().get());
        let cluster = format!("{:032x}", client.cluster());
        Self { node, session, cluster, client: Local::new(client) }
    }
}

/// With the guard, whether the lock needs repair.
fn granted(answer: Result<heirlock::Guard, LockError>) -> Result<(Guard, bool), Error> {
    let needs_repair = answer.is_err();
    Ok((Guard::new(answer.or_else(LockError::into_guard)?), needs_repair))
}

#[pymethods]
impl Client {
    fn is_valid(&self) -> bool {
        self.client.get().is_ok_and(heirlock::Client::is_valid)
    }

    /// Gives an operation on one lock a round trip's time, and says whether the result is there.
    /// This thread reads the answer itself, which is far quicker than a bell.
    fn wait_briefly(&self, py: Python<'_>, operation: &Operation) -> Outcome<bool> {
        operation.wait_briefly(py, self.client.get()?)
    }

    fn lock(&self, wanted: Wanted, exact: bool, nowait: bool) -> Outcome<Operation> {
        let (lock, mode, range) = wanted;
        let acquire = self.client.get()?.lock(lock.0, mode.0).range(range.0);
        let acquire = if exact { acquire.exact() } else { acquire };
        let acquire = if nowait { acquire.nowait() } else { acquire };
        Ok(Operation::new(async { granted(acquire.await) }).on(lock.0))
    }

    fn lock_all(&self, wanted: Vec<Wanted>, exact: bool, nowait: bool) -> Outcome<Operation> {
        let wanted = wanted.into_iter().map(|(lock, mode, range)| (lock.0, mode.0, range.0));
        let acquire = self.client.get()?.lock_all(wanted);
        let acquire = if exact { acquire.exact() } else { acquire };
        let acquire = if nowait { acquire.nowait() } else { acquire };
        Ok(Operation::new(async {
            let answer = acquire.await;
            let needs_repair = answer.is_err();
            let guards = answer.or_else(LockAllError::into_guards)?;
            Outcome::Ok((Vec::from_iter(guards.into_iter().map(Guard::new)), needs_repair))
        }))
    }

    fn name_lock(&self, name: &str) -> Outcome<u128> {
        Ok(self.client.get()?.name_lock(name).get())
    }

    fn clean(&self, lock: Wrap<LockId>) -> Outcome<Operation> {
        Ok(Operation::new(self.client.get()?.clean(lock.0)))
    }

    fn inspect(&self, lock: Wrap<LockId>) -> Outcome<Operation> {
        let party = |Party { node, session, mode, range, inherited_from, .. }| {
            (node, session.get(), mode.name(), Wrap(range), inherited_from.map(SessionId::get))
        };
        let parties = move |parties: Vec<Party>| Vec::from_iter(parties.into_iter().map(party));
        let state = self.client.get()?.inspect(lock.0);
        Ok(Operation::new(async move {
            let it = state.await?;
            Outcome::Ok((
                parties(it.holders),
                parties(it.waiters),
                it.holder_count,
                it.waiter_count,
            ))
        }))
    }

    fn next_notice(&self) -> Outcome<Operation> {
        let notice = self.client.get()?.next_notice();
        Ok(Operation::new(async { notice.await.map(notice_fields) }))
    }

    fn members(&self) -> Outcome<Operation> {
        let fields = |it: Member| {
            let Member { node, naming, is_being_recovered, label, published, .. } = it;
            (node, it.session.get(), Wrap(it.backup), naming, is_being_recovered, label, published)
        };
        let members = self.client.get()?.members();
        Ok(Operation::new(async move {
            members.await.map(|members| Vec::from_iter(members.into_iter().map(fields)))
        }))
    }

    fn watch_members(&self) -> Outcome<()> {
        Ok(self.client.get()?.watch_members()?)
    }

    fn watch_backup(&self) -> Outcome<()> {
        Ok(self.client.get()?.watch_backup()?)
    }

    fn publish(&self, data: &[u8]) -> Outcome<()> {
        Ok(self.client.get()?.publish(data)?)
    }

    fn set_backup(&self, backup: Wrap<Backup>) -> Outcome<Operation> {
        Ok(Operation::new(self.client.get()?.set_backup(backup.0)))
    }

    fn name_backup(&self, node: NodeId, naming: u64) -> Outcome<Operation> {
        Ok(Operation::new(self.client.get()?.name_backup(node, naming)))
    }

    /// Each outcome is a hold or an exception.
    fn claim_all(
        &self,
        session: u64,
        locks: Vec<(Wrap<LockId>, Wrap<ByteRange>)>,
    ) -> Outcome<Operation> {
        let locks = locks.into_iter().map(|(lock, range)| (lock.0, range.0));
        let claims = self.client.get()?.claim_ranges(SessionId::new(session), locks);
        Ok(Operation::new(async {
            let outcomes = claims.await?.into_iter().map(|(_, outcome)| match outcome {
                Ok(hold) => Claimed::Held(Inherited::new(hold)),
                Err(reason) => Claimed::Refused(Error::Refused(reason).into()),
            });
            Outcome::Ok(Vec::from_iter(outcomes))
        }))
    }

    fn done(&self, session: u64) -> Outcome<Operation> {
        Ok(Operation::new(self.client.get()?.done(SessionId::new(session))))
    }

    fn give_up(&self, session: u64) -> Outcome<Operation> {
        Ok(Operation::new(self.client.get()?.give_up(SessionId::new(session))))
    }

    fn close(&self) -> Outcome<Operation> {
        Ok(Operation::new(self.client.get()?.close()))
    }

    fn abandon(&self) -> Outcome<Operation> {
        let end = self.client.get()?.abandon();
        Ok(Operation::new(async {
            end.await;
            Outcome::Ok(())
        }))
    }
}

#[derive(IntoPyObject)]
enum Claimed {
    Held(Inherited),
    Refused(Failure),
}

type NoticeFields =
    (&'static str, Option<NodeId>, Option<u64>, Option<u64>, Option<u128>, Option<Wrap<ByteRange>>);

fn notice_fields(notice: Notice) -> NoticeFields {
    let about = |kind, node, session: Option<SessionId>| {
        (kind, node, session.map(SessionId::get), None, None, None)
    };
    let member = |kind, node, session| about(kind, Some(node), Some(session));
    match notice {
        Notice::NodeFailed { node, session, naming, .. } => {
            ("node-failed", Some(node), Some(session.get()), naming, None, None)
        }
        Notice::InheritedRecalled { session, lock, range, .. } => {
            let (session, lock) = (Some(session.get()), Some(lock.get()));
            ("inherited-recalled", None, session, None, lock, Some(Wrap(range)))
        }
        Notice::KnowledgeLost { node, session, .. } => member("knowledge-lost", node, session),
        Notice::MemberJoined { node, session, .. } => member("member-joined", node, session),
        Notice::MemberChanged { node, session, .. } => member("member-changed", node, session),
        Notice::MemberLeft { node, session, .. } => member("member-left", node, session),
        Notice::BackupAbsent { node, .. } => about("backup-absent", Some(node), None),
        Notice::BackupPresent { node, .. } => about("backup-present", Some(node), None),
        Notice::Jeopardy => about("jeopardy", None, None),
        Notice::Resumed => about("resumed", None, None),
        _ => unreachable!("it is built with the library, and knows {notice:?}"),
    }
}
