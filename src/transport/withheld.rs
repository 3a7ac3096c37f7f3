//! A connection's output that must not leave yet.

use std::collections::VecDeque;

#[derive(Default)]
pub struct Withheld {
    pub bytes: Vec<u8>,
    /// The outbox has it among those to look at.
    pub listed: bool,
    /// In order: a mark, and how many of the bytes wait for it.
    runs: VecDeque<(u64, usize)>,
    /// Of all runs.
    marked: usize,
}

impl Withheld {
    /// Makes the new bytes wait for `needed`, and appends to `output` those whose mark is `reached`.
    pub fn release(&mut self, needed: u64, reached: u64, output: &mut Vec<u8>) {
        if self.bytes.len() > self.marked {
            self.runs.push_back((needed, self.bytes.len() - self.marked));
        }
        let due = self.runs.iter().take_while(|(mark, _)| *mark <= reached).count();
        let count: usize = self.runs.drain(..due).map(|(_, count)| count).sum();
        if count == self.bytes.len() && output.is_empty() {
            std::mem::swap(&mut self.bytes, output);
        } else {
            output.extend(self.bytes.drain(..count));
        }
        self.marked = self.bytes.len();
    }
}
