//! Two sessions pass one lock to and fro: request, recall, release, grant.

use anyhow::{Result, bail};
use heirlock::{Connection, Event, LockId, Mode, Release};

use super::keys::{KeySpace, Spread};
use super::meter::Meter;
use super::sessions::{Sessions, check_event, poll_now};
use crate::remedies::with_remedy;

/// Each hand-off counts as a pair, and its latency runs from the request to the grant.
pub fn run(sessions: &mut Sessions, meter: &mut Meter<'_>) -> Result<()> {
    let mut both = sessions.iter_mut();
    let (mut holder, mut rival) = both.next().zip(both.next()).expect("it takes two sessions");
    let keys = KeySpace::new(Spread::Uniform(1), 0.0);
    let lock = LockId::pair(fastrand::u64(..), 0);
    holder.acquire(lock, Mode::Exclusive)?;
    await_event(holder, |event| matches!(event, Event::Granted { .. }))?;
    while meter.goes_on() {
        let asked_at = meter.read_clock();
        rival.acquire(lock, Mode::Exclusive)?;
        rival.flush();
        await_event(holder, |event| matches!(event, Event::Recall { .. }))?;
        holder.release(lock, Release::new())?;
        holder.flush();
        let granted = await_event(rival, |event| matches!(event, Event::Granted { .. }))?;
        meter.read_clock();
        meter.answered(asked_at);
        meter.interval.pairs += 1;
        if !matches!(&granted, Event::Granted { grant, .. } if keys.is_right(grant, Mode::Exclusive))
        {
            meter.error(format_args!("a wrong grant, {granted:?}"));
        }
        std::mem::swap(&mut holder, &mut rival);
    }
    Ok(())
}

fn await_event(connection: &mut Connection, is_awaited: fn(&Event) -> bool) -> Result<Event> {
    loop {
        match connection.next_event() {
            Some(event) if is_awaited(&event) => return Ok(event),
            Some(Event::Refused { reason, .. }) => {
                bail!("a request was refused with {}", with_remedy(reason))
            }
            Some(event) => check_event(event, connection)?,
            None => poll_now(connection)?,
        }
    }
}
