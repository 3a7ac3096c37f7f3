//! Throughput and memory on one lock with many ranges held, and what writers of a file ask for.

use anyhow::{Result, ensure};
use heirlock::Mode;
use heirlock::internals::wire::{Features, Message, Ranged, ShardReply};

use super::figure;
use crate::Args;
use crate::dialect::Ranges;
use crate::drive::{self, Load};
use crate::pipe::Pipe;
use crate::rounds::{Samples, heading, interleave, measures, row};
use crate::server::{Server, System};
use crate::session::{Control, Session, acquire};
use crate::writers::{self, Pace};

const FEW: u64 = 1000;
const MANY: u64 = 1_000_000;
/// Unanswered requests while the ranges are taken.
const WINDOW: usize = 4096;

/// A server where a session holds so many ranges of one lock.
struct Laden<const HELD: u64> {
    holder: Session,
    server: Server,
    bytes_a_range: f64,
}

impl<const HELD: u64> Laden<HELD> {
    /// `arrange` sets the order in which they are taken.
    fn start(arrange: fn(&mut [u64])) -> Result<Self> {
        let server = Server::start(System::Heirlock)?;
        let (control, shard) =
            server.during(|| Control::join_with(&server.socket, Features::RANGES))?;
        let mut holder = Session { control, pipe: Pipe::new(shard)? };
        let (idle, mut order) = (server.resident_bytes()?, Vec::from_iter(0..HELD));
        arrange(&mut order);
        server.during(|| order.chunks(WINDOW).try_for_each(|it| Self::take(&mut holder, it)))?;
        let bytes_a_range = (server.resident_bytes()? - idle) / HELD as f64;
        Ok(Self { holder, server, bytes_a_range })
    }

    fn take(holder: &mut Session, indices: &[u64]) -> Result<()> {
        let gaps = Ranges::<HELD>::GAPS;
        let ranges = || indices.iter().map(|&index| gaps.held(index));
        for range in ranges() {
            Ranged::new(range, acquire(gaps.lock, Mode::Exclusive)).encode(&mut holder.pipe.output);
        }
        for range in ranges() {
            let reply = holder.await_message::<Ranged<ShardReply>>()?;
            let is_granted = matches!(reply.message, ShardReply::Granted(_));
            ensure!(is_granted && reply.extent == range, "{reply:?} instead of a grant of {range}");
        }
        holder.control.renew_and_wait()
    }

    fn rate(&mut self, load: Load) -> Result<f64> {
        self.server.during(|| {
            // It fails if the ranges have gone with their session.
            self.holder.control.renew_and_wait()?;
            Ok(drive::run::<Ranges<HELD>>(&self.server.socket, load)?.pairs_per_second)
        })
    }
}

pub fn run(args: &Args) -> Result<()> {
    pairs(args)?;
    writers(args)
}

fn pairs(args: &Args) -> Result<()> {
    let in_order = Laden::<MANY>::start(|_| {})?.bytes_a_range;
    let mut many = Laden::<MANY>::start(fastrand::shuffle)?;
    let mut few = Laden::<FEW>::start(fastrand::shuffle)?;
    let (empty, load) = (Server::start(System::Heirlock)?, Load::closed((4, 64), args.time));
    let bench = |flags: &str| {
        let flags = format!("{flags} --duration {}us", args.time.as_micros());
        figure(&empty.bench(&flags)?, "/pairs_per_sec")
    };
    let rates = interleave(args.rounds, || {
        Ok(vec![
            empty.measure(load)?.pairs_per_second,
            few.rate(load)?,
            many.rate(load)?,
            bench("")?,
            bench(&format!("--workload ranges --held {FEW}"))?,
            bench(&format!("--workload ranges --held {MANY}"))?,
        ])
    })?;
    let drivers = || rates.chunks(3);
    heading(&["at 4×64", "the generator", "`Connection` (`heirlock bench`)"]);
    row("fresh whole locks, pairs/s", drivers().map(|it| &it[0]));
    row("ranges beside 1,000 held, pairs/s", drivers().map(|it| &it[1]));
    row("that ÷ fresh whole locks", drivers().map(|it| it[1].over(&it[0])));
    row("beside 1 M held ÷ beside 1,000", drivers().map(|it| it[2].over(&it[1])));
    heading(&["1 M ranges held", "bytes a range"]);
    row("taken in random order", [Samples(vec![many.bytes_a_range])]);
    row("taken in ascending order", [Samples(vec![in_order])]);
    Ok(())
}

fn writers(args: &Args) -> Result<()> {
    let server = Server::start(System::Heirlock)?;
    let figures = interleave(args.rounds, || {
        let strided = |pace, is_exact| writers::strided(&server, pace, is_exact, args.time);
        server.during(|| {
            Ok(vec![
                writers::most_requests(&server, 1)?,
                writers::most_requests(&server, 4)?,
                strided(Pace::Free, false)?,
                strided(Pace::Free, true)?,
                strided(Pace::InTurn, false)?,
                strided(Pace::InTurn, true)?,
            ])
        })
    })?;
    let [alone, quarters, free, free_exact, in_turn, in_turn_exact] = &figures[..] else {
        unreachable!()
    };
    heading(&["1 GiB in order, in 4 KiB pieces", "requests"]);
    row("one writer", [alone.counts()]);
    row("the most by any of four, each in its own quarter", [quarters.counts()]);
    measures([
        ("four strided writers with `exact()`, pieces/s", free_exact),
        ("by default ÷ with `exact()`", &free.over(free_exact)),
        ("the same if they take strict turns", &in_turn.over(in_turn_exact)),
    ]);
    Ok(())
}
