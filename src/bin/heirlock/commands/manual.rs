//! `heirlock manual`: the page heirlock(1), made from the commands' help.

use std::io::{self, Write};

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::Cli;

const DESCRIPTION: &str = "heirlock is the lock server and its tools. A LOCK is a decimal or 0x \
    number, a pair A:B of 64-bit numbers, or any other text, which is a name and is hashed. A \
    DURATION reads as 500ms, 8s or 2m. Errors and logs go to standard error.";

const EXIT_STATUS: &str = "0 for success, 1 for a failure, 2 for bad usage. heirlock run exits \
    with its command's status, or 75 if the lock was not got.";

pub fn run() -> anyhow::Result<()> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let man = Man::new(root.clone());
    let mut page = Roff::new();
    let source = concat!("heirlock ", env!("CARGO_PKG_VERSION"));
    // With no date, so that a build is reproducible.
    page.control("TH", ["HEIRLOCK", "1", "\"\"", source]).control("nh", []).control("ad", ["l"]);
    let mut page = page.render();
    page += &section(&man, Man::render_name_section)?;
    page += &Roff::new().control("SH", ["SYNOPSIS"]).text([bold(usage(&root))]).to_roff();
    page += &Roff::new().control("SH", ["DESCRIPTION"]).text([roman(DESCRIPTION)]).to_roff();
    page += &section(&man, Man::render_options_section)?;
    page += ".SH COMMANDS\n";
    for command in root.get_subcommands() {
        describe(command, &mut page)?;
    }
    page += &Roff::new().control("SH", ["EXIT STATUS"]).text([roman(EXIT_STATUS)]).to_roff();
    // Not every roff reads UTF-8.
    Ok(io::stdout().write_all(page.replace('…', "...").as_bytes())?)
}

/// Adds a subsection for a command, and one for each command under it.
fn describe(command: &Command, page: &mut String) -> io::Result<()> {
    if command.is_hide_set() {
        return Ok(());
    }
    let about = command.get_long_about().or(command.get_about()).unwrap_or_default();
    let mut head = Roff::new();
    head.control("SS", command.get_bin_name()).text([bold(usage(command))]);
    head.control("PP", []).text([roman(format!("{}.", about.to_string().trim_end_matches('.')))]);
    *page += &head.to_roff();

    let own_options = command.clone().mut_args(|option| {
        let is_shared = option.is_global_set() || option.get_id() == "help";
        if is_shared { option.hide(true) } else { option }
    });
    let options = section(&Man::new(own_options), Man::render_options_section)?;
    // Its headings would end the section.
    page.extend(options.split_inclusive('\n').filter(|line| !line.starts_with(".SH")));

    if let Some(notes) = command.get_after_help() {
        let mut tail = Roff::new();
        tail.control("PP", []);
        for line in notes.to_string().lines() {
            tail.text([roman(line)]);
            if line.starts_with(' ') {
                tail.control("br", []);
            }
        }
        *page += &tail.to_roff();
    }
    command.get_subcommands().try_for_each(|command| describe(command, page))
}

fn usage(command: &Command) -> String {
    command.clone().render_usage().to_string().trim_start_matches("Usage: ").into()
}

/// One part of clap_mangen's page, without the preamble that it repeats in each.
fn section(man: &Man, render: fn(&Man, &mut dyn Write) -> io::Result<()>) -> io::Result<String> {
    let mut bytes = Vec::new();
    render(man, &mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).replace(&Roff::new().render(), ""))
}
