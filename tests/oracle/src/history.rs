//! Draws the steps, keeping to what both lock managers mean to do alike.

use fastrand::Rng;
use heirlock::{Mode, Refusal};

use crate::{Action, Answer, Answers, SESSIONS};

/// What is counted, so that a run shows what it has compared.
pub const KINDS: [&str; 10] = [
    "request granted at once",
    "upgrade granted at once",
    "request queued",
    "upgrade queued",
    "granted from the queue",
    "granted with a written value",
    "would-block",
    "deadlock",
    "cancelled",
    "downgrade or release",
];

pub struct History {
    random: Rng,
    pub steps: Vec<(usize, Action)>,
    held: [Option<Mode>; SESSIONS],
    /// Who waits for what, in order.
    queue: Vec<(usize, Mode)>,
}

impl History {
    pub fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            steps: Vec::new(),
            held: [None; SESSIONS],
            queue: Vec::new(),
        }
    }

    /// After `length` steps, it only winds down.
    pub fn next_step(&mut self, length: usize) -> Option<(usize, Action)> {
        let step = if self.steps.len() < length {
            std::iter::repeat_with(|| self.draw()).flatten().next()?
        } else if let Some(&(session, _)) = self.queue.first() {
            (session, Action::Cancel)
        } else {
            (self.held.iter().position(Option::is_some)?, Action::Lower { keep: None, value: None })
        };
        self.steps.push(step);
        Some(step)
    }

    /// Follows the answers, and says of what kinds they were.
    pub fn note(
        &mut self,
        actor: usize,
        action: Action,
        answers: Answers,
    ) -> impl Iterator<Item = &'static str> {
        let (mut kinds, is_upgrade) = (Vec::new(), self.held[actor].is_some());
        match action {
            Action::Ask { mode, .. } => {
                let held = &mut self.held[actor];
                *held = held.map(|it| if mode.covers(it) { it } else { Mode::ConcurrentRead });
                self.queue.insert(if is_upgrade { 0 } else { self.queue.len() }, (actor, mode));
                kinds
                    .extend(answers[actor].is_none().then_some(KINDS[2 + usize::from(is_upgrade)]));
            }
            Action::Lower { keep, .. } => {
                self.held[actor] = keep;
                kinds.push(KINDS[9]);
            }
            Action::Cancel => {}
        }
        for (session, answer) in (0..).zip(answers).filter_map(|(session, it)| Some((session, it?)))
        {
            self.queue.retain(|&(waiter, _)| waiter != session);
            kinds.push(match answer {
                Answer::Granted(..) if session == actor => KINDS[usize::from(is_upgrade)],
                Answer::Granted(..) => KINDS[4],
                Answer::Refused(Refusal::WouldBlock) => KINDS[6],
                Answer::Refused(Refusal::Deadlock) => KINDS[7],
                Answer::Refused(_) => KINDS[8],
            });
            if let Answer::Granted(mode, value) = answer {
                self.held[session] = Some(mode);
                kinds.extend((value != [0; 32]).then_some(KINDS[5]));
            }
        }
        kinds.into_iter()
    }

    fn draw(&mut self) -> Option<(usize, Action)> {
        let (session, mode) = (self.random.usize(..SESSIONS), self.random.choice(Mode::ALL)?);
        let ask = Action::Ask { mode, nowait: self.random.u8(..5) == 0 };
        let value = self.random.bool().then(|| [self.random.u8(1..); 32]);
        let action = match self.held[session] {
            _ if self.queue.iter().any(|&(waiter, _)| waiter == session) => {
                (self.random.u8(..4) == 0).then_some(Action::Cancel)?
            }
            None => ask,
            Some(_) if self.random.u8(..4) == 0 => Action::Lower { keep: None, value },
            Some(held) if held.covers(mode) => Action::Lower { keep: Some(mode), value },
            Some(held) => self.upgrades_alike(held, mode).then_some(ask)?,
        };
        Some((session, action))
    }

    /// The kernel puts every upgrade ahead of every new request, and Heirlock only ahead of those
    /// that its old mode blocks. They agree where that is the head of the queue.
    fn upgrades_alike(&self, held: Mode, wanted: Mode) -> bool {
        let Some(&(head, head_wants)) = self.queue.first() else { return true };
        let is_mutual = self.held[head].is_none_or(|theirs| !theirs.fits(wanted));
        wanted.covers(held) && !held.fits(head_wants) && is_mutual
    }
}
