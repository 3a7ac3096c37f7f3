//! A Unix socket, against an echo on one and against TCP.

use anyhow::Result;

use crate::Args;
use crate::drive::Load;
use crate::rounds::{heading, interleave, row};
use crate::server::{Server, System};

pub fn run(args: &Args) -> Result<()> {
    let servers = [
        Server::start_on_unix_socket(System::Heirlock)?,
        Server::start_on_unix_socket(System::Floor)?,
        Server::start(System::Heirlock)?,
    ];
    let figures = interleave(args.rounds, || {
        let mut figures = Vec::new();
        for server in &servers {
            figures.push(server.measure(Load::closed((1, 1), args.time))?.microseconds(0.5));
        }
        for server in &servers {
            figures.push(server.measure(Load::closed((64, 1), args.time))?.pairs_per_second);
        }
        Ok(figures)
    })?;
    heading(&["on a Unix socket", "Heirlock", "÷ an echo on one", "÷ Heirlock on TCP"]);
    for (name, figures) in ["1×1 p50, µs", "64×1 pairs/s"].into_iter().zip(figures.chunks(3)) {
        let [unix, floor, tcp] = figures else { unreachable!() };
        row(name, [unix, &unix.over(floor), &unix.over(tcp)]);
    }
    Ok(())
}
