//! Three processes write overlapping regions of one file through write-back caches. One is killed,
//! and no acknowledged byte is lost. Run it with `cargo run --example regions`.
//!
//! Each writer mirrors to a backup over a pipe. The backups are threads of the first process.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::{fs::FileExt, process::ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, thread};

use heirlock::{Backup, ByteRange, Client, Config, Mode, NodeId, Notice, Token};
use rustix::process::{Signal, getpid, kill_process};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const LOCK: &str = "file";
const FILE_BYTES: usize = 100_000;
const REGION_BYTES_MAX: u64 = 1000;
const WRITES: u8 = 200;
const WRITERS: [NodeId; 3] = [1, 2, 3];
const VICTIM: NodeId = 2;

fn backup_of(writer: NodeId) -> NodeId {
    writer + 100
}

fn indices(range: ByteRange) -> Range<usize> {
    range.start() as usize..range.end() as usize
}

/// Storage. Tokens say nothing across bytes, so it keeps the highest that it has seen for each.
fn store(range: ByteRange, data: &[u8], token: Token) -> Result {
    let fences = File::options().read(true).write(true).open("fences")?;
    fences.lock()?;
    let mut seen = vec![[0; 8]; data.len()];
    fences.read_exact_at(seen.as_flattened_mut(), 8 * range.start())?;
    if seen.iter().any(|&it| u64::from_le_bytes(it) > token.get()) {
        return Err(format!("the write to {range} is fenced").into());
    }
    fences.write_all_at(&token.get().to_le_bytes().repeat(data.len()), 8 * range.start())?;
    // Real storage would sync both files.
    Ok(File::options().write(true).open("data")?.write_all_at(data, range.start())?)
}

/// Bytes that storage does not have yet: a writer's cache, or its backup's copy of that.
struct Dirty(Vec<Option<u8>>);

impl Dirty {
    fn new() -> Self {
        Self(vec![None; FILE_BYTES])
    }

    /// A change is a line of text: `10..20 7` fills those bytes with 7, `10..20 clean` drops them.
    fn apply(&mut self, change: &str) -> Result {
        let (range, value) = change.trim_end().split_once(' ').ok_or("not a change")?;
        let value = if value == "clean" { None } else { Some(value.parse()?) };
        self.0[indices(range.parse()?)].fill(value);
        Ok(())
    }

    fn runs(&self, within: ByteRange) -> Vec<ByteRange> {
        let (mut runs, mut start) = (Vec::new(), within.start());
        for run in self.0[indices(within)].chunk_by(|one, next| one.is_some() == next.is_some()) {
            let end = start + run.len() as u64;
            runs.extend(run[0].map(|_| ByteRange::new(start, end)));
            start = end;
        }
        runs
    }

    fn flush(&self, within: ByteRange, token: Token) -> Result {
        self.runs(within).into_iter().try_for_each(|run| {
            store(run, &Vec::from_iter(self.0[indices(run)].iter().flatten().copied()), token)
        })
    }

    /// Makes a change here and at the backup, and waits until the backup has it.
    fn mirror(&mut self, change: &str) -> Result {
        io::stdout().write_all(change.as_bytes())?;
        io::stdin().lines().next().ok_or("the backup is gone")??;
        self.apply(change)
    }
}

fn write(url: &str, node: NodeId) -> Result {
    // The short lease only keeps the example short.
    let lease = Duration::from_secs(if node == VICTIM { 1 } else { 10 });
    let config = Config::new(url).node(node).backup(Backup::Node(backup_of(node))).lease(lease);
    let cache = Arc::new(Mutex::new(Dirty::new()));
    let flushed = cache.clone();
    let client = Client::builder(config)
        .on_flush(move |flush| {
            let mut cache = flushed.lock().unwrap();
            cache.flush(flush.range, flush.token)?;
            // The copy goes before the lock does, or it might one day be flushed over newer data.
            cache.mirror(&format!("{} clean\n", flush.range))
        })
        .connect()?;

    let mut acknowledged = File::options().append(true).open("acknowledged")?;
    let mut random = fastrand::Rng::with_seed(node.into());
    for count in 1..=WRITES {
        let start = random.u64(..FILE_BYTES as u64 - REGION_BYTES_MAX);
        let region = start..start + random.u64(1..=REGION_BYTES_MAX);
        // This would be an error, had a dead writer's data for these bytes been lost.
        let guard = client.lock(LOCK, Mode::Exclusive).range(region).wait()?;
        let change = format!("{} {}\n", guard.range(), random.u8(1..));
        cache.lock().unwrap().mirror(&change)?;
        acknowledged.write_all(change.as_bytes())?;
        if node == VICTIM && count == WRITES / 2 {
            kill_process(getpid(), Signal::KILL)?;
        }
    }
    Ok(client.close().wait()?)
}

