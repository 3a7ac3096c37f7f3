//! What happened, from the demo's own steps and the logs of its processes.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde_json::{Value, json};

struct Entry {
    time: SystemTime,
    who: &'static str,
    what: String,
}

#[derive(Default)]
struct Entries {
    started: Option<SystemTime>,
    all: Vec<Entry>,
}

#[derive(Clone, Default)]
pub struct Timeline(Arc<Mutex<Entries>>);

impl Timeline {
    /// What came before is only setting up, and is shown only if this is never reached.
    pub fn start(&self) {
        self.entries().started = Some(SystemTime::now());
    }

    pub fn add(&self, who: &'static str, what: String) {
        self.entries().all.push(Entry { time: SystemTime::now(), who, what });
    }

    /// Takes a line of a process's standard error, at the time that the process gave it.
    pub fn add_log(&self, who: &'static str, line: &str) {
        let Ok(Value::Object(mut fields)) = serde_json::from_str(line) else {
            return self.add(who, line.escape_debug().to_string());
        };
        let text = |value: Value| value.as_str().map_or(value.to_string(), Into::into);
        let mut take = |name| fields.shift_remove(name).map(text).unwrap_or_default();
        let time =
            humantime::parse_rfc3339(&take("timestamp")).unwrap_or_else(|_| SystemTime::now());
        let message = take("message");
        let node = match take("node").parse::<u8>() {
            Ok(node @ 1..=3) => format!("node {}: ", char::from(b'A' + node - 1)),
            _ => String::new(),
        };
        let detail = ["cause", "reason"].map(take).into_iter().find(|it| !it.is_empty());
        let details = detail.map(|detail| format!(" ({detail})")).unwrap_or_default();
        self.entries().all.push(Entry { time, who, what: format!("{node}{message}{details}") });
    }

    pub fn has(&self, who: &str, start: &str) -> bool {
        self.entries().all.iter().any(|entry| entry.who == who && entry.what.starts_with(start))
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        self.each(|ms, who, what| writeln!(out, "{ms:>9.1} ms  {who:<6}  {what}"))
    }

    pub fn print_json(&self, claims: bool, out: &mut impl Write) -> io::Result<()> {
        self.each(|ms, who, what| {
            let step =
                json!({"event": "step", "claims": claims, "ms": ms, "who": who, "what": what});
            writeln!(out, "{step}")
        })
    }

    fn each(&self, mut show: impl FnMut(f64, &str, &str) -> io::Result<()>) -> io::Result<()> {
        let Entries { started, all } = &mut *self.entries();
        all.sort_by_key(|entry| entry.time);
        let Some(start) = started.or(all.first().map(|entry| entry.time)) else { return Ok(()) };
        let since =
            all.iter().filter_map(|entry| Some((entry.time.duration_since(start).ok()?, entry)));
        since.into_iter().try_for_each(|(time, entry)| {
            show(time.as_micros() as f64 / 1e3, entry.who, &entry.what)
        })
    }

    fn entries(&self) -> std::sync::MutexGuard<'_, Entries> {
        self.0.lock().expect("nothing panics while it has them")
    }
}
