//! The `heirlock` command.

mod cache;
mod cli;
mod load;

fn main() -> std::process::ExitCode {
    cli::run()
}
