//! The printing of an operator's answers.

use std::io::{self, BufWriter, Write};

use heirlock::internals::wire::operator::Query;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::operator::Operator;
use super::options::Shared;

/// Prints rows as the JSON that they are, or for people.
pub struct Printer {
    json: bool,
    out: BufWriter<io::StdoutLock<'static>>,
    rows: usize,
}

impl Printer {
    pub fn new(shared: &Shared) -> Self {
        Self { json: shared.json, out: BufWriter::new(io::stdout().lock()), rows: 0 }
    }

    /// `heading` goes above the first row that `describe` words.
    pub fn row<T: DeserializeOwned>(
        &mut self,
        json: &[u8],
        heading: &str,
        describe: impl FnOnce(T) -> String,
    ) -> anyhow::Result<()> {
        self.rows += 1;
        if self.json {
            self.out.write_all(json)?;
            return Ok(writeln!(self.out)?);
        }
        if self.rows == 1 && !heading.is_empty() {
            writeln!(self.out, "{heading}")?;
        }
        Ok(writeln!(self.out, "{}", describe(serde_json::from_slice(json)?))?)
    }

    /// The same for a row that the command has put together.
    pub fn value<T: Serialize>(
        &mut self,
        row: T,
        heading: &str,
        describe: impl FnOnce(T) -> String,
    ) -> anyhow::Result<()> {
        self.rows += 1;
        if self.rows == 1 && !heading.is_empty() && !self.json {
            writeln!(self.out, "{heading}")?;
        }
        let text = if self.json { serde_json::to_string(&row)? } else { describe(row) };
        Ok(writeln!(self.out, "{text}")?)
    }

    /// The same for the answer to one of many orders. A reader that has gone is an error here,
    /// since the rest are then not given.
    pub fn receipt<T: DeserializeOwned>(
        &mut self,
        json: &[u8],
        heading: &str,
        describe: impl FnOnce(T) -> String,
    ) -> anyhow::Result<()> {
        let printed = self.row(json, heading, describe);
        printed.map_err(|error| anyhow::anyhow!("stopped part of the way: cannot print: {error}"))
    }

    /// Says `if_empty` to people if there was no row.
    pub fn finish(mut self, if_empty: &str) -> anyhow::Result<()> {
        if self.rows == 0 && !self.json {
            writeln!(self.out, "{if_empty}")?;
        }
        Ok(self.out.flush()?)
    }
}

/// Asks the control thread one question and prints the answer.
pub fn print_answer<T: DeserializeOwned>(
    shared: &Shared,
    query: Query,
    [heading, if_empty]: [&str; 2],
    describe: impl Fn(T) -> String,
) -> anyhow::Result<()> {
    let mut printer = Printer::new(shared);
    Operator::connect(shared)?.ask(query, |json| printer.row(json, heading, &describe))?;
    printer.finish(if_empty)
}

pub fn milliseconds(count: u64) -> String {
    format!("{:.1}s", count as f64 / 1000.0)
}

/// A user's text must not be able to drive the terminal, or turn the rest of its line round.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let is_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || is_layout {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
