//! Every command, flag and variable in the release's `--help`.

use heirlock_harness::{Binary, Process};

use crate::{released, today};

/// For flags that take a value. Each is tried with the first that the release accepts.
const SAMPLES: [&str; 5] = ["1", "1s", "127.0.0.1:1", "2@127.0.0.1:1", "ex"];

#[test]
fn all_that_the_release_offers_is_accepted() {
    assert!(!accepts(&today(), "serve --no-such-flag") && !accepts(&today(), "serve --io none"));
    let tried = check("");
    assert!(tried.contains(&"serve --io epoll".into()), "the help was misread: {tried:#?}");
    assert!(tried.contains(&"recovery close --json".into()), "the help was misread: {tried:#?}");
}

/// Checks a command and those under it, and gives the lines that it tried.
fn check(command: &str) -> Vec<String> {
    let (old_help, new_help) = (help(&released(), command), help(&today(), command));
    for variable in notes(&old_help, "env") {
        assert!(new_help.contains(variable), "`{command}` has lost {variable}");
    }

    let mut tried = Vec::new();
    for entry in flag_entries(&old_help) {
        for usage in usages(command, &entry) {
            let line = format!("{command} {usage}");
            assert!(accepts(&today(), &line), "`{line}` is no longer accepted");
            tried.push(line);
        }
    }

    let listed = old_help.lines().skip_while(|&it| it != "Commands:").skip(1);
    for name in listed.map_while(|it| it.split_whitespace().next()).filter(|&it| it != "help") {
        tried.extend(check(format!("{command} {name}").trim()));
    }
    tried
}

/// Each flag with its description, such as `-x, --flag <VALUE> What it does [env: X=]`.
fn flag_entries(help: &str) -> Vec<String> {
    let mut entries = Vec::<String>::new();
    for line in help.lines() {
        if line.starts_with("  -") || line.starts_with("      --") {
            entries.push(line.trim().into());
        } else if let Some(entry) = entries.last_mut() {
            *entry += line;
        }
    }
    entries
}

/// The flag under each of its names, with its default, each value listed, and a sample.
fn usages(command: &str, entry: &str) -> Vec<String> {
    let words = || entry.split([' ', ',']).filter(|it| !it.is_empty());
    let names = Vec::from_iter(words().take_while(|it| it.starts_with('-')));
    let mut values = vec![""];
    if words().nth(names.len()).is_some_and(|it| it.starts_with('<')) {
        let works = |it: &&str| accepts(&released(), &format!("{command} {} {it}", names[0]));
        // Some defaults are prose.
        let defaults = notes(entry, "default").filter(|it| !it.contains(' '));
        let listed = notes(entry, "possible values").flat_map(|it| it.split(", "));
        values = defaults.chain(listed).filter(works).collect();
        values.extend(SAMPLES.into_iter().find(works));
        assert!(!values.is_empty(), "SAMPLES has no value for {entry}");
    }
    let pair = |name| values.iter().map(move |value| format!("{name} {value}").trim().into());
    names.iter().flat_map(pair).collect()
}

/// The `text` of each `[label: text]`.
fn notes<'a>(help: &'a str, label: &'a str) -> impl Iterator<Item = &'a str> {
    let notes = help.split('[').filter_map(|it| it.split_once(']')?.0.split_once(": "));
    notes.filter(move |(found, _)| *found == label).map(|(_, text)| text)
}

fn help(binary: &Binary, command: &str) -> String {
    Process::run(binary.command(command).arg("--help")).succeeds().lines.join("\n")
}

/// The words are parsed before `--help` is, which then keeps the command from running.
fn accepts(binary: &Binary, line: &str) -> bool {
    Process::run(binary.command(line).arg("--help")).status.success()
}
