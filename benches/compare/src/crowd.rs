//! A server of its own, with many sessions that hold or await the same locks.

use std::time::Instant;

use anyhow::{Result, ensure};
use heirlock::internals::wire::ShardReply;
use heirlock::{LockId, Mode, Token};

use crate::server::{Server, System};
use crate::session::{LEASE, Session, acquire, release};

/// Requests in flight while a session takes or releases its locks.
const WINDOW: usize = 4096;

pub fn numbered_lock(number: usize) -> LockId {
    LockId::pair(0x5eed, number as u64)
}

pub struct Crowd {
    /// It is dropped first, so that the sessions do not each wait for a stopped server.
    pub server: Server,
    pub members: Members,
}

pub struct Members {
    pub sessions: Vec<Session>,
    /// By session, and then by the number of the lock.
    tokens: Vec<Vec<Token>>,
    renewed_at: Instant,
}

impl Crowd {
    pub fn start(system: System, sessions: usize) -> Result<Self> {
        let members =
            Members { sessions: Vec::new(), tokens: Vec::new(), renewed_at: Instant::now() };
        let mut crowd = Self { server: Server::start(system)?, members };
        crowd.during(|server, members| {
            (0..sessions).try_for_each(|_| {
                members.sessions.push(Session::open(&server.socket)?);
                members.renew()
            })
        })?;
        Ok(crowd)
    }

    /// Each of `holders` sessions holds each of the first `locks` locks in PR.
    pub fn sharing(holders: usize, locks: usize) -> Result<Self> {
        let mut crowd = Self::start(System::Heirlock, holders)?;
        crowd.share(locks)?;
        Ok(crowd)
    }

    /// As [`Server::during`], with leases that will last.
    pub fn during<T>(
        &mut self,
        measure: impl FnOnce(&Server, &mut Members) -> Result<T>,
    ) -> Result<T> {
        self.server.during(|| {
            self.members.renew()?;
            measure(&self.server, &mut self.members)
        })
    }

    /// Every session takes the first `locks` locks in PR.
    pub fn share(&mut self, locks: usize) -> Result<()> {
        self.during(|_, members| {
            for index in 0..members.sessions.len() {
                let mut tokens = Vec::with_capacity(locks);
                for first in (0..locks).step_by(WINDOW) {
                    let session = &mut members.sessions[index];
                    let batch = (first..locks.min(first + WINDOW)).map(numbered_lock);
                    batch.clone().for_each(|lock| session.ask(acquire(lock, Mode::ProtectedRead)));
                    for lock in batch {
                        tokens.push(session.await_grant(lock, Mode::ProtectedRead)?);
                    }
                    members.renew()?;
                }
                members.tokens.push(tokens);
            }
            Ok(())
        })?;
        self.check()
    }

    /// Every session releases what it shares, and stays.
    pub fn release(&mut self) -> Result<()> {
        self.during(|_, members| {
            for (index, tokens) in std::mem::take(&mut members.tokens).into_iter().enumerate() {
                let holds: Vec<_> = (0..).map(numbered_lock).zip(tokens).collect();
                for batch in holds.chunks(WINDOW) {
                    let session = &mut members.sessions[index];
                    batch.iter().for_each(|&(lock, token)| session.ask(release(lock, token, true)));
                    for &(lock, token) in batch {
                        session.expect(ShardReply::Confirmed(lock, token))?;
                    }
                    members.renew()?;
                }
            }
            Ok(())
        })?;
        self.check()
    }

    /// The server says that it has the shared locks and no others, and that all hold the first.
    pub fn check(&mut self) -> Result<()> {
        self.during(|server, members| {
            let (status, locks) =
                (server.ask("status")?, members.tokens.first().map_or(0, Vec::len));
            ensure!(status["locks"] == locks, "{locks} locks should be held: {status}");
            if locks > 0 {
                let holders = &server.ask(&format!("locks {}", numbered_lock(0)))?["holder_count"];
                ensure!(*holders == members.sessions.len(), "a lock has {holders} holders");
            }
            Ok(())
        })
    }
}

impl Members {
    pub fn renew(&mut self) -> Result<()> {
        if self.renewed_at.elapsed() > LEASE / 3 {
            self.renewed_at = Instant::now();
            self.sessions.iter_mut().try_for_each(|it| it.control.renew_and_wait())?;
        }
        Ok(())
    }
}
