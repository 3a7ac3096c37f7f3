//! Orders of events that a real server cannot be made to produce on demand.

use super::*;
use crate::model::Mode::{Exclusive as EX, ProtectedRead as PR};
use crate::model::{CoarseTime, Grant, Token};

const LOCK: LockId = LockId::new(1);
const NOW: Time = Time(1);
const LEASE_END: Time = Time(1_000_000_000);

fn request(mode: Mode) -> LocalRequest {
    LocalRequest { lock: LOCK, mode, held: None, nowait: false, timeout: None }
}

fn grant(state: &mut State, mode: Mode) {
    state.handle_granted(&Grant {
        lock: LOCK,
        mode,
        token: Token::new(1),
        inherited_from: None,
        unrecovered: false,
        unverified: false,
        suspect: false,
        value: None,
    });
}

fn admit(state: &mut State, tick: i64, now: Time) -> Option<Admission> {
    state.check_lease_in(CoarseTime(0, tick), || now);
    state.admit_from_cache(LOCK, PR, CoarseTime(0, tick))
}

fn commands(state: &mut State) -> Vec<String> {
    let describe = |command| match command {
        Command::Request(_, _, request) => format!("acquire {}", request.ask.mode),
        Command::Cancel(..) => "cancel".into(),
        Command::Lower(_, None, _) => "release".into(),
        other => format!("{other:?}"),
    };
    state.commands.drain(..).map(describe).collect()
}

fn with_cached_reader() -> State {
    let mut state = State::new(8, false, LEASE_END, 0);
    let place = state.enqueue(&request(PR), || NOW).unwrap();
    grant(&mut state, PR);
    state.withdraw(place, &mut None);
    assert_eq!(commands(&mut state), ["acquire pr"]);
    state
}

#[test]
fn a_deadlock_on_the_librarys_own_upgrade_is_resolved_inside() {
    let mut state = with_cached_reader();
    let place = state.enqueue(&request(EX), || NOW).unwrap();
    state.handle_refused(LOCK, None, Refusal::Deadlock);
    assert_eq!(commands(&mut state), ["acquire ex", "release", "acquire ex"]);
    grant(&mut state, EX);
    assert!(state.collect(place, Waker::noop(), &mut None).map(Result::unwrap).is_ready());
}

#[test]
fn a_recall_cancels_an_upgrade_before_it_releases() {
    let mut state = with_cached_reader();
    state.enqueue(&request(EX), || NOW).unwrap();
    state.handle_recall(LOCK, EX);
    assert_eq!(commands(&mut state), ["acquire ex", "cancel"]);
    state.handle_refused(LOCK, None, Refusal::Cancelled);
    assert_eq!(commands(&mut state), ["release", "acquire ex"]);
}

#[test]
fn a_caller_that_runs_before_the_driver_sees_the_lease_has_ended() {
    let mut state = with_cached_reader();
    assert!(admit(&mut state, 0, LEASE_END).is_none());
    let place = state.enqueue(&request(PR), || LEASE_END).unwrap();
    assert!(state.collect(place, Waker::noop(), &mut None).is_pending());
    state.handle_turn(LEASE_END, Time::NEVER);
    assert!(state.collect(place, Waker::noop(), &mut None).is_ready());
}

#[test]
fn the_clock_is_skipped_only_within_a_tick_and_far_from_the_leases_end() {
    let mut state = with_cached_reader();
    assert!(admit(&mut state, 0, NOW).is_some());
    state.check_lease_in(CoarseTime(0, 0), || panic!("the clock was read"));
    assert!(state.admit_from_cache(LOCK, PR, CoarseTime(0, 1)).is_none());
    assert!(admit(&mut state, 1, Time(LEASE_END.0 - 1000)).is_none());
}

#[test]
fn the_driver_is_called_once_for_many_requests_and_never_for_a_cached_lock() {
    let mut state = with_cached_reader();
    state.driver_sleeps(NOW, LEASE_END);
    let admission = admit(&mut state, 0, NOW).unwrap();
    state.leave_in_cache(admission.slot, PR).unwrap();
    assert!(!state.take_driver_call());
    let calls = [2_u64, 3, 4].map(|lock| {
        state.enqueue(&LocalRequest { lock: lock.into(), ..request(EX) }, || NOW).unwrap();
        state.take_driver_call()
    });
    assert_eq!(calls, [true, false, false]);
}

#[test]
fn done_does_not_vouch_for_a_claim_that_met_a_limit_unseen() {
    let failed = SessionId::new(1);
    for done_comes_first in [true, false] {
        let mut state = State::new(8, false, LEASE_END, 0);
        let batch = state.claim(failed, vec![LOCK]);
        let early = done_comes_first.then(|| state.conclude(failed, Verdict::Done));
        state.handle_turn(NOW, LEASE_END);
        commands(&mut state);
        state.handle_refused(LOCK, Some(failed), Refusal::Limit);
        state.handle_turn(NOW, LEASE_END);
        let done = early.unwrap_or_else(|| state.conclude(failed, Verdict::Done));
        assert_eq!(commands(&mut state), [""; 0]);
        let answer = state.tickets.discard(done, &mut None);
        assert!(matches!(answer, Some(Err(Error::Refused(Refusal::Limit)))));

        // Once the application has seen the refusal, the verdict is its own to make.
        drop(state.collect_claims(batch).unwrap());
        state.conclude(failed, Verdict::Done);
        assert!(matches!(state.next_command(), Some(Command::Conclude(_, Verdict::Done))));
    }
}
