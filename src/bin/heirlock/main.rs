//! The `heirlock` command.

mod commands;
mod load;
mod reference;
mod remedies;

fn main() -> std::process::ExitCode {
    commands::run()
}
