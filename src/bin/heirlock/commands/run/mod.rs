//! `heirlock run`: a command under locks.
//!
//! There are three processes. `run` has the session. Its child, the guardian, is told how long the
//! lease lasts, and is the parent of the command. Each of the two kills the command's tree when
//! that time comes or the other dies. The command stays in `run`'s process group, so the terminal
//! and the shell's job control reach it directly.

mod acquire;
mod channel;
mod guardian;
mod holders;
mod launch;
mod locks;
mod session;
mod signals;
mod supervise;
mod sys;
mod tree;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::ValueHint;
use heirlock::{Backup, ByteRange, Error, Mode};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::Signal;

use super::options::{Shared, duration};
use super::ranges;
use acquire::{Acquired, Failure};
use guardian::Guardian;
use locks::Held;
use signals::Signals;
use supervise::Ending;

/// `EX_TEMPFAIL`
const NOT_GOT: u8 = 75;
/// Locks that one `run` names.
const LOCKS_MAX: usize = 256;

const HELP: &str = "\
The command gets HEIRLOCK_TOKEN, the fencing token, and HEIRLOCK_UNRECOVERED and
HEIRLOCK_SUSPECT, each 0 or 1.
Up to 256 locks are taken all or none, and two runs cannot deadlock. HEIRLOCK_TOKENS
has their tokens in the order named, and HEIRLOCK_TOKEN the first.
It is killed, with all of its descendants, before the lease can run out.
The exit status is the command's, 128 + N if signal N ended it, 126 if it cannot
be run, 127 if it is not found, or 75 if the lock was not got.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// A number, a pair A:B or a name
    #[arg(required_unless_present = "named_lock")]
    lock: Vec<String>,

    /// The same, for a name that may start with `-`. Repeat it for several
    #[arg(long = "lock", value_name = "LOCK", conflicts_with = "lock", allow_hyphen_values = true)]
    named_lock: Vec<String>,

    /// Hold only these bytes of each lock; without END, to the end
    #[arg(long, value_name = "START..END")]
    range: Option<ByteRange>,

    /// The mode to hold each in: nl, cr, cw, pr, pw or ex
    #[arg(long, default_value = "ex")]
    mode: Mode,

    /// Exit with 75 rather than wait for the lock
    #[arg(long, conflicts_with = "timeout")]
    nowait: bool,

    /// Exit with 75 if the lock is not got in this time; 0 is --nowait
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,

    /// How long the session outlives its last heartbeat: 50ms to 60s
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "3s")]
    lease: Duration,

    /// Clear the marks on what is held if the command exits with 0. You vouch that it repairs the data
    #[arg(long)]
    settle: bool,

    /// The program to run, and its arguments
    #[arg(last = true, required = true, value_hint = ValueHint::CommandName)]
    command: Vec<OsString>,
}

impl Args {
    /// Clap requires at least one.
    fn locks(&self) -> &[String] {
        if self.lock.is_empty() { &self.named_lock } else { &self.lock }
    }

    fn range(&self) -> ByteRange {
        self.range.unwrap_or(ByteRange::WHOLE)
    }

    /// The locks, for a message.
    fn subject(&self) -> String {
        match self.locks() {
            [lock] => format!("lock {lock:?}"),
            [first, second] => format!("locks {first:?} and {second:?}"),
            locks => format!("lock {:?} and {} more", locks[0], locks.len() - 1),
        }
    }

    fn is_nowait(&self) -> bool {
        self.nowait || self.timeout == Some(Duration::ZERO)
    }

    /// While the command runs. Only a writer's failure can leave anything half done.
    fn backup(&self) -> Backup {
        if self.mode.is_dirty() { Backup::None } else { Backup::WriteThrough }
    }
}

