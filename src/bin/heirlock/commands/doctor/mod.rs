//! `heirlock doctor`: what can be checked before it hurts.

mod cluster;
mod host;

use anyhow::ensure;
use serde::Serialize;

use super::operator::{Found, Operator, visit_servers};
use super::options::Shared;
use super::printer::{Printer, escape_controls};

enum Verdict {
    Fine(String),
    /// What is wrong, and the remedy.
    Finding(String, String),
    /// Why it does not apply, or cannot be told.
    Skipped(String),
}

impl Verdict {
    fn finding(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Finding(detail.into(), remedy.into())
    }
}

#[derive(Serialize)]
struct Row {
    check: &'static str,
    /// `ok`, `finding` or `skipped`.
    state: &'static str,
    detail: String,
    remedy: Option<String>,
}

pub fn run(shared: &Shared) -> anyhow::Result<()> {
    let mut servers: Vec<_> = visit_servers(shared)?.collect();
    let mut verdicts =
        vec![("servers", cluster::servers(&servers)), ("one-cluster", cluster::is_one(&servers))];
    let standbys = Vec::from_iter(servers.iter().filter_map(|(address, found)| match found {
        Found::Standby(redirect) => Some((*address, redirect.clone())),
        _ => None,
    }));
    let uses_rdma = servers.iter().any(|(address, _)| address.is_rdma());
    let view =
        Operator::newest(&mut servers).map(|active| cluster::View::of(active, shared, standbys));
    for (check, judge) in cluster::CHECKS {
        let verdict = match &view {
            Some(Ok(view)) => judge(view),
            Some(Err(error)) => Verdict::finding(
                format!("{error:#}"),
                "see the active server's log, and run this again",
            ),
            None => Verdict::Skipped("no active server has answered".into()),
        };
        verdicts.push((check, verdict));
    }
    let load = view.and_then(Result::ok).map(|view| view.load()).unwrap_or_default();
    verdicts.extend([
        ("io-uring", host::io_uring()),
        ("locked-memory", host::locked_memory(load, uses_rdma)),
        ("descriptors", host::descriptors(load)),
    ]);

    let findings = verdicts.iter().filter(|it| matches!(it.1, Verdict::Finding(..))).count();
    let mut printer = Printer::new(shared);
    let printed = verdicts
        .into_iter()
        .try_for_each(|(check, verdict)| printer.value(row(check, verdict), "", describe));
    let printed = printed.and_then(|()| printer.finish(""));
    ensure!(findings == 0, "{findings} of the checks found something");
    printed
}

fn row(check: &'static str, verdict: Verdict) -> Row {
    match verdict {
        Verdict::Fine(detail) => Row { check, state: "ok", detail, remedy: None },
        Verdict::Finding(detail, remedy) => {
            Row { check, state: "finding", detail, remedy: Some(remedy) }
        }
        Verdict::Skipped(detail) => Row { check, state: "skipped", detail, remedy: None },
    }
}

fn describe(Row { check, state, detail, remedy }: Row) -> String {
    let state = if remedy.is_some() { "FINDING" } else { state };
    let mut text = format!("{state:<8} {check:<14} {}", escape_controls(&detail));
    text.extend(remedy.map(|remedy| format!("\n{:24}remedy: {remedy}", "")));
    text
}
