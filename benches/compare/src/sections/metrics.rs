//! What scraping the metrics costs a shard.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use heirlock_harness::free_addresses;

use crate::Args;
use crate::drive::Load;
use crate::rounds::{interleave, measures};
use crate::server::{Server, System};

const SCRAPES_PER_SECOND: u32 = 10;
const SCRAPES_TIMED: u32 = 500;

pub fn run(args: &Args) -> Result<()> {
    let [address] = free_addresses(Ipv4Addr::LOCALHOST.into()).map(|it| it.to_string());
    let server = Server::start_with(System::Heirlock, &["--metrics-listen", &address])?;
    let rate = |is_scraped: bool| {
        let is_over = AtomicBool::new(!is_scraped);
        thread::scope(|scope| {
            let scraper = scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    scrape(&address)?;
                    thread::sleep(Duration::from_secs(1) / SCRAPES_PER_SECOND);
                }
                anyhow::Ok(())
            });
            server.during(|| {
                let outcome = server.drive(Load::closed((4, 64), args.time));
                is_over.store(true, Ordering::Relaxed);
                scraper.join().expect("it does not panic")?;
                Ok(outcome?.pairs_per_second)
            })
        })
    };
    // Finer than a machine's noise lets a ratio of rates be.
    let share = || {
        let before = server.shard_seconds()?;
        (0..SCRAPES_TIMED).try_for_each(|_| scrape(&address))?;
        let each = (server.shard_seconds()? - before) / f64::from(SCRAPES_TIMED);
        Ok(100.0 * each * f64::from(SCRAPES_PER_SECOND))
    };
    let figures =
        interleave(args.rounds, || Ok(vec![rate(false)?, rate(true)?, server.during(share)?]))?;
    measures([
        ("4×64, scraped ten times a second ÷ never", &figures[1].over(&figures[0])),
        ("% of the shard's time that those scrapes take", &figures[2]),
    ]);
    Ok(())
}

fn scrape(address: &str) -> Result<()> {
    let (mut stream, mut response) = (TcpStream::connect(address)?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut response)?;
    ensure!(response.contains("heirlock_grants_total"), "{response}");
    Ok(())
}
