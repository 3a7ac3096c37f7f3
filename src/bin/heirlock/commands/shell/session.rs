//! Turns commands into calls on the connection, and its events into reports.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use heirlock::{Connection, Error, Event, Mode, Refusal, Release, Request, SessionId};

use super::Doorbell;
use super::command::{Action, Command, Lock};
use super::input::{Input, Line};
use super::output::Output;
use super::pending::{Pending, Stage};
use super::report::Report;

/// How long a shell whose input has ended goes on without a lease.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// Lets heartbeats through a flood of lines that need no answer.
const LINES_PER_TURN_MAX: usize = 256;
/// The context of a request whose grant is to show the value block, valid or not.
const WANTS_VALUE: u64 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    Closing,
    Abandoning,
}

pub struct Session<'a> {
    connection: Connection,
    input: Input,
    output: &'a Output,
    pending: Pending,
    /// The next line, if it must wait. Those after it wait too, so commands keep their order.
    held_back: Option<Line>,
    phase: Phase,
    give_up_at: Option<Instant>,
    input_error: Option<io::Error>,
}

impl<'a> Session<'a> {
    pub fn new(connection: Connection, input: Input, output: &'a Output) -> Self {
        Self {
            connection,
            input,
            output,
            pending: Pending::default(),
            held_back: None,
            phase: Phase::Open,
            give_up_at: None,
            input_error: None,
        }
    }

    /// Returns when the session has ended.
    pub fn run(mut self, doorbell: &Doorbell) -> Result<()> {
        loop {
            self.connection.poll(Some(Duration::ZERO))?;
            while let Some(event) = self.connection.next_event() {
                match event {
                    Event::Closed => return self.closed(),
                    Event::Lost(error) => return self.lost(error),
                    event => self.handle_event(event),
                }
            }
            if (0..LINES_PER_TURN_MAX).all(|_| self.run_next_line()) {
                doorbell.ring();
            }
            self.connection.flush();
            let time_left = self.time_left();
            if time_left.is_zero() {
                return self.give_up();
            }
            let timeout = self.connection.poll_timeout().min(time_left);
            doorbell.wait(&self.connection, timeout)?;
        }
    }

    /// A session never stops looking for its server, but a finished script has to end.
    fn time_left(&mut self) -> Duration {
        let is_exiting = self.input.has_ended() || self.phase != Phase::Open;
        if self.connection.is_valid() || !is_exiting {
            self.give_up_at = None;
            return Duration::MAX;
        }
        let now = Instant::now();
        self.give_up_at.get_or_insert(now + EXIT_TIMEOUT).saturating_duration_since(now)
    }

    fn give_up(self) -> Result<()> {
        if self.phase == Phase::Abandoning {
            return self.lost(Error::Lost);
        }
        bail!(
            "cannot close the session: the server does not answer, and will count it as failed; \
             check that `heirlock serve` runs, then `heirlock recovery list`"
        )
    }

    fn closed(self) -> Result<()> {
        // These waited for claims, which the close has cancelled.
        for &session in &self.pending.verdicts {
            self.output.print(Report::VerdictRefused { session, reason: Refusal::Cancelled });
        }
        self.output.print(Report::Closed);
        self.input_error.map_or(Ok(()), Err).context("cannot read standard input")
    }

    fn lost(self, error: Error) -> Result<()> {
        self.output.print(Report::Lost);
        if self.phase == Phase::Abandoning {
            bail!("the session was abandoned");
        }
        let mixture = self.connection.core().mixture();
        Err(mixture.map_or_else(|| error.clone().into(), |it| anyhow!("{error}: {it}")))
    }

    /// Says whether there was a line that could run.
    fn run_next_line(&mut self) -> bool {
        let Some(line) = self.next_line() else { return false };
        if line.command.as_ref().is_ok_and(|command| !self.pending.admits(command)) {
            self.held_back = Some(line);
            return false;
        }
        if let Err(cause) = line.command.and_then(|command| self.execute(command, line.number)) {
            self.output.print(Report::Error { line: line.number, cause: &cause });
        }
        true
    }

    fn next_line(&mut self) -> Option<Line> {
        let close = Line { number: 0, command: Ok(Command::Close) };
        if self.phase != Phase::Open {
            return None;
        }
        if self.output.has_failed() {
            return Some(close);
        }
        if !self.output.has_room() {
            return None;
        }
        self.held_back.take().or_else(|| {
            let line = self.input.next_line()?;
            self.output.prompt();
            Some(line.map_err(|error| self.input_error = Some(error)).unwrap_or(close))
        })
    }

