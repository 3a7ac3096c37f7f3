//! What TLS costs Heirlock, and Heirlock with it against Redis with it.

use anyhow::Result;

use crate::Args;
use crate::dialect::Secrets;
use crate::drive::Load;
use crate::rounds::{heading, interleave, row};
use crate::server::{Server, System};

pub fn run(args: &Args) -> Result<()> {
    let _secrets = Secrets::make()?;
    let systems = [vec![System::HeirlockTls, System::Heirlock], args.peers(&[System::RedisTls])];
    let servers = systems.concat().into_iter().map(Server::start).collect::<Result<Vec<_>>>()?;
    let figures = interleave(args.rounds, || {
        let mut figures = Vec::new();
        for server in &servers {
            figures.push(server.measure(Load::closed((1, 1), args.time))?.microseconds(0.5));
        }
        for server in &servers {
            figures.push(server.measure(Load::closed((4, 64), args.time))?.pairs_per_second);
        }
        Ok(figures)
    })?;
    let columns = ["with TLS", "Heirlock", "÷ Heirlock without", "÷ Redis with TLS"];
    heading(&columns[..=servers.len()]);
    for (name, figures) in ["1×1 p50, µs", "4×64 pairs/s"].iter().zip(figures.chunks(servers.len()))
    {
        let ratios = figures[1..].iter().map(|other| figures[0].over(other));
        row(name, [figures[0].clone()].into_iter().chain(ratios));
    }
    Ok(())
}
