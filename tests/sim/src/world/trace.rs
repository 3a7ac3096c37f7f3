//! The story of a run, for people. Heartbeats, probes and surveys are left out.

use std::fmt::{Arguments, Write};

use heirlock::internals::model::{RESTORE_NODE, Time};
use heirlock::internals::record::Record;
use heirlock::internals::roster::mail::News;
use heirlock::internals::wire::{
    ControlReply, ControlRequest, Frame, Lowering, Message, Opcode, Ranged, Redirect, Rejection,
    Restatement, Route, ShardReply, ShardRequest, split_frame,
};
use heirlock::{Event, Grant, LockId, SessionId};

use super::{ClientId, Way};

/// Lines of text, or nothing at all, which is faster.
pub struct Trace(Option<String>);

impl Trace {
    pub fn new(on: bool) -> Self {
        Self(on.then(String::new))
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    pub fn text(&self) -> &str {
        self.0.as_deref().unwrap_or_default()
    }

    pub(super) fn add(&mut self, now: Time, line: Arguments<'_>) {
        if let Some(text) = &mut self.0 {
            writeln!(text, "{:>10.3} ms  {line}", now.0 as f64 / 1e6)
                .expect("a string takes it all");
        }
    }

    pub(super) fn add_frames(
        &mut self,
        now: Time,
        client: ClientId,
        route: Route,
        way: Way,
        mut bytes: &[u8],
    ) {
        while self.is_on()
            && let Some((frame, body)) = split_frame(&mut bytes)
        {
            let arrow = if way == Way::Up { "->" } else { "<-" };
            if let Some(text) = describe_frame(frame, body) {
                self.add(now, format_args!("  {client} {arrow} {route:?}: {text}"));
            }
        }
    }

    pub(super) fn add_news(&mut self, now: Time, shard: usize, news: &News) {
        if !matches!(news, News::Survey(..) | News::Sync(_) | News::Joined(_)) {
            self.add(now, format_args!("  Shard({shard}) hears {news:?}"));
        }
    }

    pub(super) fn add_record(&mut self, now: Time, record: &Record) {
        if self.is_on() {
            let live: Vec<_> =
                record.sessions.iter().map(|it| (it.node, it.session.get())).collect();
            let failed = &record.recoveries;
            let marks = record.marks.iter().flat_map(|page| page.iter());
            let marks =
                Vec::from_iter(marks.map(|(it, kind)| (it.from.get(), it.lock, it.range, kind)));
            self.add(now, format_args!("  recorded: live {live:?}, failed {failed:?}, {marks:?}"));
        }
    }
}

/// An event in a few words. It leaves out tokens and sessions, so that tests can spell it.
pub fn describe(event: &Event) -> String {
    let hold = |lock: &LockId, from: &Option<SessionId>| {
        format!("{lock}{}", words(&[(from.is_some(), "inherited")]))
    };
    match event {
        Event::Ready { .. } => "ready".into(),
        Event::Granted { grant, .. } => describe_grant(grant),
        Event::Refused { lock, reason, .. } => format!("refused {lock} {reason}"),
        Event::Queued { lock, .. } => format!("queued {lock}"),
        Event::Recall { lock, inherited_from, wanted, .. } => {
            format!("recall {} for {wanted}", hold(lock, inherited_from))
        }
        Event::Released { lock, .. } => format!("released {lock}"),
        Event::Downgraded { lock, .. } => format!("downgraded {lock}"),
        Event::NodeFailed { node, .. } => format!("node {node} failed"),
        Event::KnowledgeLost { node: RESTORE_NODE, .. } => "restored".into(),
        Event::KnowledgeLost { node, .. } => format!("knowledge of node {node} lost"),
        Event::Done { result: Ok(()), .. } => "done".into(),
        Event::GaveUp { result: Ok(()), .. } => "gave up".into(),
        Event::Done { result: Err(reason), .. } | Event::GaveUp { result: Err(reason), .. } => {
            format!("verdict refused {reason}")
        }
        Event::BackupSet { .. } => "backup set".into(),
        Event::Lost(heirlock::Error::Lost) => "lost".into(),
        Event::Lost(error) => format!("lost: {error}"),
        other => format!("{other:?}").to_lowercase(),
    }
}

fn describe_grant(grant: &Grant) -> String {
    let flags = words(&[
        (grant.inherited_from.is_some(), "inherited"),
        (grant.unrecovered, "unrecovered"),
        (grant.unverified, "unverified"),
        (grant.suspect, "suspect"),
    ]);
    let value = grant.value.map(|value| format!(" value {}", value[0])).unwrap_or_default();
    let range = if grant.range.is_whole() { String::new() } else { format!(" {}", grant.range) };
    format!("granted {}{range} {}{flags}{value}", grant.lock, grant.mode)
}

fn words(flags: &[(bool, &str)]) -> String {
    flags.iter().filter(|(set, _)| *set).flat_map(|&(_, word)| [" ", word]).collect()
}

fn describe_frame(frame: &Frame, body: &[u8]) -> Option<String> {
    if frame.is_ranged() {
        let request = Ranged::<ShardRequest>::decode(frame, body).map(|it| format!("{it:?}"));
        let reply = || Ranged::<ShardReply>::decode(frame, body).map(|it| format!("{it:?}"));
        return Some(request.or_else(|_| reply()).unwrap_or_else(|_| "a change to a range".into()));
    }
    let opcode = frame.opcode().expect("both ends are this version");
    if matches!(
        opcode,
        Opcode::Heartbeat
            | Opcode::Renewed
            | Opcode::NotRenewed
            | Opcode::Ping
            | Opcode::Pong
            | Opcode::Recorded
    ) {
        return None;
    }
    let request = ShardRequest::decode(frame, body).map(|request| match request {
        ShardRequest::Acquire(lock, ask) => {
            format!("acquire {lock} {}{}", ask.mode, words(&[(ask.nowait, "nowait")]))
        }
        ShardRequest::Lower(Lowering { lock, token, keep, settled, .. }) => {
            let verb = keep.map_or("release".into(), |mode| format!("downgrade to {mode}"));
            format!("{verb} {lock} token {token}{}", words(&[(settled, "settled")]))
        }
        ShardRequest::Claim { lock, from, .. } => format!("claim {lock} from {from}"),
        ShardRequest::Restate(Restatement { lock, mode, token, inherited_from, ask, .. }) => {
            let from = inherited_from.map(|from| format!(" from {from}")).unwrap_or_default();
            let ask = ask.map(|ask| format!(" asking {}", ask.mode)).unwrap_or_default();
            format!("restate {lock} {mode} token {token}{from}{ask}")
        }
        other => format!("{other:?}"),
    });
    let reply = ShardReply::decode(frame, body).map(|reply| match reply {
        ShardReply::Granted(grant) => format!("{} token {}", describe_grant(&grant), grant.token),
        other => format!("{other:?}"),
    });
    let described = request
        .or(reply)
        .or_else(|_| ControlRequest::decode(frame, body).map(|it| format!("{it:?}")))
        .or_else(|_| ControlReply::decode(frame, body).map(|it| format!("{it:?}")))
        .or_else(|_| Redirect::decode(frame, body).map(|it| it.to_string()))
        .or_else(|_| Rejection::decode(frame, body).map(|it| format!("rejected: {}", it.fault)));
    Some(described.unwrap_or_else(|_| format!("{opcode:?}")))
}