pub fn run(shared: &Shared, args: Args) -> anyhow::Result<ExitCode> {
    if args.settle && !args.mode.is_dirty() {
        let refusal = format!("--settle needs --mode pw or ex, not {}", args.mode);
        return Err(Error::Config(refusal).into());
    }
    if args.locks().len() > LOCKS_MAX {
        let refusal =
            format!("{} locks are named, and `run` takes {LOCKS_MAX}", args.locks().len());
        return Err(Error::Config(refusal + " at most").into());
    }
    args.locks().iter().for_each(|lock| warn_of_slips(lock));
    let config = shared.config()?.lease(args.lease).program(program(&args));
    let signals = Signals::intercept()?;
    // Before connecting, so that it shares no socket and no RDMA memory with the session.
    let guardian = Guardian::start(&args.command, signals.inherited_mask())
        .context("cannot start the process that guards the command")?;

    let (mut session, acquired) =
        match acquire::acquire(&config, shared.cluster.is_some(), &args, &signals) {
            Ok(held) => held,
            Err(Failure::Client(error @ Error::Config(_))) => return Err(error.into()),
            Err(Failure::Interrupted(signal)) => {
                drop(guardian);
                signals::take_effect(signal)?;
                return Ok(status_for(signal as i32).into());
            }
            Err(failure) => {
                say(format_args!("did not get {}: {failure}", args.subject()));
                return Ok(NOT_GOT.into());
            }
        };
    warn_of_marks(&args, &acquired);

    match supervise::supervise(&mut session, guardian, &signals, &acquired)? {
        Ending::Finished { status, by_ctrl_c } => {
            let settled = if args.settle && status == 0 { &acquired.locks[..] } else { &[] };
            if let Err(error) = session.release(settled, args.mode.is_dirty()) {
                let outcome = if args.mode.is_dirty() {
                    "check `heirlock marks list`"
                } else {
                    "it goes when the lease ends"
                };
                say(format_args!(
                    "the command has ended, but the release of {} is unconfirmed: {error}; {outcome}",
                    args.subject()
                ));
            }
            if by_ctrl_c {
                // A shell leaves its loop or script only if the child died of the signal.
                signals::take_effect(Signal::SIGINT)?;
            }
            Ok(status.into())
        }
        Ending::Killed(cause) => {
            let cause = match session.mixture() {
                _ if session.is_evicted() => Failure::Evicted.to_string(),
                Some(mixture) => mixture.into(),
                None => cause.to_string(),
            };
            session.abandon();
            say(format_args!("killed the command under {}: {cause}", args.subject()));
            Ok(status_for(Signal::SIGKILL as i32).into())
        }
    }
}

/// Scripts that rely on such a name keep working.
fn warn_of_slips(lock: &str) {
    if lock.is_empty() {
        say("warning: the lock's name is empty; is a variable unset?");
    } else if lock.trim() != lock {
        say(format_args!("warning: the lock {lock:?} is another than {:?}", lock.trim()));
    }
}

fn warn_of_marks(args: &Args, Acquired { locks, suspect, .. }: &Acquired) {
    for Held { name: lock, unrecovered, .. } in locks {
        let bytes = match unrecovered[..] {
            [] => continue,
            [ByteRange::WHOLE] => String::new(),
            _ => format!(" in bytes {}", ranges::list(unrecovered)),
        };
        let remedy = match args.settle {
            true => "the mark is cleared if the command succeeds",
            false => "repair it under --settle, or use `heirlock marks clear`",
        };
        say(format_args!(
            "warning: lock {lock:?} is unrecovered{bytes}: a writer failed, and its data may be \
             incomplete; {remedy}"
        ));
    }
    if *suspect {
        let verb = if args.locks().len() == 1 { "is" } else { "are" };
        say(format_args!(
            "warning: {} {verb} suspect: the server has lost track of a failed writer's \
             locks; see `heirlock recovery list`",
            args.subject()
        ));
    }
}

/// Waits until one of `sources` is readable, or the timeout has passed.
fn await_readable<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Option<Duration>,
) -> io::Result<()> {
    let mut sources: Vec<_> =
        sources.into_iter().map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
    loop {
        match ppoll(&mut sources, timeout.map(Into::into), None) {
            Err(Errno::EINTR) if timeout.is_none() => {}
            Ok(_) | Err(Errno::EINTR) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// What a shell reports for a process that this signal ended.
fn status_for(signal: i32) -> u8 {
    128 + signal as u8
}

fn say(message: impl Display) {
    // One write keeps the line whole beside the command's, and a closed pipe must not end `run`.
    let _ = io::stderr().write_all(format!("heirlock: {message}\n").as_bytes());
}

/// For its label. The arguments are left out, since they may be secret.
fn program(args: &Args) -> String {
    let command = std::path::Path::new(&args.command[0]);
    format!("heirlock run {}", command.file_name().unwrap_or_default().to_string_lossy())
}
