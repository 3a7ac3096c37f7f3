//! The frames across connections, and for crowds. The shard's model has the rest.

use heirlock::internals::model::ModeSet;
use heirlock::internals::model::limits::CROWD_HOLDERS;
use heirlock::internals::wire::ShardReply::{Awaited, Granted, Hint, Recall};
use heirlock::internals::wire::{ControlRequest, Features, Route, ShardRequest, Welcome};
use heirlock::{LockId, Mode};
use heirlock_sim::script::{CR, EX, PR, PW};

use crate::Stage;

const LOCK: LockId = LockId::new(1);

fn modes<const N: usize>(modes: [Mode; N]) -> ModeSet {
    modes.into_iter().collect()
}

#[test]
fn a_shard_accepts_the_feature_only_if_it_is_offered() {
    for features in [Features::empty(), Features::AWAITED] {
        let mut stage = Stage::new(1);
        let node = stage.join_with(features | Features::HISTORY, None);
        let line = stage.attach(node, 0);
        assert_eq!(stage.rig.read::<Welcome>(line)[0].features, features);
    }
}

#[test]
fn a_stronger_recall_hides_no_weaker_one() {
    for (features, first) in
        [(Features::AWAITED, Hint as fn(_, _, _) -> _), (Features::empty(), Recall)]
    {
        let mut stage = Stage::new(1);
        let (a, b) = (stage.join_with(features, None), stage.join());
        let hold = stage.take(a, LOCK, EX);
        stage.poll(b, LOCK, EX);
        stage.ask(b, LOCK, PR);
        assert_eq!(stage.heard(a), [first(LOCK, None, EX), Recall(LOCK, None, PR)]);
        stage.lower(a, hold, Some(PR));
        assert!(stage.is_granted(b));
        assert_eq!(stage.heard(a), []);
    }
}

#[test]
fn recalls_that_go_together_reach_a_released_client_weakest_first() {
    let mut stage = Stage::new(1);
    let ([a, c, d], released) =
        ([(); 3].map(|()| stage.join()), stage.join_with(Features::empty(), None));
    let hold = stage.take(a, LOCK, EX);
    [(released, EX), (c, EX), (d, PR)]
        .into_iter()
        .for_each(|(node, mode)| stage.ask(node, LOCK, mode));
    stage.lower(a, hold, None);
    assert_eq!(stage.heard(released)[1..], [Recall(LOCK, None, PR), Recall(LOCK, None, EX)]);
}

#[test]
fn a_holder_hears_when_the_last_waiter_for_a_mode_goes_and_when_the_next_comes() {
    let mut stage = Stage::new(1);
    let [a, b, c, d] = [(); 4].map(|()| stage.join());
    let released = stage.join_with(Features::empty(), None);
    [a, released].into_iter().for_each(|node| _ = stage.take(node, LOCK, PR));
    stage.poll(b, LOCK, EX);
    [(b, EX), (c, EX), (d, PW)].into_iter().for_each(|(node, mode)| stage.ask(node, LOCK, mode));
    stage.cancel(b, LOCK);
    assert_eq!(
        stage.heard(a),
        [Hint(LOCK, None, EX), Recall(LOCK, None, EX), Recall(LOCK, None, PW)]
    );

    stage.rig.send(stage.clients[c].control, ControlRequest::Abandon);
    stage.wait(5);
    assert_eq!(stage.heard(a), [Awaited(LOCK, None, modes([PW]))]);
    stage.reconnect(d, 0, &[]);
    stage.wait(1);
    assert_eq!(stage.heard(a), [Awaited(LOCK, None, modes([]))]);
    stage.ask(b, LOCK, EX);
    assert_eq!(stage.heard(a), [Recall(LOCK, None, EX)]);
    assert_eq!(stage.heard(released), [Recall(LOCK, None, EX), Recall(LOCK, None, PW)]);
}

