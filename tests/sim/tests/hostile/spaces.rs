//! What one space can do to another that shares its threads (T2, T3).

use std::time::Duration;

use heirlock::internals::dispatch::{SpaceId, ToControl, ToServer};
use heirlock::internals::model::limits::SPACE_SHARE_BYTES;
use heirlock::internals::model::{SpaceName, SpaceSettings};
use heirlock::internals::wire::{
    Ask, ControlReply, ControlRequest, Fault, Frame, Hello, Message, Redirect, Rejection, Role,
    Route, ShardReply, ShardRequest, Welcome,
};
use heirlock::{Backup, LockId, Mode, NodeId, Refusal, Token};
use heirlock_sim::rig::{Line, Rig, Setup};

const IDS: [SpaceId; 2] = [SpaceId(1), SpaceId(2)];

fn two_spaces() -> (Rig, [SpaceName; 2]) {
    let (mut rig, names) =
        (Rig::new(Setup::default()), ["one", "other"].map(|it| it.parse().unwrap()));
    IDS.into_iter()
        .zip(names)
        .for_each(|(id, name)| rig.open_space(id, name, SpaceSettings::default()));
    (rig, names)
}

fn greet(rig: &mut Rig, space: SpaceName, route: Route, role: Role) -> Line {
    let line = rig.dial();
    rig.send(line, Hello::new(route, role).within(space));
    rig.turns(3);
    line
}

/// Its connections to control and to the shard.
fn join(rig: &mut Rig, space: SpaceName, node: NodeId) -> [Line; 2] {
    let (key, backup, lease, seen) = (7, Backup::None, Duration::from_secs(60), Token::new(0));
    let control = greet(
        rig,
        space,
        Route::Control,
        Role::Join { node, key, backup, lease, recall_timeout: None },
    );
    let welcome @ Welcome { session, cluster, epoch, .. } = rig.read(control)[0];
    assert!(welcome.confirms(space));
    let shard = greet(
        rig,
        space,
        Route::Shard(0),
        Role::Attach { session, node, key, cluster, epoch, seen },
    );
    rig.send(shard, ShardRequest::Restated);
    rig.read_bytes(shard);
    [control, shard]
}

fn acquire(lock: u128) -> ShardRequest<'static> {
    ShardRequest::Acquire(LockId::new(lock), Ask::new(Mode::Exclusive))
}

fn is_granted(rig: &mut Rig, shard: Line, lock: u128) -> bool {
    matches!(rig.ask(shard, acquire(lock))[..], [ShardReply::Granted(_)])
}

#[test]
fn the_end_of_a_term_or_of_a_space_ends_only_its_own_connections() {
    let ends: [fn(&mut Rig); 2] = [
        |rig| rig.tell_control(IDS[0], ToControl::StandBy(Redirect::default())),
        |rig| rig.tell_server(ToServer::Close(IDS[0])),
    ];
    for end in ends {
        let (mut rig, [one, other]) = two_spaces();
        let [ending, others @ ..] =
            [one, other, SpaceName::DEFAULT].map(|it| join(&mut rig, it, 1));
        assert!([ending, others[0], others[1]].iter().all(|it| is_granted(&mut rig, it[1], 7)));
        let unfinished = rig.dial();
        end(&mut rig);
        rig.turns(2);
        assert!(ending.iter().all(|&line| rig.is_closed(line)) && !rig.is_closed(unfinished));
        for [control, shard] in others {
            rig.send(control, ControlRequest::Heartbeat(5));
            assert!(rig.read(control).contains(&ControlReply::Renewed(5)));
            assert!(is_granted(&mut rig, shard, 8));
        }
    }
}

#[test]
fn an_unknown_space_is_refused() {
    let (mut rig, _) = two_spaces();
    let line = greet(&mut rig, "onee".parse().unwrap(), Route::Control, Role::Operator);
    assert_eq!(rig.read::<Rejection>(line), [Fault::UnknownSpace.into()]);
}

#[test]
fn a_lower_limit_applies_at_once_and_to_one_space() {
    let (mut rig, names) = two_spaces();
    let [[_, limited], [_, free]] = names.map(|it| join(&mut rig, it, 1));
    rig.tell_control(
        IDS[0],
        ToControl::Revise(SpaceSettings { max_locks: 1, ..Default::default() }),
    );
    rig.turn();
    assert!(is_granted(&mut rig, limited, 1));
    assert_eq!(rig.ask(limited, acquire(2)), [ShardReply::Refused(2.into(), None, Refusal::Limit)]);
    assert!((1..=2).all(|lock| is_granted(&mut rig, free, lock)));
}

#[test]
fn a_flood_of_heartbeats_delays_only_its_own_space() {
    let (mut rig, [flooding, quiet]) = two_spaces();
    let ([flood, _], [alone, _]) = (join(&mut rig, flooding, 1), join(&mut rig, quiet, 1));
    [flood, alone].into_iter().for_each(|line| rig.send(line, ControlRequest::Heartbeat(1)));
    let (mut bytes, count) = (Vec::new(), 8 * SPACE_SHARE_BYTES / Frame::BYTES);
    (0..count).for_each(|_| ControlRequest::Heartbeat(2).encode(&mut bytes));
    rig.write_together(bytes.chunks(SPACE_SHARE_BYTES).map(|read| (flood, read)));
    rig.send(alone, ControlRequest::Heartbeat(3));
    assert!(rig.read(alone).contains(&ControlReply::Renewed(3)) && rig.is_behind(flood));
    rig.turns(8);
    let renewals =
        rig.read::<ControlReply>(flood).into_iter().filter(|it| *it == ControlReply::Renewed(2));
    assert_eq!(renewals.count(), count);
}

#[test]
fn a_space_gets_no_more_of_a_turn_by_having_more_connections_and_loses_no_request() {
    const SHARE: usize = SPACE_SHARE_BYTES / Frame::BYTES;
    let (mut rig, [crowded, quiet]) = two_spaces();
    let crowd = Vec::from_iter((1..=8).map(|node| join(&mut rig, crowded, node)[1]));
    let [_, alone] = join(&mut rig, quiet, 1);
    assert!(is_granted(&mut rig, crowd[0], 0) && is_granted(&mut rig, alone, 0));
    rig.turn();

    let locks = |index: usize| (1..=2 * SHARE).map(move |it| (index * 2 * SHARE + it) as u128);
    for (index, &line) in crowd.iter().enumerate() {
        let mut bytes = Vec::new();
        locks(index).for_each(|lock| acquire(lock).encode(&mut bytes));
        bytes.chunks(SPACE_SHARE_BYTES).for_each(|read| rig.write(line, read));
    }
    assert!(is_granted(&mut rig, alone, 1), "it waits behind one share");
    assert!(
        crowd.iter().all(|&line| rig.is_behind(line)),
        "their silence is not held against them"
    );

    let mut granted = vec![Vec::new(); crowd.len()];
    for turn in 1..=2 * crowd.len() {
        rig.turn();
        crowd
            .iter()
            .zip(&mut granted)
            .for_each(|(&line, all)| all.extend(rig.read::<ShardReply>(line)));
        assert_eq!(granted.iter().map(Vec::len).sum::<usize>(), turn * SHARE);
    }
    for (index, replies) in granted.iter().enumerate() {
        let is_grant = |(reply, lock): (&ShardReply, u128)| matches!(reply, ShardReply::Granted(it) if it.lock.get() == lock);
        assert!(replies.iter().zip(locks(index)).all(is_grant) && !rig.is_behind(crowd[index]));
    }
}
