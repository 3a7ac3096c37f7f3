//! Turns commands into calls on the connection, and its events into reports.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use heirlock::{
    ByteRange, Connection, Error, Event, Extent, Grant, Mode, Refusal, Release, Request, SessionId,
};

use super::Doorbell;
use super::command::{Action, Command, Lock};
use super::input::{Input, Line};
use super::output::Output;
use super::pending::{Asked, Pending, Stage};
use super::report::{Report, Subject};
use crate::commands::ranges::unrecovered_ranges;

/// How long a shell whose input has ended goes on without a lease.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// Lets heartbeats through a flood of lines that need no answer.
const LINES_PER_TURN_MAX: usize = 256;
/// In the context of a request whose grant is to show the value block, valid or not.
const WANTS_VALUE: u64 = 1;
/// In the context of a command whose answer is to show a range, even that of all bytes.
const NAMES_RANGE: u64 = 2;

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
        let context = if lock.range.is_some() { NAMES_RANGE } else { 0 };
        match action {
            Action::Acquire { request, wants_value } => {
                let context = context | if wants_value { WANTS_VALUE } else { 0 };
                self.request(lock, None, request.context(context))
            }
            Action::Claim(session, mode) => {
                self.request(lock, Some(session), Request::new(mode).context(context))
            }
            Action::Lower { keep, how, sets_value } => {
                let from = self.inherited_from(&lock);
                if sets_value {
                    self.check_value_can_be_set(&lock, from)?;
                }
                let how = from.map_or(how, |session| how.inherited_from(session));
                self.lower(lock, keep, how.confirm(context))
            }
            Action::Cancel => self.cancel(lock),
        }
    }

    fn request(&mut self, lock: Lock, from: Option<SessionId>, request: Request) -> Result<()> {
        self.connection.name_lock(&lock.name);
        let (bytes, asked) = (lock.bytes(), Asked { stage: Stage::Sent, range: lock.range });
        let request = request.range(bytes).tell_queued();
        let sent = match from {
            None => self.connection.acquire(lock.id, request),
            Some(session) => self.connection.claim(session, lock.id, request),
        };
        match sent {
            Ok(()) => self.pending.begin(lock, |it| _ = it.requests.insert((from, bytes), asked)),
            Err(error) => self.decline(&lock, error)?,
        }
        Ok(())
    }

    /// A session from which some of these bytes are inherited.
    fn inherited_from(&self, lock: &Lock) -> Option<SessionId> {
        self.pending.state(lock.id)?.holds.iter().flatten().copied().find(|&session| {
            let runs = self.connection.held_ranges(lock.id, Some(session));
            runs.iter().any(|(run, _)| run.overlaps(lock.bytes()))
        })
    }

    /// The library would drop the value. Scripts that know no ranges may rely on that.
    fn check_value_can_be_set(&self, lock: &Lock, from: Option<SessionId>) -> Result<()> {
        let runs = self.connection.held_ranges(lock.id, from);
        let written = runs.iter().filter(|(_, held)| held.mode.is_dirty());
        let writes_all = written.map(|(run, _)| run.len()).sum::<u64>() == ByteRange::WHOLE.len();
        let has_no_ranges = lock.range.is_none() && runs.iter().all(|(run, _)| run.is_whole());
        ensure!(
            writes_all || has_no_ranges,
            "only a pw or ex holder of all of lock {} can set its value; leave value= out",
            lock.name
        );
        Ok(())
    }

    fn lower(&mut self, lock: Lock, keep: Option<Mode>, how: Release) -> Result<()> {
        let how = how.range(lock.bytes());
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
        let (id, bytes) = (lock.id, lock.bytes());
        let mut requests = self.pending.state(id).into_iter().flat_map(|it| it.requests.keys());
        ensure!(
            requests.any(|(_, range)| range.overlaps(bytes)),
            "no request waits for lock {}; to give a hold up, release it",
            Subject { name: &lock.name, range: lock.range }
        );
        self.pending.begin(lock, |state| {
            for (&(from, range), asked) in &mut state.requests {
                if range.overlaps(bytes) {
                    asked.stage = Stage::Withdrawn;
                    self.connection.cancel_range(id, from, range);
                }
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
    fn decline(&self, lock: &Lock, error: Error) -> Result<()> {
        let name = Subject { name: &lock.name, range: lock.range };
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
        let Self { pending, output, connection, .. } = self;
        match event {
            Event::Granted { grant, context, range, extents, .. } => {
                pending.update(grant.lock, |state| {
                    state.requests.remove(&(grant.inherited_from, range));
                    state.holds.insert(grant.inherited_from);
                    print_grant(output, &state.name, grant, &extents, context);
                });
            }
            Event::Refused { lock, inherited_from, reason, context, range, .. } => {
                pending.update(lock, |state| {
                    state.requests.remove(&(inherited_from, range));
                    let lock = subject(&state.name, range, context);
                    output.print(Report::Refused { lock, reason });
                });
            }
            Event::Queued { lock, inherited_from, range, .. } => pending.update(lock, |state| {
                // A reconnect repeats it, perhaps after a cancel.
                if let Some(Asked { stage: stage @ Stage::Sent, range }) =
                    state.requests.get_mut(&(inherited_from, range))
                {
                    *stage = Stage::Queued;
                    let lock = Subject { name: &state.name, range: *range };
                    output.print(Report::Queued { lock });
                }
            }),
            Event::Recall { lock, wanted, range, .. } => pending.update(lock, |state| {
                output.print(Report::Recall { lock: subject(&state.name, range, 0), wanted });
            }),
            Event::Released { lock, inherited_from, context, range, .. } => {
                pending.update(lock, |state| {
                    state.lowering = false;
                    if connection.held_ranges(lock, inherited_from).is_empty() {
                        state.holds.remove(&inherited_from);
                    }
                    output.print(Report::Released { lock: subject(&state.name, range, context) });
                });
            }
            Event::Downgraded { lock, context, range, .. } => pending.update(lock, |state| {
                state.lowering = false;
                output.print(Report::Downgraded { lock: subject(&state.name, range, context) });
            }),
            _ => {}
        }
    }
}

fn subject(name: &str, range: ByteRange, context: u64) -> Subject<'_> {
    Subject::new(name, range, context & NAMES_RANGE != 0)
}

/// A claim gets an event for each run of bytes, since those between may be anybody's.
fn print_grant(output: &Output, name: &str, mut grant: Grant, extents: &[Extent], context: u64) {
    let wants_value = context & WANTS_VALUE != 0;
    if grant.inherited_from.is_none() || extents.is_empty() {
        let mut marked = unrecovered_ranges(&grant, extents);
        marked.retain(|&range| range != grant.range);
        let lock = subject(name, grant.range, context);
        return output.print(Report::Granted {
            lock,
            grant,
            unrecovered_ranges: &marked,
            wants_value,
        });
    }
    for &Extent { range, mode, unrecovered, .. } in extents {
        let lock = subject(name, range, context);
        output.print(match mode {
            Some(mode) => {
                (grant.mode, grant.unrecovered) = (mode, unrecovered);
                Report::Granted { lock, grant, unrecovered_ranges: &[], wants_value }
            }
            None => Report::Refused { lock, reason: Refusal::TooLate },
        });
    }
}