#[test]
fn a_restatement_brings_back_recalls_for_those_who_still_wait_and_hints_for_the_rest() {
    let mut stage = Stage::new(1);
    let [a, b, c] = [(); 3].map(|()| stage.join());
    let hold = stage.take(a, LOCK, EX);
    stage.ask(b, LOCK, EX);
    stage.rig.hang_up(stage.clients[a].lines[0]);
    stage.poll(c, LOCK, CR);
    stage.ask(c, LOCK, PR);
    stage.cancel(b, LOCK);
    stage.reconnect(a, 0, &[hold]);
    assert_eq!(
        stage.heard(a),
        [Recall(LOCK, None, PR), Hint(LOCK, None, EX), Hint(LOCK, None, CR)]
    );

    stage.rig.crash();
    for node in [c, b, a] {
        let client = &mut stage.clients[node];
        client.control = stage.rig.attach(Route::Control, client.session, node as u64 + 1);
    }
    let line = stage.attach(c, 0);
    stage.ask(c, LOCK, PR);
    stage.rig.send(line, ShardRequest::Restated);
    stage.reconnect(b, 0, &[]);
    stage.reconnect(a, 0, &[hold]);
    stage.wait(1);
    stage.poll(b, LOCK, CR);
    assert_eq!(stage.heard(a), [Recall(LOCK, None, PR), Hint(LOCK, None, CR)]);
}

#[test]
fn each_hand_off_along_a_queue_takes_a_grant_and_a_recall() {
    let mut stage = Stage::new(1);
    let nodes = [(); 6].map(|()| stage.join());
    nodes.into_iter().for_each(|node| stage.ask(node, LOCK, EX));
    for node in nodes {
        let heard = stage.heard(node);
        let [Granted(hold), ref rest @ ..] = heard[..] else { panic!("{heard:?}") };
        assert_eq!(rest, Vec::from_iter((node != nodes[5]).then_some(Recall(LOCK, None, EX))));
        stage.lower(node, hold, None);
        assert_eq!(stage.heard(node), []);
    }
}

#[test]
fn a_rival_that_polls_costs_a_crowd_no_frames_and_leaves_no_holder_out() {
    let mut stage = Stage::new(1);
    let crowd = [(); CROWD_HOLDERS].map(|()| stage.join());
    let [rival, late] = [(); 2].map(|()| stage.join());
    crowd.into_iter().for_each(|node| _ = stage.take(node, LOCK, PR));
    let bytes = stage.rig.shard(0).bytes_in_use();
    let all_hear = |stage: &mut Stage, nodes: &[usize], expected: &[_]| {
        nodes.iter().for_each(|&node| assert_eq!(stage.heard(node), expected, "node {node}"));
    };
    for _ in 0..10 {
        stage.poll(rival, LOCK, EX);
        stage.ask(rival, LOCK, EX);
        stage.cancel(rival, LOCK);
    }
    all_hear(&mut stage, &crowd, &[Hint(LOCK, None, EX), Recall(LOCK, None, EX)]);

    // It comes between two tries.
    stage.take(late, LOCK, PR);
    stage.ask(rival, LOCK, EX);
    stage.cancel(rival, LOCK);
    all_hear(&mut stage, &[late], &[Recall(LOCK, None, EX)]);

    // Its own request is nothing to it, and the next one is.
    stage.ask(late, LOCK, EX);
    all_hear(&mut stage, &[late], &[Awaited(LOCK, None, modes([]))]);
    stage.cancel(late, LOCK);
    assert_eq!(stage.heard(late).len(), 1);
    stage.ask(rival, LOCK, EX);
    stage.cancel(rival, LOCK);
    all_hear(&mut stage, &[late], &[Recall(LOCK, None, EX)]);
    all_hear(&mut stage, &crowd, &[]);

    stage.wait(2);
    all_hear(&mut stage, &[&crowd[..], &[late]].concat(), &[Awaited(LOCK, None, modes([]))]);
    assert_eq!(stage.rig.shard(0).bytes_in_use(), bytes);
}
