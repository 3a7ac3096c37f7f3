//! The cells, under loom.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use super::cells::{Cells, Loan};
use crate::client::sync::model;
use crate::model::{LockId, Mode, Token};

/// One cell, and two locks that take turns in it.
struct World {
    cells: Cells,
    /// What each lock protects. Loom fails two accesses of which neither happens before the other.
    writes: [Cell<u32>; 2],
}

/// What has become of a guard.
#[derive(PartialEq)]
enum Visit {
    TurnedAway,
    Left,
    LeftToTheCache,
}

impl World {
    fn new() -> Rc<Self> {
        Rc::new(Self { cells: Cells::new(1), writes: Default::default() })
    }

    fn names(lock: usize) -> (LockId, Token) {
        (LockId::pair(lock as u64 + 1, lock as u64 + 3), Token::new(lock as u64 + 7))
    }

    fn lend(&self, lock: usize) -> Loan {
        let (id, token) = Self::names(lock);
        self.cells.lend(id, token, Mode::ALL.into_iter().collect()).unwrap()
    }

    fn spawn_writer(self: &Rc<Self>, lock: usize) -> thread::JoinHandle<Visit> {
        let (world, (id, its_token)) = (self.clone(), Self::names(lock));
        thread::spawn(move || {
            let Some((seat, token)) = world.cells.enter(id, Mode::Exclusive) else {
                return Visit::TurnedAway;
            };
            assert_eq!(token, its_token);
            world.writes[lock].set(world.writes[lock].get() + 1);
            if world.cells.leave(seat) { Visit::Left } else { Visit::LeftToTheCache }
        })
    }

    /// Says how many guards it has found. With none it flushes, as a cache would.
    fn take_back(&self, lock: usize, loan: Loan) -> usize {
        let returned = self.cells.take_back(loan);
        let is_written = returned.guards > 0 || self.writes[lock].replace(0) > 0;
        assert_eq!(returned.written_under, is_written.then_some(Self::names(lock).1));
        returned.guards as usize
    }
}

fn left_to_the_cache(writer: thread::JoinHandle<Visit>) -> usize {
    usize::from(writer.join().unwrap() == Visit::LeftToTheCache)
}

#[test]
fn cells_keep_writers_apart_and_hand_each_to_the_cache_or_let_it_leave() {
    model(3, || {
        let world = World::new();
        let loan = world.lend(0);
        let writers = [0, 0].map(|lock| world.spawn_writer(lock));
        world.cells.take_used(&loan);
        let guards = world.take_back(0, loan);
        assert_eq!(guards, writers.map(left_to_the_cache).iter().sum());
    });
}

#[test]
fn cells_never_mix_up_one_lock_with_the_next() {
    for wanted in 0..2 {
        model(4, move || {
            let world = World::new();
            let loan = world.lend(0);
            let writer = world.spawn_writer(wanted);
            let guards = [world.take_back(0, loan), world.take_back(1, world.lend(1))];
            assert_eq!((guards[wanted], guards[1 - wanted]), (left_to_the_cache(writer), 0));
        });
    }
}
