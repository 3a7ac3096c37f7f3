//! An agent that stops, or dies, and starts again.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};

use heirlock::internals::agent::{Call, EUNLOCK, PACKET_BYTES_MAX, Reply, SOCKET_FILE};
use heirlock_harness::{Agent, Process, Server, free_addresses, own_host, wait_until};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
use rustix::process::Signal;
use serde_json::json;

use crate::{Program, two_hosts};

#[test]
fn it_goes_on_with_its_session_locks_and_requests() {
    let (server, [mut agent, other]) = two_hosts();
    let (mut idle, mut waiter, mut rival) =
        (Program::deaf_on(&agent), Program::on(&agent), Program::on(&other));
    idle.ok("lock 0 held ex wait").ok("fork");
    Program::on(&agent).ok("lock 0 orphan pr wait+persistent").ok("close");
    rival.ok("lock 0 awaited ex wait");
    waiter.ok("lock 0 awaited ex");
    rival.hears("blocks 0");
    let before = server.rows("locks dlm/s/held")[0]["holders"][0].clone();

    // Its own node, lease and server count for as long as its locks are in use.
    agent.flags = format!("--server {} --node 7 --lease 5s", free_addresses::<1>(own_host())[0]);
    for _ in 0..2 {
        agent.kill_and_restart();
        waiter.ok("lock 1 sign ex wait").ok("unlock 1 wait");
    }
    assert!(!rival.could_lock("held", "pr") && !rival.could_lock("orphan", "ex"));
    let same = json!({"session": before["session"], "token": before["token"]});
    server.await_rows("locks dlm/s/held", json!([{"holders": [same]}]));
    rival.ok("unlock 0 wait");
    waiter.hears("done 0 ok").ok("lock 1 orphan pr orphan");
    idle.ok("unlock 0 wait");
    assert!(rival.could_lock("held", "ex"));
}

#[test]
fn a_program_that_dies_unseen_by_any_agent_is_found_out() {
    let (_server, [mut agent, other]) = two_hosts();
    let [mut early, mut late] = [(); 2].map(|()| Program::deaf_on(&agent));
    early.ok("lock 0 early ex wait").ok("lock 1 kept ex wait+persistent");
    late.ok("lock 0 late ex wait");
    agent.process.end_with(Signal::KILL);
    early.kill();
    agent.restart();
    let mut rival = Program::on(&other);
    rival.ok("lock 0 early ex wait");
    assert!(!rival.could_lock("late", "ex") && !rival.could_lock("kept", "ex"));
    late.kill();
    rival.ok("lock 1 late ex wait");
}

#[test]
fn it_stops_only_once_no_lock_is_in_use_and_keeps_its_lockspaces() {
    let (server, [mut agent, other]) = two_hosts();
    let mut program = Program::deaf_on(&agent);
    program.ok("lock 0 r pr wait");
    agent.process.signal(Signal::TERM);
    agent.process.await_log("locks are in use", 1);
    assert!(!Program::on(&other).could_lock("r", "ex"));
    program.ok("lock 0 r nl wait+convert");
    agent.process.wait().succeeds();
    server.await_rows("nodes", json!([{"node": 2}]));

    program.send("lock 0 r ex wait+convert+noqueue");
    agent.restart();
    program.hears("ok");
    server.await_rows("locks dlm/s", json!([{"holder_count": 2}]));
}

