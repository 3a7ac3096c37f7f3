//! Starting the command, from the guardian.

use std::ffi::OsString;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid};

use super::{say, sys};

pub const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Holds the new process back from becoming the command. Dropping it ends the process instead.
pub struct Gate(PipeWriter);

impl Gate {
    pub fn open(mut self) {
        // If the process has died, its status says so.
        let _ = self.0.write_all(&[0]);
    }
}

pub fn command(words: &[OsString], tokens: &[u64], unrecovered: bool, suspect: bool) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("HEIRLOCK_TOKEN", tokens[0].to_string());
    command.env("HEIRLOCK_TOKENS", Vec::from_iter(tokens.iter().map(u64::to_string)).join(" "));
    command.env("HEIRLOCK_UNRECOVERED", if unrecovered { "1" } else { "0" });
    command.env("HEIRLOCK_SUSPECT", if suspect { "1" } else { "0" });
    command
}

pub fn behind_gate(mut command: Command, mask: SigSet) -> io::Result<(Pid, Gate)> {
    let (gate, opener) = io::pipe()?;
    if let ForkResult::Parent { child } = sys::fork()? {
        return Ok((child, Gate(opener)));
    }
    drop(opener);
    if pass(gate, mask).is_err() {
        process::exit(CANNOT_RUN.into());
    }
    let error = command.exec();
    let (status, remedy) = match error.kind() {
        ErrorKind::NotFound => (NOT_FOUND, "check its name and PATH"),
        _ => (CANNOT_RUN, "check that it is an executable file"),
    };
    say(format_args!("cannot run {:?}: {error}; {remedy}", command.get_program()));
    process::exit(status.into())
}

fn pass(mut gate: PipeReader, mask: SigSet) -> io::Result<()> {
    // For when `run` and the guardian die together. Had the guardian died already, the read fails.
    set_pdeathsig(Signal::SIGKILL)?;
    gate.read_exact(&mut [0])?;
    Ok(mask.thread_set_mask()?)
}