    fn execute(&mut self, command: Command, line: u64) -> Result<()> {
        match command {
            Command::Nothing => {}
            Command::Help => self.output.print(Report::Help),
            Command::OnLock(lock, action) => self.act_on(lock, action)?,
            Command::Done(session) => self.send_verdict(session, Connection::done)?,
            Command::GiveUp(session) => self.send_verdict(session, Connection::give_up)?,
            Command::Backup(backup) => {
                self.connection.set_backup(backup)?;
                self.pending.changing_backup = true;
            }
            Command::NameBackup(node, naming) => {
                self.connection.name_backup(node, naming)?;
                self.pending.changing_backup = true;
            }
            Command::Inspect(lock) => {
                self.connection.inspect(lock.id)?;
                self.pending.inquiry = Some((line, lock.name));
            }
            Command::Members => {
                self.connection.list_members()?;
                self.pending.inquiry = Some((line, String::new()));
            }
            Command::WatchMembers => {
                self.connection.watch_members()?;
                self.output.print(Report::Watching);
            }
            Command::WatchBackup => {
                self.connection.watch_backup()?;
                self.output.print(Report::Watching);
            }
            Command::Publish(bytes) => {
                self.connection.publish(&bytes)?;
                self.output.print(Report::Published);
            }
            Command::Abandon => {
                self.phase = Phase::Abandoning;
                self.connection.abandon();
            }
            Command::Close => {
                self.phase = Phase::Closing;
                self.connection.close()?;
            }
        }
        Ok(())
    }

    fn act_on(&mut self, lock: Lock, action: Action) -> Result<()> {
        match action {
            Action::Acquire { request, wants_value } => {
                let context = if wants_value { WANTS_VALUE } else { 0 };
                self.request(lock, None, request.context(context))
            }
            Action::Claim(session, mode) => self.request(lock, Some(session), mode.into()),
            Action::Downgrade(mode, how) => self.lower(lock, Some(mode), how),
            Action::Release(how) => self.lower(lock, None, how),
            Action::Cancel => self.cancel(lock),
        }
    }

    fn request(&mut self, lock: Lock, from: Option<SessionId>, request: Request) -> Result<()> {
        self.connection.name_lock(&lock.name);
        let sent = match from {
            None => self.connection.acquire(lock.id, request.tell_queued()),
            Some(session) => self.connection.claim(session, lock.id, request.tell_queued()),
        };
        match sent {
            Ok(()) => {
                self.pending.begin(lock, |state| _ = state.requests.insert(from, Stage::Sent))
            }
            Err(error) => self.decline(&lock, error)?,
        }
        Ok(())
    }

    fn lower(&mut self, lock: Lock, keep: Option<Mode>, how: Release) -> Result<()> {
        let holds = self.pending.state(lock.id).map(|state| &state.holds);
        let inherited_from = holds.and_then(|holds| holds.iter().find_map(|&from| from));
        let how = inherited_from.map_or(how, |session| how.inherited_from(session)).confirm(0);
        let sent = match keep {
            None => self.connection.release(lock.id, how),
            Some(mode) => self.connection.downgrade(lock.id, mode, how),
        };
        match sent {
            Ok(()) => self.pending.begin(lock, |state| state.lowering = true),
            Err(error) => self.decline(&lock, error)?,
        }
        Ok(())
    }

    fn cancel(&mut self, lock: Lock) -> Result<()> {
        let Lock { id, ref name } = lock;
        let waits = self.pending.state(id).is_some_and(|state| !state.requests.is_empty());
        ensure!(waits, "no request waits for lock {name}; to give a hold up, release it");
        self.pending.begin(lock, |state| {
            for (from, stage) in &mut state.requests {
                *stage = Stage::Withdrawn;
                match *from {
                    None => self.connection.cancel(id),
                    Some(session) => self.connection.cancel_claim(session, id),
                };
            }
        });
        Ok(())
    }

    fn send_verdict(
        &mut self,
        session: SessionId,
        verdict: fn(&mut Connection, SessionId) -> Result<(), Error>,
    ) -> Result<()> {
        ensure!(
            self.pending.verdicts.insert(session),
            "an earlier done or give-up for session {session} waits for its claims; cancel them"
        );
        Ok(verdict(&mut self.connection, session)?)
    }

