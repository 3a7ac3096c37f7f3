//! Replies that wait until every shard has acted on all the news before them.

use std::collections::VecDeque;

use super::mail::{Load, News};
use super::peers::PendingReply;

pub struct Syncs {
    started: u64,
    /// For the last of those, in order.
    waiting: VecDeque<PendingReply>,
    /// By shard: the last `Sync` that it answered, and its load then.
    answers: Vec<(u64, Load)>,
}

impl Syncs {
    pub fn new(shards: usize) -> Self {
        Self { started: 0, waiting: VecDeque::new(), answers: vec![Default::default(); shards] }
    }

    /// Returns what to send the shards.
    pub fn start(&mut self, reply: PendingReply) -> News {
        self.started += 1;
        self.waiting.push_back(reply);
        News::Sync(self.started)
    }

    pub fn note_answer(&mut self, shard: usize, number: u64, load: Load) {
        assert_eq!(number, self.answers[shard].0 + 1, "shard {shard} answers out of order");
        self.answers[shard] = (number, load);
    }

    pub fn next_finished(&mut self) -> Option<PendingReply> {
        let finished = self.started - self.waiting.len() as u64;
        self.answers
            .iter()
            .all(|&(number, _)| number > finished)
            .then(|| self.waiting.pop_front())?
    }

    pub fn loads(&self) -> impl Iterator<Item = Load> {
        self.answers.iter().map(|&(_, load)| load)
    }
}