#[test]
fn two_writers_never_overlap_or_lose_a_value_while_their_agents_are_killed() {
    let (_server, mut agents) = two_hosts();
    let programs = [0, 0, 1].map(|host| Program::deaf_on(&agents[host]));
    let (writers, rounds, last) = (&AtomicU32::new(0), &AtomicU32::new(0), u32::MAX / 2);
    let written = &AtomicU32::new(0);
    std::thread::scope(|scope| {
        for mut program in programs {
            scope.spawn(move || {
                let mut call = |line: &str| {
                    let lines = program.send(line);
                    let mut lines = std::iter::from_fn(|| lines.0.next_line());
                    lines.find(|line| !line.starts_with("blocks")).unwrap()
                };
                assert_eq!(call("lock 0 r nl wait"), "ok");
                while rounds.fetch_add(1, Ordering::SeqCst) < last {
                    let answer = call("lock 0 r ex wait+convert+valblk");
                    assert_eq!(writers.fetch_add(1, Ordering::SeqCst), 0);
                    let value = written.fetch_add(1, Ordering::SeqCst);
                    assert!(
                        answer == format!("ok {value}") || answer == "ok invalid",
                        "{answer}, not {value}"
                    );
                    writers.fetch_sub(1, Ordering::SeqCst);
                    let value = value + 1;
                    assert_eq!(
                        call(&format!("lock 0 r nl wait+convert+valblk {value}")),
                        format!("ok {value}")
                    );
                }
            });
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..40 {
            let goal = written.load(Ordering::SeqCst) + random.u32(1..20);
            wait_until("more rounds", || written.load(Ordering::SeqCst) >= goal);
            agents[random.usize(..2)].kill_and_restart();
        }
        rounds.store(last, Ordering::SeqCst);
    });
}

/// The test plays the new agent, since a real one says something first only in a race.
#[test]
fn a_program_does_not_hang_up_on_an_agent_that_says_something_else_first() {
    let server = Server::start("");
    let mut agent = Agent::start(&server.url, 1, "");
    let mut program = Program::deaf_on(&agent);
    program.ok("lock 0 r ex wait");
    agent.process.end_with(Signal::KILL);
    let path = agent.directory.path().join(SOCKET_FILE);
    fs::remove_file(&path).unwrap();
    let listener = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::bind(&listener, &SocketAddrUnix::new(path).unwrap()).unwrap();
    net::listen(&listener, 1).unwrap();

    program.send("unlock 0 wait");
    let socket = net::accept(&listener).unwrap();
    let say = |packet: &[u8]| net::send(&socket, packet, SendFlags::NOSIGNAL).unwrap();
    let next_call = || {
        let mut packet = [0; PACKET_BYTES_MAX];
        let (length, _) = net::recv(&socket, &mut packet, RecvFlags::empty()).unwrap();
        Call::decode(&packet[..length])
    };
    assert!(matches!(next_call(), Some(Call::Open { .. })));
    say(&Reply::Blocks { id: 1 }.encode());
    say(b"\xffof a later release");
    say(&Reply::status(0, 0).encode());
    let Some(Call::OnLock { id, .. }) = next_call() else { panic!("it has hung up") };
    say(&Reply::status(id, EUNLOCK).encode());
    program.hears("ok");
}

#[test]
fn the_released_journal_is_read_but_not_after_the_host_has_restarted() {
    let server = Server::start("");
    let mut agent = Agent::start(&server.url, 1, "");
    agent.process.end_with(Signal::TERM).succeeds();
    let path = agent.directory.path().join("journal");
    let released = include_str!("../../../../tests/released/v3/agent-journal");
    let released = released.replace("tcp://127.0.0.1:17999", &server.url);
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let of_this_boot = released.replace("00000000-0000-0000-0000-000000000000", boot.trim());

    fs::write(&path, of_this_boot.replace("\"ex\"", "\"xx\"")).unwrap();
    Process::run(&mut Agent::command(&agent.directory, &agent.flags)).fails(1, "damaged");
    fs::write(&path, of_this_boot + "{\"cluster\":").unwrap();
    agent.restart();
    // The server is another than the one that it was written with.
    agent.process.await_log("stop using them", 1);
    Program::start(&agent, "")
        .ok("open s")
        .ok("lock 0 orphan ex orphan")
        .ok("lock 1 held pr orphan");

    agent.process.end_with(Signal::KILL);
    fs::write(&path, released).unwrap();
    agent.restart();
    Program::start(&agent, "").send("open s").hears("ENOENT");
}

#[test]
fn a_cancel_that_is_repeated_does_not_undo_a_grant_that_went_unheard() {
    let (server, [mut agent, other]) = two_hosts();
    let (mut program, mut rival) = (Program::deaf_on(&agent), Program::on(&other));
    rival.ok("lock 0 r ex wait");
    program.ok("lock 0 r ex valblk");
    rival.hears("blocks 0").ok("unlock 0 wait");
    wait_until("the grant", || {
        fs::read_to_string(agent.directory.path().join("journal")).unwrap().contains("\"ex\"")
    });
    agent.kill_and_restart();
    program.send("unlock 0 cancel+wait").hears("done 0 ok invalid").hears("ok");
    server.await_rows("locks dlm/s/r", json!([{"holders": [{"node": 1, "mode": "ex"}]}]));
}
