//! Gives Heirlock and the Linux kernel's lock manager the same seeded histories of one lock, and
//! fails unless they answer alike. `docs/dlm.md` says what the histories steer clear of.

mod history;
mod kernel;
mod ours;

use std::collections::BTreeMap;

use heirlock::{Mode, Refusal, Value};
use history::History;

const SESSIONS: usize = 5;
const SEEDS: u64 = 100;
const STEPS: usize = 100;

/// Something that one session does to the lock.
#[derive(Clone, Copy, Debug)]
enum Action {
    /// A new request, an upgrade, or a change between PR and CW.
    Ask { mode: Mode, nowait: bool },
    /// To this mode, or a release.
    Lower { keep: Option<Mode>, value: Option<Value> },
    /// Of the request that waits.
    Cancel,
}

/// An answer to a request. A value block that was never written is all zeros here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answer {
    Granted(Mode, Value),
    Refused(Refusal),
}

/// By session: the answer that one action has led to, if any.
type Answers = [Option<Answer>; SESSIONS];

fn main() {
    let (mut kernel, mut ours) = (kernel::Lockspace::create(), ours::Sessions::connect());
    let mut compared = BTreeMap::<&str, usize>::new();
    for seed in 0..SEEDS {
        let mut history = History::new(seed);
        while let Some((session, action)) = history.next_step(STEPS) {
            let expected = kernel.act(seed, session, action);
            let found = ours.act(seed, session, action);
            assert_eq!(found, expected, "seed {seed}: ours on the left, after {:?}", history.steps);
            history
                .note(session, action, found)
                .for_each(|kind| *compared.entry(kind).or_default() += 1);
        }
    }
    for kind in history::KINDS {
        let count = compared.get(kind).unwrap_or_else(|| panic!("never reached: {kind}"));
        println!("{count:>6}  {kind}");
    }
    println!("{SEEDS} passed, 0 failed");
}
