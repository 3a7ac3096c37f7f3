//! The `heirlock` command.

mod cli;
mod load;

fn main() -> std::process::ExitCode {
    cli::run()
}
