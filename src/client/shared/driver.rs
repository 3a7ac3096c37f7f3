//! The thread that owns the connection: it sends, receives, renews the lease and runs the timers.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::session::Session;
use super::state::{Command, State};
use crate::client::core::Machine;
use crate::client::{Connection, Error};
use crate::model::Time;
use crate::model::limits::DRIVER_SLICE;

pub fn run(session: &Session, connection: Connection) {
    // A waker is the application's code and may panic. Nobody must wait for a dead driver.
    let outcome = catch_unwind(AssertUnwindSafe(|| drive(session, connection)));
    let error = outcome.ok().and_then(Result::err).unwrap_or(Error::Lost);
    session.with(|state| state.end(error));
}

fn drive(session: &Session, mut connection: Connection) -> Result<(), Error> {
    loop {
        let ended = session.with(|state| {
            take_turn(state, &mut connection.machine)?;
            Ok::<_, Error>(state.has_ended())
        })?;
        connection.flush();
        if ended {
            return Ok(());
        }
        sleep(session, &mut connection)?;
        connection.poll(Some(Duration::ZERO))?;
    }
}

/// Moves one slice of work between the state and the connection's buffers.
fn take_turn(state: &mut State, machine: &mut Machine) -> Result<(), Error> {
    state.handle_turn(Time::now(), machine.valid_until());
    for _ in 0..2 * DRIVER_SLICE {
        // Commands go first, so that each event meets a connection that believes what the state
        // does: a grant never comes for a request that the state has cancelled.
        if let Some(command) = state.next_command() {
            carry_out(command, state, machine)?;
        } else if let Some(event) = machine.next_event() {
            state.handle_event(event);
        } else {
            break;
        }
    }
    Ok(())
}

fn carry_out(command: Command, state: &mut State, machine: &mut Machine) -> Result<(), Error> {
    let mut outcome = Ok(());
    match command {
        Command::Request(lock, from, it) => outcome = machine.request(lock, from, it, Time::now),
        // Where there is no request any more, its refusal is already among the events.
        Command::Cancel(lock, from) => _ = machine.cancel(lock, from),
        Command::Lower(lock, keep, how) => outcome = machine.lower(lock, keep, how),
        Command::Conclude(session, verdict) => outcome = machine.conclude(session, verdict),
        Command::SetBackup(backup) => outcome = machine.set_backup(backup),
        Command::Close => outcome = machine.close(),
        Command::Abandon => machine.abandon(),
    }
    match (outcome, command) {
        (Err(Error::Refused(reason)), Command::Request(lock, from, _)) => {
            state.handle_refused(lock, from, reason);
            Ok(())
        }
        // The event that says how the session ended is still to come.
        (Err(Error::Closed), _) => Ok(()),
        (outcome, _) => outcome,
    }
}

fn sleep(session: &Session, connection: &mut Connection) -> io::Result<()> {
    let now = Time::now();
    let latest = now + connection.poll_timeout();
    let timeout = session.with(|state| state.driver_sleeps(now, latest)) - now;
    if timeout.is_zero() {
        return Ok(());
    }
    session.doorbell.wait(connection, timeout)
}
