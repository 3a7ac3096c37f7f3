//! Servers that are given by name, under a private `/etc/hosts`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use heirlock::{Client, Config, Connection, Error, Event, Mode};
use heirlock_harness::{
    Binary, Hosts, LONG_LEASE, Listeners, Process, Server, Terminal, own_host, patience, wait_for,
    wait_until,
};
use rustix::process::Signal;
use serde_json::json;

fn start(hosts: &Hosts) -> Server {
    let mut server = Server::start_with(&Binary::built(), tcp_only(), "");
    hosts.set(&[("locks", server.listeners.tcp.ip())]);
    server.url = format!("locks:{}", server.listeners.tcp.port());
    server
}

fn tcp_only() -> Listeners {
    Listeners { rdma: None, unix: false, ..Listeners::fresh() }
}

fn move_away(server: &mut Server, hosts: &Hosts) {
    server.process.end_with(Signal::KILL);
    server.listeners.tcp.set_ip(own_host());
    server.restart("");
    hosts.set(&[("locks", server.listeners.tcp.ip())]);
}

fn config(servers: &str) -> Config {
    Config::new(servers).lease(LONG_LEASE).connect_timeout(patience())
}

fn threads() -> Vec<PathBuf> {
    fs::read_dir("/proc/self/task").unwrap().map(|it| it.unwrap().path()).collect()
}

/// The status of each thread that is looking a name up.
fn look_ups() -> Vec<String> {
    let all = threads().into_iter().filter_map(|it| fs::read_to_string(it.join("status")).ok());
    all.filter(|status| status.starts_with("Name:\theirlock-name")).collect()
}

fn next_event(connection: &mut Connection) -> Event {
    wait_for("an event", || {
        connection.poll(Some(Duration::ZERO)).unwrap();
        connection.next_event()
    })
}

#[test]
fn the_commands_follow_a_server_to_its_new_address() {
    let hosts = Hosts::empty();
    let mut server = start(&hosts);
    server.client = hosts.enter(Binary::built());
    let mut shell = server.shell("--node 1");
    let grant = shell.acquire("disk", "ex");
    let mut run = Process::spawn(&mut server.command("run job --lease 60s -- cat"));
    run.write("started\n");
    assert_eq!(run.next_line().unwrap(), "started");
    let mut top = Terminal::open(&server.command("top --interval 100ms"));
    top.expect(&server.listeners.url());

    move_away(&mut server, &hosts);
    shell.acquire("other", "ex");
    server.await_rows("locks disk", json!([{"holders": [{"token": grant["token"]}]}]));
    top.expect(&server.listeners.url());
    assert_eq!(run.finish().succeeds().stderr, "");
    server.await_rows("nodes", json!([{"node": 1, "state": "live"}]));
}

#[test]
fn a_client_and_a_connection_follow_it_with_their_locks() {
    Hosts::around_this_test(|hosts| {
        let mut server = start(&hosts);
        let client = Client::connect(config(&server.url)).unwrap();
        let guard = client.lock("disk", Mode::Exclusive).wait().unwrap();
        let mut connection = Connection::connect(config(&server.url)).unwrap();
        assert!(matches!(next_event(&mut connection), Event::Ready { .. }));

        move_away(&mut server, &hosts);
        connection.acquire("other".into(), Mode::Exclusive).unwrap();
        assert!(matches!(next_event(&mut connection), Event::Granted { .. }));
        server.await_rows("locks disk", json!([{"holders": [{"node": client.node()}]}]));
        assert!(guard.is_valid());
        wait_until("the look-ups to end", || look_ups().is_empty());
    });
}

#[test]
fn a_session_lives_on_while_a_look_up_hangs() {
    Hosts::around_this_test(|hosts| {
        let mut server = start(&hosts);
        let client = Client::connect(config(&server.url)).unwrap();
        let guard = client.lock("disk", Mode::Exclusive).wait().unwrap();
        wait_until("the first look-up to end", || look_ups().is_empty());
        hosts.hang();
        for lock in ["first", "second"] {
            server.process.end_with(Signal::KILL);
            wait_until("a look-up", || !look_ups().is_empty());
            server.restart("");
            assert!(client.lock(lock, Mode::Exclusive).wait().unwrap().is_valid());
        }
        let [status] = &look_ups()[..] else { panic!("{:?}", look_ups()) };
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
        let mask = u64::from_str_radix(mask, 16).unwrap();
        for signal in [Signal::INT, Signal::TERM, Signal::CHILD, Signal::USR1] {
            assert!(mask >> (signal.as_raw() - 1) & 1 == 1, "{signal:?}");
        }
        assert!(guard.is_valid());
        drop(guard);
        client.close().wait().unwrap();
    });
}

#[test]
fn a_look_up_that_hangs_holds_up_no_caller_and_no_other_server() {
    Hosts::around_this_test(|hosts| {
        let server = start(&hosts);
        hosts.hang();
        let list = format!("{},{}", server.url, server.listeners.url());
        assert!(Connection::connect(config(&list)).unwrap().is_valid());
        assert!(Client::connect(config(&list)).unwrap().is_valid());

        let hasty = config(&server.url).connect_timeout(Duration::from_millis(10));
        let errors = [Connection::connect(hasty.clone()).err(), Client::connect(hasty).err()];
        for error in errors {
            assert!(error.unwrap().to_string().contains("the look-up has no answer"));
        }
        let endless = config(&server.url).connect_timeout(patience() * 10);
        let (joining, threads) = Client::builder(endless.clone()).start_with_threads();
        drop(joining);
        wait_until("the client to stop", || threads.iter().all(|it| it.is_finished()));
        let mut connection = Connection::start(endless).unwrap();
        connection.poll(Some(Duration::ZERO)).unwrap();
        assert!(connection.poll_timeout() > patience());
    });
}

#[test]
fn a_bad_list_fails_without_waiting_for_the_time_limit() {
    Hosts::around_this_test(|_| {
        let endless = |list| config(list).connect_timeout(patience() * 10);
        assert!(matches!(Connection::start(endless("a:1,b")), Err(Error::Config(_))));
        let unknown = endless("a:1,b:1");
        for error in [Connection::connect(unknown.clone()).err(), Client::connect(unknown).err()] {
            let Some(Error::Unreachable(cause)) = error else { panic!("{error:?}") };
            assert!(cause.contains(r#""b:1": failed to lookup address"#), "{cause}");
        }
    });
}

#[test]
fn a_connection_to_an_address_starts_no_thread() {
    Hosts::around_this_test(|hosts| {
        let mut server = start(&hosts);
        // A look-up's thread would stay, to be counted.
        hosts.hang();
        let list = format!("unix:///etc/no-socket,{}", server.listeners.url());
        let mut connection = Connection::connect(config(&list)).unwrap();
        assert!(matches!(next_event(&mut connection), Event::Ready { .. }));
        server.process.end_with(Signal::KILL);
        server.restart("");
        let before = threads();
        connection.acquire("disk".into(), Mode::Exclusive).unwrap();
        assert!(matches!(next_event(&mut connection), Event::Granted { .. }));
        assert!(threads().iter().all(|it| before.contains(it)) && look_ups().is_empty());
    });
}
