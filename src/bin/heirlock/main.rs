//! The `heirlock` command.

mod commands;
mod load;
mod reference;

fn main() -> std::process::ExitCode {
    commands::run()
}
