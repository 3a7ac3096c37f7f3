//! One run from start to verdict, inside the sandbox.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, bail};
use fastrand::Rng;
use heirlock_soak::wait::Waiter;

use crate::cache;
use crate::check::check;
use crate::client::CONTENDED;
use crate::cluster::Cluster;
use crate::fault::Fault;
use crate::history::{self, Episode, Event, now};

/// One mistake of a server's tends to cause thousands.
const VIOLATIONS_SHOWN: usize = 10;

pub fn run(seed: u64, faults: usize, program: &Path) -> anyhow::Result<()> {
    let (began, waiter, mut rng) = (Instant::now(), Waiter::default(), Rng::with_seed(seed));
    let mut cluster = Cluster::start(program, &mut rng, &waiter).context("starting")?;
    let mut episodes = Vec::new();
    let outcome = inflict_all(&mut cluster, Fault::draw(rng), faults, &mut episodes, &waiter);

    // Also when a fault went wrong: the histories may say why.
    let histories = cluster.load.finish()?;
    let file = File::create("faults.history")?;
    episodes.iter().try_for_each(|episode| history::append(&file, episode))?;
    let violations = check(&histories, &episodes, CONTENDED);
    violations.iter().take(VIOLATIONS_SHOWN).for_each(|violation| eprintln!("{violation}"));
    outcome?;
    if !violations.is_empty() {
        bail!("the checker found {} violations", violations.len());
    }

    let count = |is: fn(&Event) -> bool| histories.iter().flatten().filter(|it| is(&it.1)).count();
    println!(
        "passed in {}s: {} grants, {} spells of jeopardy, {} sessions lost while cut off",
        began.elapsed().as_secs(),
        count(|event| matches!(event, Event::Granted { .. })),
        count(|event| matches!(event, Event::Jeopardy)),
        count(|event| matches!(event, Event::Lost { .. })),
    );
    Ok(())
}

fn inflict_all(
    cluster: &mut Cluster,
    faults: impl Iterator<Item = Fault>,
    count: usize,
    episodes: &mut Vec<Episode>,
    waiter: &Waiter,
) -> anyhow::Result<()> {
    let began = Instant::now();
    let mut term = cluster.await_health(waiter)?;
    // After the drawn faults comes the cache node's.
    for (number, fault) in (1..).zip(faults.take(count).map(Some).chain([None])) {
        let name = match &fault {
            Some(fault) => format!("fault {number}/{count}: {fault}"),
            None => format!("last: {}", cache::NAME),
        };
        println!("{:4}s, server-{} active, {name}", began.elapsed().as_secs(), term.server);
        episodes.push(Episode {
            name,
            struck: now(),
            cured: None,
            cut_off: fault.as_ref().map(|it| it.cut_off.clone()).unwrap_or_default(),
            no_quorum: fault.as_ref().is_some_and(Fault::breaks_quorum),
        });
        match fault {
            Some(fault) => fault.inflict(cluster, term, waiter)?,
            None => cache::inflict(cluster, waiter)?,
        }
        episodes.last_mut().expect("just pushed").cured = Some(now());
        term = cluster.await_health(waiter)?;
    }
    Ok(())
}
