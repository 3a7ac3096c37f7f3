//! Each check fails on a bad history, and passes the nearest good one.

use super::Mode::{Ex, Pr};
use super::Rule::*;
use super::*;

fn trust(at: Time, until: Time) -> Entry {
    (at, Event::Trusted { until })
}

fn grant(asked: Time, at: Time, mode: Mode, token: u64) -> Entry {
    (at, Event::Granted { lock: 0, mode, token, asked })
}

fn lost(at: Time) -> Entry {
    (at, Event::Lost { cause: String::new() })
}

/// A client that asked at time 1, and whose lease never runs out.
fn holder(held: Range<Time>, mode: Mode, token: u64) -> Vec<Entry> {
    let release = (held.end, Event::Released { lock: 0 });
    vec![trust(0, Time::MAX), grant(1, held.start, mode, token), release]
}

fn episode(struck: Time) -> Episode {
    Episode { struck, ..Episode::default() }
}

fn broken(histories: &[Vec<Entry>], episodes: &[Episode]) -> Vec<Rule> {
    check(histories, episodes, 0..1).iter().map(|violation| violation.rule).collect()
}

#[test]
fn only_readers_may_overlap() {
    let pair = |first, second| broken(&[holder(10..20, first, 1), holder(19..30, second, 2)], &[]);
    assert_eq!(pair(Pr, Pr), []);
    for (first, second) in [(Pr, Ex), (Ex, Pr), (Ex, Ex)] {
        assert_eq!(pair(first, second), [ConflictingHolds]);
    }
    assert_eq!(broken(&[holder(10..20, Ex, 1), holder(20..30, Ex, 2)], &[]), []);
}

#[test]
fn a_long_hold_is_not_hidden_by_a_short_one() {
    let histories = [holder(10..90, Pr, 1), holder(20..30, Pr, 2), holder(40..50, Ex, 3)];
    assert_eq!(broken(&histories, &[]), [ConflictingHolds]);
}

#[test]
fn a_hold_ends_with_its_lease() {
    let silent = |until| vec![trust(0, until), grant(1, 10, Ex, 1)];
    assert_eq!(broken(&[silent(20), holder(20..30, Ex, 2)], &[]), []);
    assert_eq!(broken(&[silent(21), holder(20..30, Ex, 2)], &[]), [ConflictingHolds]);
}

#[test]
fn a_hold_outlasts_jeopardy_only_if_its_session_does() {
    let resumed = vec![trust(0, 15), grant(1, 10, Ex, 1), trust(40, 60)];
    assert_eq!(broken(&[resumed, holder(20..30, Ex, 2)], &[]), [ConflictingHolds]);
    let rejoined = vec![trust(0, 15), grant(1, 10, Ex, 1), lost(35), trust(40, 60)];
    let cut = Episode { cut_off: vec![0], ..episode(12) };
    assert_eq!(broken(&[rejoined, holder(20..30, Ex, 2)], &[cut]), []);
}

#[test]
fn tokens_rise_across_conflicting_holds() {
    for (first, second) in [(Pr, Ex), (Ex, Pr), (Ex, Ex)] {
        let pair = |token| broken(&[holder(10..20, first, 5), holder(30..40, second, token)], &[]);
        assert_eq!([pair(4), pair(5), pair(6)], [vec![TokenWentBack], vec![TokenWentBack], vec![]]);
    }
}

#[test]
fn readers_tokens_are_distinct_and_ordered_by_their_requests() {
    let pair = |asked, token| {
        broken(&[holder(10..20, Pr, 5), vec![trust(0, 99), grant(asked, 15, Pr, token)]], &[])
    };
    assert_eq!(pair(9, 4), []);
    assert_eq!(pair(9, 5), [TokenWentBack]);
    assert_eq!(pair(11, 4), [TokenWentBack]);
}

#[test]
fn only_a_client_that_was_cut_off_may_be_lost() {
    let episodes = [Episode { cut_off: vec![0], ..episode(10) }, episode(20)];
    assert_eq!(broken(&[vec![lost(15)]], &episodes), []);
    assert_eq!(broken(&[vec![], vec![lost(15)]], &episodes), [SessionLost]);
    assert_eq!(broken(&[vec![lost(5), lost(25)]], &episodes), [SessionLost, SessionLost]);
}

#[test]
fn no_live_session_loses_a_lock() {
    let cut = Episode { cut_off: vec![0], ..episode(10) };
    assert_eq!(broken(&[vec![(15, Event::Vanished { lock: 0 })]], &[cut]), [LockLost]);
}

#[test]
fn nobody_is_lost_without_a_quorum() {
    let stall = [Episode { no_quorum: true, cut_off: vec![0], ..episode(10) }];
    assert_eq!(broken(&[vec![(12, Event::Jeopardy), (15, Event::Resumed)]], &stall), []);
    assert_eq!(broken(&[vec![(12, Event::Jeopardy), lost(15)]], &stall), [LostWithoutQuorum]);
}

#[test]
fn granting_resumes_between_a_cure_and_the_next_fault() {
    let episodes = [Episode { cured: Some(20), ..episode(10) }, episode(30)];
    let served = |asked, at| broken(&[vec![grant(asked, at, Ex, 1)]], &episodes);
    assert_eq!(served(21, 25), []);
    assert_eq!(served(19, 25), [NoGrants]);
    assert_eq!(served(21, 35), [NoGrants]);
    assert_eq!(broken(&[vec![]], &episodes), [NoGrants]);
}

#[test]
fn only_a_cold_takeover_excuses_forgetting() {
    for (takeovers, is_excused) in [(vec![], false), (vec![true], false), (vec![true, false], true)]
    {
        let after = Episode { takeovers, ..episode(10) };
        let unless_excused = |rule| Vec::from_iter((!is_excused).then_some(rule));
        let blind = Episode { blind: true, ..after.clone() };
        assert_eq!(broken(&[], &[blind]), unless_excused(BlindRecovery));
        let lost = Episode { lost_knowledge: true, ..after.clone() };
        assert_eq!(broken(&[], &[lost]), unless_excused(KnowledgeLost));
        let (told, episodes) = (|at| [vec![(at, Event::KnowledgeLost)]], [after, episode(20)]);
        assert_eq!(broken(&told(15), &episodes), unless_excused(KnowledgeLost));
        assert_eq!(broken(&told(25), &episodes), [KnowledgeLost]);
    }
}

#[test]
fn cold_takeovers_must_be_rare() {
    let run = |warm, cold| Episode {
        takeovers: [vec![true; warm], vec![false; cold]].concat(),
        ..episode(10)
    };
    assert_eq!(broken(&[], &[run(38, 2)]), []);
    assert_eq!(broken(&[], &[run(37, 3)]), [SeldomInStep]);
}
