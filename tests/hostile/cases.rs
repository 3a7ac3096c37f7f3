//! Particular lies, and crashes and stalls at the worst moment.

use heirlock::internals::wire::{
    Ask, ControlReply, ControlRequest, Lowering, Restatement, Route, ShardReply, ShardRequest,
    Verdict,
};
use heirlock::{Backup, LockId, Mode, NodeId, Refusal, SessionId, Token};

use crate::rig::{Line, Rig, Setup};

const LOCK: LockId = LockId::new(1);
const ACQUIRE: ShardRequest = ShardRequest::Acquire(LOCK, Ask::new(Mode::Exclusive));

fn attach(rig: &mut Rig, session: SessionId, node: NodeId) -> Line {
    rig.attach(Route::Shard(0), session, node.into())
}

fn claim(lock: LockId, from: SessionId) -> ShardRequest<'static> {
    ShardRequest::Claim { lock, from, mode: Mode::Exclusive, tell_queued: true }
}

fn restate_inherited(from: SessionId, token: Token) -> ShardRequest<'static> {
    let (mode, inherited_from) = (Mode::Exclusive, Some(from));
    let (lock, settled, ask) = (LOCK, false, None);
    ShardRequest::Restate(Restatement { lock, mode, token, inherited_from, settled, ask })
}

fn release(token: Token) -> ShardRequest<'static> {
    let (keep, settled, confirm, value) = Default::default();
    ShardRequest::Lower(Lowering { lock: LOCK, token, keep, settled, confirm, value })
}

fn token_of(replies: &[ShardReply]) -> Token {
    let [ShardReply::Granted(grant)] = replies else { panic!("{replies:?}") };
    grant.token
}

#[test]
fn inheriting_from_a_session_that_is_yet_to_join_does_that_session_no_harm() {
    let mut rig = Rig::new(Setup::default());
    let (liar, _) = rig.join(1, Backup::None, None);
    rig.crash();
    let (unborn, token) = (SessionId::new(rig.record.next_session), Token::new(0));
    let lies = attach(&mut rig, liar, 1);
    rig.send(lies, restate_inherited(unborn, token));
    rig.send(lies, ShardRequest::Restated);

    assert_eq!(rig.join(2, Backup::None, None).0, unborn);
    rig.send(lies, release(token));
    rig.turns(3);
    let line = attach(&mut rig, unborn, 2);
    token_of(&rig.ask(line, ACQUIRE));
}
