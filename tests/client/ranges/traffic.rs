//! How often writers need the server, by its own counters.

use std::iter::successors;

use heirlock::{Client, Party};

use crate::support::*;

const PIECE: u64 = 4096;
const PIECES: u64 = (1 << 30) / PIECE;
const WRITERS: u64 = 4;

fn write(client: &Client, piece: u64) {
    drop(client.lock(LOCK, EX).range(piece * PIECE..(piece + 1) * PIECE).wait().unwrap());
}

/// How many pieces in a row `client` has from this one on.
fn cached_from(client: &Client, piece: u64) -> u64 {
    let mut holders = client.inspect(LOCK).finish().unwrap().holders;
    holders.retain(|it| it.session == client.session());
    holders.sort_by_key(|it| it.range);
    let end = holders.iter().fold(piece * PIECE, |end, Party { range, .. }| {
        if range.start() <= end { end.max(range.end()) } else { end }
    });
    end / PIECE - piece
}

#[test]
fn a_lone_writer_asks_once() {
    let server = counting_server();
    let client = client(&server);
    let pieces = successors(Some(0), |piece| Some(piece + 1 + piece / 500));
    pieces.take_while(|&it| it < PIECES).chain([PIECES - 1]).for_each(|it| write(&client, it));
    assert_eq!(counter(&server, "requests_total"), 1);
}

#[test]
fn writers_in_their_own_quarters_ask_twenty_times_at_most() {
    const SHARE: u64 = PIECES / WRITERS;
    // Who starts matters, since the first takes the whole lock.
    for order in [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]] {
        let server = counting_server();
        let writers = order.map(|quarter| (client(&server), quarter * SHARE));
        let (mut done, mut grants, mut asked) = (0, 0, [0; WRITERS as usize]);
        while done < SHARE {
            for ((client, first), asked) in writers.iter().zip(&mut asked) {
                write(client, first + done);
                let total = counter(&server, "grants_total");
                *asked += total - std::mem::replace(&mut grants, total);
            }
            assert!(asked.iter().all(|it| (1..=20).contains(it)), "{order:?} at {done}: {asked:?}");
            done += 1;
            // They keep in step. One guard each stands in for the pieces that all have cached.
            let cached = writers.iter().map(|(client, first)| cached_from(client, first + done));
            let skipped = cached.fold(SHARE - done, u64::min);
            for (client, first) in writers.iter().filter(|_| skipped > 0) {
                let start = (first + done) * PIECE;
                drop(take_range(client, EX, start..start + skipped * PIECE));
            }
            done += skipped;
        }
    }
}

#[test]
fn strided_writers_stop_recalling_each_other() {
    let server = counting_server();
    let clients = [(); WRITERS as usize].map(|()| client(&server));
    let [settling, settled] = [0..200, 200..1600].map(|pieces| {
        pieces.for_each(|piece| write(&clients[(piece % WRITERS) as usize], piece));
        counter(&server, "recalls_total")
    });
    assert!(settling > 0 && settled - settling <= 1400 / 50, "{settling}, then {settled}");
}
