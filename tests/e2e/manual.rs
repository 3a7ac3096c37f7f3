//! `heirlock manual` and `heirlock completions` cover what `--help` does.

use std::process::Command;

use heirlock_harness::{Process, heirlock};

#[track_caller]
fn output(words: &str) -> String {
    Process::run(&mut heirlock(words)).succeeds().lines.join("\n")
}

/// The commands that the help of `parent` lists.
fn commands(parent: &str) -> Vec<String> {
    let help = output(&format!("{parent} --help"));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help").map(|name| format!("{parent} {name}")).collect()
}

#[test]
fn the_manual_is_one_page_with_every_command_and_flag() {
    let page = output("manual").replace("\\-", "-");
    assert_eq!(page.matches(".TH HEIRLOCK 1").count(), 1);
    assert_eq!(page.matches("\\fB--server\\fR").count(), 1);
    assert!(page.contains("HEIRLOCK_STATE_DIR"));
    let mut unchecked = commands("");
    assert!(unchecked.contains(&" run".into()));
    while let Some(command) = unchecked.pop() {
        let heading = format!(".SS \"heirlock{command}\"\n");
        let (_, rest) = page.split_once(&heading).unwrap_or_else(|| panic!("no {heading}"));
        let shown = [page.split(".SS").next().unwrap(), rest.split(".SS").next().unwrap()].concat();
        let help = output(&format!("{command} --help"));
        let first_words = help.lines().filter_map(|line| line.trim().split([' ', '[']).next());
        for flag in first_words.filter(|word| word.starts_with("--")) {
            assert!(shown.contains(flag), "{command} lacks {flag}");
        }
        unchecked.extend(commands(&command));
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let complete = |words: &str| {
        let script = r#"eval "$("$0" completions bash)"
            COMP_WORDS=(heirlock "$@") COMP_CWORD=$#
            _heirlock heirlock "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        let mut bash = Command::new("bash");
        bash.args(["-c", script, env!("CARGO_BIN_EXE_heirlock")]).args(words.split(' '));
        Process::run(&mut bash).succeeds().lines
    };
    assert_eq!(complete("recov"), ["recovery"]);
    assert_eq!(complete("run --now"), ["--nowait"]);
}

#[test]
fn other_shells_get_a_script_and_unknown_ones_the_list() {
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert!(output(&format!("completions {shell}")).contains("recovery-period"));
    }
    Process::run(&mut heirlock("completions csh")).fails(2, "bash");
}