/// Starts a writer and is its backup. Says how many bytes it has had to rescue.
fn back_up(url: &str, node: NodeId) -> Result<u64> {
    let client = Client::connect(Config::new(url).node(backup_of(node)))?;
    let mut writer = Command::new(env::current_exe()?)
        .args(["write", url, &node.to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (mut copy, mut receipts) = (Dirty::new(), writer.stdin.take().unwrap());
    for change in BufReader::new(writer.stdout.take().unwrap()).lines() {
        copy.apply(&change?)?;
        // The writer may have died since.
        let _ = receipts.write_all(b"\n");
    }

    // The pipe has closed, so no more copies can come. Over a network a writer may only be paused:
    // there, refuse its copies from the notice on.
    let status = writer.wait()?;
    let rescued = match status.signal() {
        Some(libc::SIGKILL) => rescue(&client, &copy)?,
        _ if status.success() => 0,
        _ => return Err(format!("writer {node} has ended with {status}").into()),
    };
    client.close().wait()?;
    Ok(rescued)
}

fn rescue(client: &Client, copy: &Dirty) -> Result<u64> {
    let failed = loop {
        if let Notice::NodeFailed { session, .. } = client.next_notice().wait()? {
            break session;
        }
    };
    let runs = copy.runs(ByteRange::new(0, FILE_BYTES as u64));
    let claims = client.claim_ranges(failed, runs.into_iter().map(|run| (LOCK, run))).wait()?;
    let heirs = claims.into_iter().map(|(_, heir)| heir.map_err(heirlock::Error::Refused));
    let heirs = heirs.collect::<std::result::Result<Vec<_>, _>>()?;
    // From here on, the other writers wait only for the bytes that were claimed.
    client.done(failed).wait()?;
    let mut rescued = 0;
    for heir in heirs {
        for range in heir.ranges() {
            copy.flush(range, heir.token())?;
            rescued += range.len();
        }
        heir.release_settled().wait()?;
    }
    Ok(rescued)
}

fn main() -> Result {
    if let [_, role, url, node] = &Vec::from_iter(env::args())[..]
        && role == "write"
    {
        return write(url, node.parse()?);
    }
    let (server, directory) = (heirlock::server::Server::start_temporary()?, tempfile::tempdir()?);
    env::set_current_dir(&directory)?;
    fs::write("data", vec![0; FILE_BYTES])?;
    fs::write("fences", vec![0; 8 * FILE_BYTES])?;
    fs::write("acknowledged", "")?;

    let backups = WRITERS.map(|node| {
        let url = server.url();
        thread::spawn(move || back_up(&url, node))
    });
    let rescued = backups.into_iter().map(|it| it.join().unwrap()).sum::<Result<u64>>()?;
    assert!(rescued > 0, "the victim had nothing to lose");

    // Each write was noted under its guard, so the notes on any byte are in the right order.
    let mut expected = Dirty::new();
    fs::read_to_string("acknowledged")?.lines().try_for_each(|change| expected.apply(change))?;
    let data = fs::read("data")?;
    let wrong = (0..FILE_BYTES).find(|&at| data[at] != expected.0[at].unwrap_or(0));
    assert_eq!(wrong, None, "this byte is wrong");
    println!("writer {VICTIM} was killed with {rescued} dirty bytes, and every byte is right");
    Ok(())
}
