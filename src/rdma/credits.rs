//! Flow control: a message is sent only when the receiver has promised a buffer for it.
//!
//! Buffers come from a pool that many streams share, so the promises must add up to no more than
//! it holds. Each stream is sure of a few, and borrows more from the spares while it is busy.

use super::framing::Header;

/// What each end may send at first, and the least that it is ever topped up to.
pub const WINDOW_MIN: usize = 4;
pub const WINDOW_MAX: usize = 32;

/// The peer has sent a message without a credit.
#[derive(Debug, PartialEq, Eq)]
pub struct Overrun;

/// One end of a stream.
///
/// The last credit is never spent on data, only on returning credits. So whichever end is out of
/// credits has just given the other enough to answer, and the two cannot both be stuck.
#[derive(Debug)]
pub struct Credits {
    /// Messages that we may send.
    ours: usize,
    /// Messages that the peer may send, or has sent and we have not seen.
    theirs: usize,
    /// Buffers set aside for the peer.
    window: usize,
    window_max: usize,
}

impl Credits {
    pub fn new(window_max: usize) -> Self {
        Self { ours: WINDOW_MIN, theirs: WINDOW_MIN, window: WINDOW_MIN, window_max }
    }

    /// Counts a message in, borrowing from `spare` or paying back.
    pub fn receive(&mut self, header: Header, spare: &mut usize) -> Result<(), Overrun> {
        self.theirs = self.theirs.checked_sub(1).ok_or(Overrun)?;
        self.ours = self.ours.saturating_add(header.credits.into());
        if header.more != 0 && self.window < self.window_max && *spare > 0 {
            (self.window, *spare) = (self.window + 1, *spare - 1);
        } else if header.more == 0 && self.window > WINDOW_MIN {
            (self.window, *spare) = (self.window - 1, *spare + 1);
        }
        Ok(())
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn borrowed(&self) -> usize {
        self.window - WINDOW_MIN
    }

    pub fn may_send_data(&self) -> bool {
        self.ours >= 2
    }

    /// Whether to send a message that only returns credits. That costs a credit itself, so it is
    /// done only once the peer has used over half of its window, or the two would never stop.
    pub fn owes_credits(&self, paused: bool) -> bool {
        !paused && self.ours >= 1 && self.theirs < self.window / 2
    }

    /// Counts a message out. While we are `paused` the peer is topped up to one credit: not
    /// enough for data, but it can go on returning ours.
    pub fn send(&mut self, more: bool, paused: bool) -> Header {
        self.ours -= 1;
        let credits = if paused { 1 } else { self.window }.saturating_sub(self.theirs);
        self.theirs += credits;
        Header { credits: credits as u8, more: more.into() }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    struct End {
        credits: Credits,
        spare: usize,
        backlog: usize,
        paused: bool,
        /// Messages on their way to this end.
        arriving: VecDeque<Header>,
    }

    /// Lets one end receive or send a message, and says whether it could.
    fn step(ends: &mut [End; 2], side: usize, receives: bool) -> bool {
        let end = &mut ends[side];
        if receives {
            let Some(header) = end.arriving.pop_front() else { return false };
            assert_eq!(end.credits.receive(header, &mut end.spare), Ok(()));
            return true;
        }
        if end.backlog > 0 && end.credits.may_send_data() {
            end.backlog -= 1;
        } else if !end.credits.owes_credits(end.paused) {
            return false;
        }
        let header = end.credits.send(end.backlog > 0, end.paused);
        let peer = &mut ends[1 - side];
        peer.arriving.push_back(header);
        assert!(peer.arriving.len() <= peer.credits.window, "a message found no buffer");
        true
    }

    fn run_until_quiet(ends: &mut [End; 2]) {
        let moves = [(0, true), (1, true), (0, false), (1, false)];
        let is_quiet = |_| !moves.iter().any(|&(side, receives)| step(ends, side, receives));
        assert!((0..100_000).any(is_quiet), "they return credits to each other for ever");
    }

    #[test]
    fn bursts_and_pauses_neither_overrun_nor_deadlock() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let spares = [random.usize(..40), random.usize(..40)];
            let mut ends = spares.map(|spare| End {
                credits: Credits::new(random.usize(WINDOW_MIN..=WINDOW_MAX)),
                spare,
                backlog: 0,
                paused: false,
                arriving: VecDeque::new(),
            });
            for _ in 0..2000 {
                let side = random.usize(..2);
                match random.u8(..50) {
                    0 => ends[side].backlog += random.usize(..40),
                    1 => ends[side].paused ^= true,
                    _ => _ = step(&mut ends, side, random.bool()),
                }
            }
            run_until_quiet(&mut ends);
            // An end that takes nothing in can still get everything out.
            ends[1].paused = false;
            run_until_quiet(&mut ends);
            assert_eq!(ends[0].backlog, 0, "seed {seed}");
            ends[0].paused = false;
            run_until_quiet(&mut ends);
            assert_eq!(ends[1].backlog, 0, "seed {seed}");
            assert_eq!(ends.map(|end| end.spare + end.credits.borrowed()), spares);
        }
    }

    #[test]
    fn a_message_without_a_credit_is_an_overrun() {
        let (mut credits, header) = (Credits::new(WINDOW_MAX), Header { credits: 0, more: 0 });
        (0..WINDOW_MIN).for_each(|_| credits.receive(header, &mut 0).unwrap());
        assert_eq!(credits.receive(header, &mut 0), Err(Overrun));
    }
}
