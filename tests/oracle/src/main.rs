//! Gives Heirlock and the Linux kernel's lock manager the same seeded histories of one lock, and
//! fails unless they answer alike. `docs/dlm.md` says what the histories steer clear of.

mod history;
mod libdlm;
mod ours;

use std::collections::BTreeMap;
use std::ops::Range;

use heirlock::{Mode, Refusal, Value};
use heirlock_harness::{Agent, Server, stand_in};
use history::History;
use libdlm::{Library, Lockspace};

const SESSIONS: usize = 5;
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

trait Manager {
    fn act(&mut self, lock: u64, session: usize, action: Action) -> Answers;
}

fn main() {
    let system = Library::load("libdlm_lt.so.3");
    let mut kernel = Lockspace::new(system, [system.create("oracle"); SESSIONS], false);
    compare("Connection", &mut kernel, &mut ours::Sessions::connect(), 0..100);

    let server = Server::start("--shards 1 --spin 0");
    let url = server.listeners.tcp.to_string();
    let agents: [_; SESSIONS] = std::array::from_fn(|it| Agent::start(&url, it as u32 + 1, ""));
    let library = Library::load(stand_in().to_str().unwrap());
    for (what, hosts, seeds) in [("a host each", SESSIONS, 100..105), ("one host", 1, 120..125)] {
        let handles = std::array::from_fn(|session| {
            #[allow(unsafe_code)]
            // SAFETY: no other thread reads the environment.
            unsafe {
                std::env::set_var("HEIRLOCK_AGENT_DIR", agents[session % hosts].directory.path());
            }
            library.create(what)
        });
        let mut ours = Lockspace::new(library, handles, true);
        compare(&format!("the stand-in, {what}"), &mut kernel, &mut ours, seeds);
    }
}

fn compare(what: &str, kernel: &mut Lockspace, ours: &mut impl Manager, seeds: Range<u64>) {
    let mut compared = BTreeMap::<&str, usize>::new();
    for seed in seeds.clone() {
        let mut history = History::new(seed);
        while let Some((session, action)) = history.next_step(STEPS) {
            let expected = kernel.act(seed, session, action);
            let found = ours.act(seed, session, action);
            assert_eq!(
                found, expected,
                "seed {seed}: {what} on the left, after {:?}",
                history.steps
            );
            history
                .note(session, action, found)
                .for_each(|kind| *compared.entry(kind).or_default() += 1);
        }
    }
    for kind in history::KINDS {
        let count = compared.get(kind).unwrap_or_else(|| panic!("never reached: {kind}"));
        println!("{count:>6}  {kind}");
    }
    println!("{what}: {} passed, 0 failed", seeds.count());
}