    /// Words the library's objection with the lock's name, where it knows only the id.
    fn decline(&self, Lock { name, .. }: &Lock, error: Error) -> Result<()> {
        Err(match error {
            Error::Refused(reason) => {
                self.output.print(Report::Refused { lock: name, reason });
                return Ok(());
            }
            Error::NoHold(_) => {
                anyhow!("lock {name} is not held; wait for its grant, or cancel the request")
            }
            Error::RequestPending(_) => {
                anyhow!("a request for lock {name} is queued; wait for it, or cancel it")
            }
            error => error.into(),
        })
    }

    fn handle_event(&mut self, event: Event) {
        let report = match event {
            Event::Ready { node, session, .. } => {
                if let Some(mixture) = self.connection.core().mixture() {
                    eprintln!("heirlock: {mixture}");
                }
                Report::Ready { node, session }
            }
            Event::NodeFailed { node, session, naming, .. } => {
                Report::NodeFailed { node, session, naming }
            }
            Event::MemberJoined { ref member, .. } => Report::Member("joined", member),
            Event::MemberChanged { ref member, .. } => Report::Member("changed", member),
            Event::MemberLeft { ref member, .. } => Report::Member("left", member),
            Event::BackupAbsent { node, .. } => Report::BackupAbsent { node },
            Event::BackupPresent { node, .. } => Report::BackupPresent { node },
            Event::Members { .. } | Event::Inspected { .. } => return self.inquiry_answered(event),
            Event::KnowledgeLost { node, session, .. } => Report::KnowledgeLost { node, session },
            Event::Done { session, result, .. } => {
                self.verdict_answered(session, result.map(|()| Report::Done { session }))
            }
            Event::GaveUp { session, result, .. } => {
                self.verdict_answered(session, result.map(|()| Report::GaveUp { session }))
            }
            Event::BackupSet { backup, .. } => {
                self.pending.changing_backup = false;
                Report::BackupSet { backup }
            }
            Event::Jeopardy => Report::Jeopardy,
            Event::Resumed => Report::Resumed,
            event => return self.handle_lock_event(event),
        };
        self.output.print(report);
    }

    fn inquiry_answered(&mut self, event: Event) {
        let (line, lock) = self.pending.inquiry.take().expect("it has asked");
        match event {
            Event::Members { result: Ok(members), .. } => {
                self.output.print(Report::Members(&members))
            }
            Event::Inspected { result: Ok(state), .. } => {
                self.output.print(Report::Inspected { lock: &lock, state: &state });
            }
            Event::Members { result: Err(error), .. }
            | Event::Inspected { result: Err(error), .. } => {
                self.output.print(Report::Error { line, cause: &error.into() });
            }
            _ => unreachable!("{event:?} answers no inquiry"),
        }
    }

    fn verdict_answered(
        &mut self,
        session: SessionId,
        answer: Result<Report<'a>, Refusal>,
    ) -> Report<'a> {
        self.pending.verdicts.remove(&session);
        answer.unwrap_or_else(|reason| Report::VerdictRefused { session, reason })
    }

    fn handle_lock_event(&mut self, event: Event) {
        let Self { pending, output, .. } = self;
        match event {
            Event::Granted { grant, context, .. } => pending.update(grant.lock, |state| {
                state.requests.remove(&grant.inherited_from);
                state.holds.insert(grant.inherited_from);
                let wants_value = context == WANTS_VALUE;
                output.print(Report::Granted { lock: &state.name, grant, wants_value });
            }),
            Event::Refused { lock, inherited_from, reason, .. } => pending.update(lock, |state| {
                state.requests.remove(&inherited_from);
                output.print(Report::Refused { lock: &state.name, reason });
            }),
            Event::Queued { lock, inherited_from, .. } => pending.update(lock, |state| {
                // A reconnect repeats it, perhaps after a cancel.
                if let Some(stage @ Stage::Sent) = state.requests.get_mut(&inherited_from) {
                    *stage = Stage::Queued;
                    output.print(Report::Queued { lock: &state.name });
                }
            }),
            Event::Recall { lock, wanted, .. } => pending.update(lock, |state| {
                output.print(Report::Recall { lock: &state.name, wanted });
            }),
            Event::Released { lock, inherited_from, .. } => pending.update(lock, |state| {
                state.lowering = false;
                state.holds.remove(&inherited_from);
                output.print(Report::Released { lock: &state.name });
            }),
            Event::Downgraded { lock, .. } => pending.update(lock, |state| {
                state.lowering = false;
                output.print(Report::Downgraded { lock: &state.name });
            }),
            _ => {}
        }
    }
}
