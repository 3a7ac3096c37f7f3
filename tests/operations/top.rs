//! `heirlock top`, and "why is my request stuck?".

use heirlock::{Client, Config, LockId, Mode};
use heirlock_harness::{LONG_LEASE, Server, Terminal, assert_fits, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use rustix::termios::LocalModes;
use serde_json::json;

const TAKE_SCREEN: &str = "\x1b[?1049h\x1b[?25l";
const GIVE_SCREEN_BACK: &str = "\x1b[?25h\x1b[?1049l";
const FIRST_ROW: &str = "\x1b[1;1H";

/// Returns once it has drawn its first line.
fn watch(server: &Server, interval: &str) -> Terminal {
    let mut terminal = Terminal::open(&server.command(&format!("top --interval {interval}")));
    terminal.expect(TAKE_SCREEN);
    terminal.expect(&server.url);
    assert!(!terminal.settings().local_modes.intersects(LocalModes::ECHO | LocalModes::ICANON));
    terminal
}

#[track_caller]
fn assert_leaves_cleanly(terminal: &mut Terminal) {
    terminal.expect(GIVE_SCREEN_BACK);
    assert!(terminal.wait().success());
    assert_eq!(format!("{:?}", terminal.settings()), format!("{:?}", terminal.first_settings));
}

#[test]
fn on_a_terminal_it_follows_the_server_and_outlasts_it() {
    let mut server = Server::start("");
    let mut terminal = watch(&server, "100ms");
    terminal.expect("0 sessions, 0 locks");
    // Any other key is ignored.
    terminal.press("x");
    let mut holder = server.shell("");
    holder.acquire("disk", "ex");
    terminal.expect("1 sessions, 1 locks");

    server.process.end_with(Signal::KILL);
    terminal.expect("Out of date");
    server.restart("");
    terminal.expect(&format!("{FIRST_ROW}\x1b[K{}", server.url));
    server.process.signal(Signal::STOP);
    assert_leaves_cleanly(terminal.press("q"));
}

#[test]
fn it_fits_a_resized_terminal_without_waiting_for_a_sample() {
    let server = Server::start("");
    let mut terminal = watch(&server, "1h");
    // The second frame is the last before the next sample.
    terminal.expect(FIRST_ROW);
    terminal.expect("REFUSED/S");
    terminal.expect("\x1b[24;1H");

    // Again and again, since nothing shows when it begins to listen.
    let last_row = "\x1b[40;1H";
    wait_until("a taller frame", || terminal.resize(30, 41).resize(30, 40).shows(last_row));
    let frame = terminal.expect(last_row);
    assert!(frame.contains("GRANTS/S") && !frame.contains("REFUSED/S"), "{frame:?}");
}

#[test]
fn each_way_of_quitting_gives_the_terminal_back() {
    let server = Server::start("");
    for keys in ["q", "Q", "\x1b", "\x03", "\x04"] {
        assert_leaves_cleanly(watch(&server, "1h").press(keys));
    }
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        let mut terminal = watch(&server, "1h");
        kill_process(Pid::from_child(&terminal.leader), signal).unwrap();
        assert_leaves_cleanly(&mut terminal);
    }
}

#[test]
fn a_stuck_request_is_explained() {
    let mut server = Server::start("--recovery-period 10m");
    let [mut primary, mut first, mut second] =
        ["--node 1 --backup 2", "--node 3", "--node 4"].map(|it| server.shell(it));
    primary.acquire("7", "ex");
    first.acquire("8", "ex");
    second.send("acquire 8 ex").send("acquire 7 pr");
    first.send("acquire 7 pr");
    server.fence(&mut primary);
    server.await_status(json!({"waiters": 3}));

    let sample = &server.rows("top --interval 100ms")[0];
    let contended =
        json!([{"waiter_count": 2, "blocked_by": primary.session}, {"holders": [{"node": 3}]}]);
    assert_fits(
        sample,
        json!({"contended": contended, "recoveries": [{"node": 1}], "shards": [{}, {}]}),
    );
    assert_eq!(sample["shards"][0]["rates"]["grants_per_sec"], 0.0);
    let says = |server: &Server, words, phrase| {
        let text = server.run(words).succeeds().lines.join("\n");
        assert!(text.contains(phrase), "{text}");
    };
    says(&server, "top --interval 100ms", "a recovery");
    says(&server, "locks 7", "node 1 failed, and node 2 goes first");
    says(&server, "locks 8", "recalled for ex");

    first.kill();
    server.process.end_with(Signal::KILL);
    server.restart("");
    server.await_waiters("8", &[4]);
    says(&server, "locks 8", "blocked  by the grace");
}

#[test]
fn top_and_status_show_each_shards_memory_against_its_limit() {
    let server = Server::start("--shards 2 --max-memory 2MiB --max-locks 1000000");
    let config = Config::new(&server.url).lease(LONG_LEASE);
    let client = Client::connect(config).unwrap();
    let asked = Vec::from_iter((0..2000).map(|id| client.lock(LockId::new(id), Mode::Exclusive)));
    let _held = Vec::from_iter(asked.into_iter().map(|it| it.wait().unwrap()));

    let usage = server.rows("status")[0]["usage"].clone();
    assert_fits(&usage, json!([{"shard": 0, "bytes_max": 1 << 20}, {"shard": 1}]));
    let status = server.run("status").succeeds().lines;
    let top = server.run("top --interval 100ms").succeeds().lines;
    let mut table = top.iter().skip_while(|line| !line.starts_with("SHARD"));
    let column = table.next().unwrap().find("MEMORY").unwrap();
    for (shard, row) in usage.as_array().unwrap().iter().enumerate() {
        let (locks, bytes) = (&row["locks"], row["bytes"].as_u64().unwrap());
        let (percent, kib) = ((100 * bytes) >> 20, bytes as f64 / 1024.0);
        let cell = &table.next().unwrap()[column..];
        assert!(percent > 0 && cell.starts_with(&format!("{percent}% ")), "{bytes}: {top:#?}");
        let line =
            format!("shard {shard:<10} {locks} of 500000 locks, {kib:.1}KiB of 1.0MiB memory");
        assert!(status.contains(&line), "{line}: {status:#?}");
    }
}
