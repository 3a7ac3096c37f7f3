//! What `run` does while the command runs: renew the lease, pass signals on, and stand in for the
//! guardian.

use std::os::fd::AsFd;
use std::time::Duration;

use heirlock::Event;
use heirlock::internals::model::Time;
use nix::sys::signal::Signal::{self, SIGCHLD, SIGCONT, SIGINT, SIGKILL};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use super::acquire::Acquired;
use super::channel::{Incoming, Order, Report};
use super::guardian::Guardian;
use super::say;
use super::session::Session;
use super::signals::{self, Received, Signals};
use super::tree::{Process, ROUND};

/// Two readings of one deadline differ by less, and two renewals by more.
const CLOCK_JITTER: Duration = Duration::from_millis(1);
/// The pause between rounds of killing grows to this, in case a process cannot be killed.
const ROUND_MAX: Duration = Duration::from_millis(250);

/// Either way, the command and its descendants are gone.
pub enum Ending {
    Finished { status: u8, by_ctrl_c: bool },
    Killed(Cause),
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Cause {
    #[error(
        "the lease was running out, because the server did not answer or `heirlock run` was \
         stopped; check the server, or choose a longer --lease"
    )]
    Expired,
    #[error("the session is lost; the server's log says why")]
    Lost,
    #[error("the process that guarded it (lease-guardian) has died")]
    Unguarded,
}

pub fn supervise(
    session: &mut Session,
    guardian: Guardian,
    signals: &Signals,
    &Acquired { ref locks, ref tokens, suspect }: &Acquired,
) -> anyhow::Result<Ending> {
    let kill_at = session.kill_at();
    let unrecovered = locks.iter().any(|it| it.grant.unrecovered || it.grant.suspect);
    let tokens = tokens.clone();
    guardian.channel.send(Order::Start { tokens, unrecovered, suspect, kill_at: kill_at.0 });
    let mut supervisor =
        Supervisor { guardian, signals, kill_at, asked_to_stop: None, saw_ctrl_c: false };
    let ending = supervisor.follow(session);
    if !matches!(ending, Ok(Ending::Finished { .. })) {
        supervisor.kill_all(session)?;
    }
    ending
}

struct Supervisor<'a> {
    guardian: Guardian,
    signals: &'a Signals,
    /// As the guardian was last told.
    kill_at: Time,
    asked_to_stop: Option<Signal>,
    saw_ctrl_c: bool,
}

impl Supervisor<'_> {
    /// Returns when the command has finished, or is to be killed.
    fn follow(&mut self, session: &mut Session) -> anyhow::Result<Ending> {
        loop {
            session.wait(Some(self.guardian.channel.as_fd()), self.kill_at)?;
            // Reports go first: a command that finished while `run` was stopped was not killed.
            if let Some(ending) = self.take_reports()? {
                return Ok(ending);
            }
            self.pass_signals()?;
            while let Some(event) = session.connection.next_event() {
                if let Event::Lost(_) = event {
                    return Ok(Ending::Killed(Cause::Lost));
                }
            }
            let kill_at = session.kill_at();
            if kill_at > self.kill_at + CLOCK_JITTER && kill_at > Time::now() {
                self.kill_at = kill_at;
                self.guardian.channel.send(Order::Renew { kill_at: kill_at.0 });
            }
            if Time::now() >= self.kill_at {
                return Ok(self.take_reports()?.unwrap_or(Ending::Killed(Cause::Expired)));
            }
        }
    }

    fn pass_signals(&mut self) -> anyhow::Result<()> {
        while let Some(Received { signal, from_terminal }) = self.signals.next()? {
            match signal {
                SIGCHLD => {
                    self.guardian.wake();
                    continue;
                }
                SIGINT => self.saw_ctrl_c |= from_terminal,
                SIGCONT => self.asked_to_stop = None,
                _ if signals::suspends(signal) => self.asked_to_stop = Some(signal),
                _ => {}
            }
            self.guardian.channel.send(Order::Pass { signal: signal as i32, from_terminal });
        }
        Ok(())
    }

    fn take_reports(&mut self) -> anyhow::Result<Option<Ending>> {
        loop {
            let report = match self.guardian.channel.receive() {
                Incoming::Message(report) => report,
                Incoming::Nothing => return Ok(None),
                Incoming::End => return Ok(Some(Ending::Killed(Cause::Unguarded))),
            };
            // The signal that explains the report may still be queued.
            self.pass_signals()?;
            match report {
                Report::Stopped { command, signal } => self.stop_too(command, signal)?,
                Report::Lingering { process } => say(format_args!(
                    "process {process} of the command cannot be killed; the lock is kept until it ends"
                )),
                Report::Finished { status, signal } => {
                    let by_ctrl_c = self.saw_ctrl_c && signal == Some(SIGINT as i32);
                    return Ok(Some(Ending::Finished { status, by_ctrl_c }));
                }
                Report::Expired => return Ok(Some(Ending::Killed(Cause::Expired))),
            }
        }
    }

    /// The shell learns of a suspended command only if `run` stops as well. A SIGSTOP is not job
    /// control, unless it is the command's answer to Ctrl-Z.
    fn stop_too(&mut self, command: i32, signal: i32) -> anyhow::Result<()> {
        let own = Signal::try_from(signal).ok().filter(|&signal| signals::suspends(signal));
        let command = Process::find(Pid::from_raw(command));
        if let Some(signal) = own.or(self.asked_to_stop.take())
            && command.is_some_and(|command| command.is_stopped)
        {
            let left = (self.kill_at - Time::now()).as_secs_f64();
            say(format_args!("suspended; resume within {left:.1}s, or the command is killed"));
            signals::take_effect(signal)?;
        }
        Ok(())
    }

    /// Does the guardian's work beside it, in case it is dead or stuck.
    fn kill_all(&self, session: &mut Session) -> anyhow::Result<()> {
        self.guardian.channel.hang_up();
        let mut pause = ROUND;
        loop {
            // Asked first: a look that overlaps its exit could miss the orphans as they move here.
            let is_guardian_gone = self.guardian.has_exited()?;
            let mut members = self.guardian.tree.members()?;
            members.retain(|member| member.id != self.guardian.id);
            if is_guardian_gone && members.is_empty() {
                return Ok(());
            }
            for member in members {
                member.signal(SIGKILL);
                let _ = waitpid(member.id, Some(WaitPidFlag::WNOHANG));
            }
            self.guardian.wake();
            // While the session lives, it keeps the lock from others until the last one is gone.
            let _ = session.wait(None, Time::now() + pause);
            while session.connection.next_event().is_some() || self.signals.next()?.is_some() {}
            pause = (pause + pause / 4).min(ROUND_MAX);
        }
    }
}
