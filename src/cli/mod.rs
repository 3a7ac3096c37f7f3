//! The command line: one file per command.

mod options;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A lock server for storage clusters, where a failed node's backup goes first.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    shared: options::Shared,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {}

/// Runs the command that the arguments name. Exits with 0, 1 for a failure, or 2 for bad usage.
pub fn run() -> ExitCode {
    let Cli { shared, command } = Cli::parse();
    let outcome: anyhow::Result<()> = match command {};
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Whoever read our output has seen enough, as in `heirlock locks | head`.
    if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("heirlock: {error:#}");
    match error.downcast_ref() {
        Some(heirlock::Error::Config(_)) => ExitCode::from(2),
        _ => ExitCode::FAILURE,
    }
}
