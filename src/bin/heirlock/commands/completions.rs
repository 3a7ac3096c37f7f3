use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;

#[derive(clap::Args)]
#[command(after_help = "For example: source <(heirlock completions bash)")]
pub struct Args {
    /// The shell that is to read the script
    shell: Shell,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "heirlock", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
