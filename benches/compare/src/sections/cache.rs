//! The reference cache node under fio, beside `qemu-nbd` on the same disk.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heirlock_harness::nbd::Nbd;
use heirlock_harness::{Binary, Process, command, free_addresses, own_host, under, wait_until};
use tempfile::TempDir;

use super::figure;
use crate::Args;
use crate::rounds::{heading, interleave, measures, row};
use crate::server::BINARY;

const CACHE_MIB: u64 = 64;
const WITHIN: u64 = CACHE_MIB / 4;
const BEYOND: u64 = 4 * CACHE_MIB;
/// Before each figure, and long enough to fill the cache.
const RAMP: Duration = Duration::from_secs(1);
/// Each figure takes so many times `--time`, to span the node's background flushes.
const TIMES: u32 = 4;

/// A name, the MiB that it ranges over, and what fio is to do.
const JOBS: [(&str, u64, &str); 8] = [
    (
        "4 KiB random writes at depth 1, four times the cache",
        BEYOND,
        "--rw=randwrite --bs=4k --iodepth=1",
    ),
    ("the same at depth 16", BEYOND, "--rw=randwrite --bs=4k --iodepth=16"),
    (
        "4 KiB random writes at depth 1, within the cache",
        WITHIN,
        "--rw=randwrite --bs=4k --iodepth=1",
    ),
    ("the same at depth 16", WITHIN, "--rw=randwrite --bs=4k --iodepth=16"),
    (
        "4 KiB random reads at depth 16, four times the cache",
        BEYOND,
        "--rw=randread --bs=4k --iodepth=16",
    ),
    (
        "4 KiB random writes at depth 16, a flush after each",
        BEYOND,
        "--rw=randwrite --bs=4k --iodepth=16 --fsync=1",
    ),
    ("1 MiB writes at depth 4, four times the cache", BEYOND, "--rw=write --bs=1M --iodepth=4"),
    ("1 MiB reads at depth 4, four times the cache", BEYOND, "--rw=read --bs=1M --iodepth=4"),
];

pub fn run(args: &Args) -> Result<()> {
    const TMPFS: i64 = 0x0102_1994;
    let disk = args.disk.display();
    ensure!(
        rustix::fs::statfs(&args.disk)?.f_type != TMPFS,
        "{disk} is in memory; name another --disk"
    );
    let directory = TempDir::new_in(&args.disk)?;
    let (ours, _cluster) = start_cluster(directory.path())?;
    let (theirs, _qemu) = start_qemu(directory.path())?;
    let figures = interleave(args.rounds, || {
        let mut figures = vec![sync_microseconds(directory.path())?];
        for (_, mebibytes, job) in JOBS {
            for address in [&ours, &theirs] {
                figures.push(fio(address, mebibytes, job, TIMES * args.time)?);
            }
        }
        Ok(figures)
    })?;
    heading(&["requests a second", "cache node", "qemu-nbd", "÷ qemu-nbd"]);
    for ((name, ..), figures) in JOBS.into_iter().zip(figures[1..].chunks(2)) {
        row(name, [&figures[0], &figures[1], &figures[0].over(&figures[1])]);
    }
    measures([("µs for the disk to write and sync 4 KiB", &figures[0])]);
    Ok(())
}

/// Every process may use both cores, since there are more of them than cores.
fn unpinned(command: &Command) -> Command {
    under(&["taskset", "--cpu-list", "0,1"], command)
}

/// With every block written, so that neither side reads holes or allocates.
fn make_volume(path: &Path) -> Result<()> {
    let (file, block) = (File::create(path)?, Vec::from_iter((0..4096).map(|_| fastrand::u8(..))));
    (0..BEYOND << 20).step_by(block.len()).try_for_each(|at| file.write_all_at(&block, at))?;
    Ok(file.sync_all()?)
}

/// Returns the address of a node that mirrors to another.
fn start_cluster(directory: &Path) -> Result<(String, Vec<Process>)> {
    make_volume(&directory.join("volume"))?;
    let [server, store, nbd, mirror, other_nbd, other_mirror] = free_addresses(own_host());
    let node = format!("cache-node --store {store} --cache-size {CACHE_MIB}MiB --backup auto");
    let lines = [
        format!("serve --listen {server} --state-dir state --shards 1 --spin 0s"),
        format!("store --listen {store} --file volume"),
        format!("{node} --node 2 --nbd-listen {other_nbd} --mirror-listen {other_mirror}"),
        format!("{node} --node 1 --nbd-listen {nbd} --mirror-listen {mirror}"),
    ];
    let processes = lines.map(|words| {
        let command =
            BINARY.get_or_init(Binary::built).command(&format!("--server {server} {words}"));
        Process::spawn(unpinned(&command).current_dir(directory))
    });
    processes[3].await_log("mirroring", 1);
    Ok((nbd.to_string(), processes.into()))
}

fn start_qemu(directory: &Path) -> Result<(String, Process)> {
    make_volume(&directory.join("image"))?;
    let [address] = free_addresses(own_host());
    let (host, port) = (address.ip(), address.port());
    let words =
        format!("--cache=writethrough --format=raw --persistent --bind={host} --port={port} image");
    let process = Process::spawn(unpinned(&command("qemu-nbd", &words)).current_dir(directory));
    wait_until("qemu-nbd to listen", || std::net::TcpStream::connect(address).is_ok());
    Ok((address.to_string(), process))
}

fn fio(address: &str, mebibytes: u64, job: &str, time: Duration) -> Result<f64> {
    let words = format!(
        "--name=job --ioengine=nbd --uri=nbd://{address} --size={mebibytes}M {job} --norandommap \
         --randrepeat=0 --time_based --ramp_time={}ms --runtime={}ms --output-format=json",
        RAMP.as_millis(),
        time.as_millis(),
    );
    let output = Process::run(&mut unpinned(&command("fio", &words))).succeeds().lines;
    let report: String = output.into_iter().skip_while(|line| !line.starts_with('{')).collect();
    let report = serde_json::from_str(&report)?;
    // So that what one system has left to flush does not fall on the other.
    ensure!(Nbd::connect(address)?.flush()?.is_ok(), "a flush has failed");
    Ok(figure(&report, "/jobs/0/read/iops")? + figure(&report, "/jobs/0/write/iops")?)
}

fn sync_microseconds(directory: &Path) -> Result<f64> {
    let file = File::options().write(true).open(directory.join("image"))?;
    let mut times = Vec::new();
    for block in 0..201 {
        let began = Instant::now();
        file.write_all_at(&[1; 4096], block << 20).and_then(|()| file.sync_data())?;
        times.push(began.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6)
}
