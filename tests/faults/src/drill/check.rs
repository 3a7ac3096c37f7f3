//! The checker. It sees only the histories, and uses none of the product's code.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::ops::Range;

use super::history::{Entry, Episode, Event, Mode, Time};

#[cfg(test)]
mod tests;

const TAKEOVERS_PER_COLD_ONE: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    ConflictingHolds,
    TokenWentBack,
    SessionLost,
    LockLost,
    LostWithoutQuorum,
    NoGrants,
    BlindRecovery,
    KnowledgeLost,
    SeldomInStep,
}

pub struct Violation {
    rule: Rule,
    evidence: String,
}

/// A hold, for as long as its client trusted it.
#[derive(Debug)]
struct Hold {
    client: usize,
    lock: u32,
    mode: Mode,
    token: u64,
    asked: Time,
    trusted: Range<Time>,
}

/// `histories` has one for each client, and `episodes` is in order.
pub fn check(
    histories: &[Vec<Entry>],
    episodes: &[Episode],
    contended: Range<u32>,
) -> Vec<Violation> {
    let mut found = Vec::new();
    let mut report = |rule, evidence| found.push(Violation { rule, evidence });
    let mut locks = BTreeMap::<u32, Vec<Hold>>::new();
    for (client, history) in histories.iter().enumerate() {
        check_losses(client, history, episodes, &mut report);
        check_progress(client, history, episodes, contended.clone(), &mut report);
        let sessions = history.split_inclusive(|(_, event)| matches!(event, Event::Lost { .. }));
        for hold in sessions.flat_map(|session| holds_of(client, session)) {
            locks.entry(hold.lock).or_default().push(hold);
        }
    }
    for holds in locks.values_mut() {
        holds.sort_by_key(|hold| hold.trusted.start);
        check_exclusion(holds, &mut report);
        check_tokens(holds, &mut report);
    }
    check_knowledge(episodes, &mut report);
    found
}

/// Whether a request for the lock was both made and granted in this time.
pub fn is_served(history: &[Entry], lock: u32, within: Range<Time>) -> bool {
    let later = &history[history.partition_point(|&(at, _)| at < within.start)..];
    later.iter().take_while(|(at, _)| *at < within.end).any(|(_, event)| {
        matches!(*event, Event::Granted { lock: it, asked, .. } if it == lock && asked >= within.start)
    })
}

/// A session that resumes is promised that its locks were never anyone else's. So a hold counts
/// through jeopardy, up to the end of the last lease that its session trusted.
fn holds_of(client: usize, session: &[Entry]) -> Vec<Hold> {
    let (mut holds, mut open, mut end) = (Vec::new(), HashMap::new(), 0);
    for &(at, ref event) in session {
        match *event {
            Event::Granted { lock, mode, token, asked } => {
                open.insert(lock, holds.len());
                holds.push(Hold { client, lock, mode, token, asked, trusted: at..Time::MAX });
            }
            Event::Released { lock } | Event::Vanished { lock } => {
                if let Some(place) = open.remove(&lock) {
                    holds[place].trusted.end = at;
                }
            }
            Event::Trusted { until } => end = end.max(until),
            Event::Lost { .. } => end = end.min(at),
            Event::Joined { .. } | Event::KnowledgeLost | Event::Jeopardy | Event::Resumed => {}
        }
    }
    holds.iter_mut().for_each(|hold| hold.trusted.end = hold.trusted.end.min(end));
    holds.retain(|hold| !hold.trusted.is_empty());
    holds
}

fn check_exclusion(holds: &[Hold], report: &mut impl FnMut(Rule, String)) {
    let mut standing = Vec::<&Hold>::new();
    for hold in holds {
        standing.retain(|other| other.trusted.end > hold.trusted.start);
        if let Some(other) = standing.iter().find(|it| [it.mode, hold.mode].contains(&Mode::Ex)) {
            let clients = (other.client, hold.client);
            report(Rule::ConflictingHolds, format!("clients {clients:?}: {other:?} and {hold:?}"));
        }
        standing.push(hold);
    }
}

/// Readers may hear of their grants in any order. So a token must exceed only those of earlier
/// conflicting holds, and those that were known before it was asked for.
fn check_tokens(holds: &[Hold], report: &mut impl FnMut(Rule, String)) {
    // For each count of holds, the highest token among that many.
    let mut highest = vec![0];
    let (mut last_exclusive, mut seen) = (0, HashSet::new());
    for (place, hold) in holds.iter().enumerate() {
        let known = holds[..place].partition_point(|other| other.trusted.start < hold.asked);
        let floor = match hold.mode {
            Mode::Pr => highest[known].max(last_exclusive),
            Mode::Ex => highest[place],
        };
        if !seen.insert(hold.token) || hold.token <= floor {
            report(Rule::TokenWentBack, format!("{hold:?} is a repeat, or not above {floor}"));
        }
        highest.push(highest[place].max(hold.token));
        if hold.mode == Mode::Ex {
            last_exclusive = hold.token;
        }
    }
}

fn check_losses(
    client: usize,
    history: &[Entry],
    episodes: &[Episode],
    report: &mut impl FnMut(Rule, String),
) {
    for (at, event) in history {
        let episode = || episodes.iter().rfind(|episode| episode.struck <= *at);
        let rule = match event {
            Event::Vanished { .. } => Rule::LockLost,
            Event::KnowledgeLost if episode().is_some_and(Episode::has_cold_takeover) => continue,
            Event::KnowledgeLost => Rule::KnowledgeLost,
            Event::Lost { .. } => match episode() {
                Some(episode) if episode.no_quorum => Rule::LostWithoutQuorum,
                Some(episode) if episode.cut_off.contains(&client) => continue,
                _ => Rule::SessionLost,
            },
            _ => continue,
        };
        let during = episode().map_or("the start", |episode| &episode.name);
        report(rule, format!("client {client} at {at}, in {during}: {event:?}"));
    }
}

/// Each fault begins with a standby in step, so a cold takeover takes a starved machine. If they
/// were common, they would excuse everything.
fn check_knowledge(episodes: &[Episode], report: &mut impl FnMut(Rule, String)) {
    for episode in episodes.iter().filter(|it| !it.has_cold_takeover()) {
        let rules =
            [(episode.blind, Rule::BlindRecovery), (episode.lost_knowledge, Rule::KnowledgeLost)];
        for (_, rule) in rules.into_iter().filter(|it| it.0) {
            report(rule, format!("with a standby in step, in {}", episode.name));
        }
    }
    let (all, cold) = count_takeovers(episodes);
    if cold > all.div_ceil(TAKEOVERS_PER_COLD_ONE) {
        report(Rule::SeldomInStep, format!("{cold} of {all} takeovers were cold"));
    }
}

/// All, and those with no standby in step.
pub fn count_takeovers(episodes: &[Episode]) -> (usize, usize) {
    let takeovers = || episodes.iter().flat_map(|episode| &episode.takeovers);
    (takeovers().count(), takeovers().filter(|&&in_step| !in_step).count())
}

fn check_progress(
    client: usize,
    history: &[Entry],
    episodes: &[Episode],
    locks: Range<u32>,
    report: &mut impl FnMut(Rule, String),
) {
    for (place, episode) in episodes.iter().enumerate() {
        let Some(cured) = episode.cured else { continue };
        let next = episodes.get(place + 1).map_or(Time::MAX, |next| next.struck);
        if let Some(lock) = locks.clone().find(|&lock| !is_served(history, lock, cured..next)) {
            report(Rule::NoGrants, format!("client {client}, lock {lock}, after {}", episode.name));
        }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.rule, self.evidence)
    }
}
