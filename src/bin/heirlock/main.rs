//! The `heirlock` command.

mod agent;
mod commands;
mod load;
mod reference;
mod remedies;

fn main() -> std::process::ExitCode {
    commands::run()
}
