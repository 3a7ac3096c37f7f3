//! Starting and ending the generator's sessions.

use std::slice::IterMut;
use std::time::Duration;

use anyhow::{Result, ensure};
use heirlock::{Config, Connection, Event};

/// How long one session is waited for before the others get their heartbeats.
const TURN: Duration = Duration::from_millis(1);

/// Sessions that join and close together, so that none loses its lease waiting for the rest.
pub struct Sessions(Vec<Connection>);

impl Sessions {
    pub fn join(config: &Config, count: usize) -> Result<Self> {
        let connections = (0..count).map(|_| Connection::start(config.clone()));
        let mut sessions = Self(connections.collect::<Result<_, _>>()?);
        // Joining has a timeout of its own.
        sessions.await_all(|event| matches!(event, Event::Ready { .. }), |_| Ok(()))?;
        Ok(sessions)
    }

    /// Deals them out evenly.
    pub fn split(mut self, parts: usize) -> Vec<Self> {
        (1..=parts).rev().map(|left| Self(self.0.drain(..self.0.len() / left).collect())).collect()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter_mut(&mut self) -> IterMut<'_, Connection> {
        self.0.iter_mut()
    }

    pub fn close(mut self) -> Result<()> {
        self.iter_mut().try_for_each(Connection::close)?;
        self.await_all(|event| matches!(event, Event::Closed), check_lease)
    }

    fn await_all(
        &mut self,
        is_awaited: fn(&Event) -> bool,
        may_wait: fn(&Connection) -> Result<()>,
    ) -> Result<()> {
        let mut arrived = vec![false; self.0.len()];
        while let Some(straggler) = arrived.iter().position(|&it| !it) {
            may_wait(&self.0[straggler])?;
            for (index, connection) in self.0.iter_mut().enumerate() {
                connection.poll(Some(if index == straggler { TURN } else { Duration::ZERO }))?;
                while let Some(event) = connection.next_event() {
                    match event {
                        Event::Lost(error) => return Err(error.into()),
                        event => arrived[index] |= is_awaited(&event),
                    }
                }
            }
        }
        Ok(())
    }
}

/// After an error, frees the locks now and not a lease later, if the server can be reached.
impl Drop for Sessions {
    fn drop(&mut self) {
        for connection in &mut self.0 {
            connection.abandon();
            connection.flush();
        }
    }
}

#[inline]
pub fn poll_now(connection: &mut Connection) -> Result<()> {
    Ok(connection.poll(Some(Duration::ZERO))?)
}

/// For the events that answer nothing.
#[cold]
pub fn check_event(event: Event, connection: &Connection) -> Result<()> {
    match event {
        Event::Jeopardy => check_lease(connection),
        Event::Lost(error) => Err(error.into()),
        _ => Ok(()),
    }
}

/// A session would look for its server for ever; a measurement should not.
fn check_lease(connection: &Connection) -> Result<()> {
    ensure!(
        connection.is_valid(),
        "the server has not answered for a whole lease; check that it runs, or raise --lease"
    );
    Ok(())
}
