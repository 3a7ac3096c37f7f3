//! A server on a Unix socket, and its file. With `E2E_UNIX` the rest of the suite runs over one too.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use heirlock::{Client, Config, Connection, Error, Event, Mode, Release};
use heirlock_harness::{
    Binary, Keyring, LONG_LEASE, Listeners, Outcome, Process, Server, Shell, assert_fits, heirlock,
    token, under,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::json;
use tempfile::TempDir;

fn start(flags: &str) -> Server {
    Server::start_with(&Binary::built(), Listeners::with_unix(), flags)
}

fn socket_of(server: &Server) -> PathBuf {
    server.url.strip_prefix("unix://").unwrap().into()
}

fn serve(state_dir: &TempDir, path: &Path) -> Command {
    let mut command = heirlock("serve --listen 127.0.0.1:0 --shards 1 --state-dir");
    command.arg(state_dir.path()).arg("--unix-listen").arg(path);
    command
}

/// The URL that it announces, after that of TCP.
#[track_caller]
fn announced(server: &mut Process) -> String {
    server.listening_on();
    server.listening_on()
}

#[track_caller]
fn attempt(path: &Path) -> Outcome {
    Process::run(&mut serve(&TempDir::new().unwrap(), path))
}

fn status(url: &str) -> Command {
    let mut command = heirlock("status --json --server");
    command.arg(url);
    command
}

/// With no capability, so that permissions bind root too.
fn unprivileged(command: &Command) -> Command {
    under(&["unshare", "--user"], command)
}

#[test]
fn clients_on_a_socket_and_on_tcp_share_locks_on_either_loop() {
    for io in ["uring", "epoll"] {
        let directory = TempDir::new().unwrap();
        let mut command = serve(&directory, &directory.path().join("socket"));
        let mut server = Process::spawn(command.args(["--io", io]));
        let [mut far, mut near] = [(); 2].map(|()| {
            let url = server.listening_on();
            Shell::start(&mut heirlock(&format!("shell --json --lease 60s --server {url}")))
        });
        let first = near.acquire("disk", "ex");
        far.send("acquire disk pr");
        near.expect_recall("disk", "pr");
        near.release("disk");
        assert!(token(&far.expect(json!({"event": "granted"}))) > token(&first));
    }
}

#[test]
fn the_commands_take_a_socket() {
    let server = start("");
    let mut holder = server.shell("--node 1");
    holder.acquire("disk", "ex");
    server.await_status(json!({"locks": 1, "servers": [{"url": server.url, "role": "active"}]}));
    assert_fits(&server.rows("locks disk"), json!([{"holders": [{"node": 1}]}]));
    let mut top = Process::spawn(&mut server.command("top --json"));
    assert!(top.next_line().unwrap().contains(&server.url));
    assert_eq!(server.run("run other -- echo held").succeeds().lines, ["held"]);
    // Deep enough to fill the sockets' buffers.
    let bench = server.rows("bench --duration 100ms --lease 60s --connections 2 --depth 30000");
    assert_fits(&bench, json!([{"errors": 0}]));
    server.fence(&mut holder);
}

#[test]
fn the_library_serves_and_connects_on_a_socket() {
    use heirlock::server::{Server, ServerConfig};
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("é socket");
    let server = Server::start(ServerConfig::new().shards(2).unix_listen(&path)).unwrap();
    let config = Config::new(server.unix_url().unwrap()).lease(LONG_LEASE);
    assert!(Connection::connect(config.clone()).unwrap().is_valid());
    let client = Client::connect(config).unwrap();
    assert!(client.lock("disk", Mode::Exclusive).wait().unwrap().is_valid());
    client.close().wait().unwrap();
    drop(server);
    assert!(!path.exists());
    assert!(matches!(Connection::connect("unix://"), Err(Error::Config(_))));
}

#[test]
fn a_client_is_not_woken_when_the_server_reads() {
    let server = start("--shards 1");
    let mut connection = Connection::connect(Config::new(&server.url).lease(LONG_LEASE)).unwrap();
    connection.acquire("disk".into(), Mode::Exclusive).unwrap();
    while !matches!(connection.next_event(), Some(Event::Granted { .. })) {
        connection.poll(None).unwrap();
    }
    // It has no answer.
    connection.release("disk".into(), Release::new()).unwrap();
    connection.flush();
    server.await_status(json!({"locks": 0}));
    let mut watched = [PollFd::new(&connection, PollFlags::IN)];
    assert_eq!(poll(&mut watched, Some(&Timespec::default())), Ok(0));
}

#[test]
fn a_server_that_hangs_up_before_the_hello_is_still_heard() {
    let server = start("");
    let few = Rlimit { current: Some(64), maximum: Some(64) };
    prlimit(Pid::from_raw(server.process.id() as i32), Resource::Nofile, few).unwrap();
    // Either side may be first.
    for _ in 0..10 {
        server.run("status").fails(1, "at one of its limits");
        let refused = Connection::connect(&server.url).unwrap_err();
        assert!(matches!(refused, Error::Refused(heirlock::Refusal::Limit)), "{refused}");
    }
}

#[test]
fn a_list_may_mix_sockets_and_tcp() {
    let (server, mut dead) = (start(""), start(""));
    dead.process.end_with(Signal::KILL);
    let [live_tcp, dead_tcp] = [&server, &dead].map(|it| it.listeners.tcp);
    for list in [
        format!("{0},{0}-missing,{live_tcp}", dead.url),
        format!("{dead_tcp},{},{}", dead.url, server.url),
    ] {
        for command in ["status", "run disk -- true"] {
            Process::run(&mut heirlock(&format!("--server {list} {command}"))).succeeds();
        }
    }
}

#[test]
fn keys_are_asked_for_as_on_tcp() {
    let ring = Keyring::new();
    let server = start(&ring.flag("cluster"));
    server.shell(&format!("--node 1 {}", ring.derive("node", "--node 1"))).acquire("disk", "ex");
    let mut stranger = Process::spawn(&mut server.command("status"));
    stranger.finish().fails(1, "it asks for a key; name one with --key-file");
    let user = rustix::process::getuid().as_raw();
    server.process.await_log(&format!("from=unix:pid={},uid={user}", stranger.id()), 1);
    server.run("shell").fails(1, "it asks for a key; name one with --key-file");
}

#[test]
fn a_killed_servers_socket_is_replaced_and_its_sessions_resume() {
    let mut server = start("");
    let mut holder = server.shell("--node 1");
    let grant = holder.acquire("disk", "ex");
    for (signal, is_left) in [(Signal::KILL, true), (Signal::TERM, false), (Signal::INT, false)] {
        server.process.end_with(signal);
        assert_eq!(socket_of(&server).exists(), is_left);
        server.restart("");
        let held = json!([{"grace": false, "holders": [{"token": grant["token"]}]}]);
        server.await_rows("locks disk", held);
    }
    server.process.end_with(Signal::TERM).succeeds();
    assert_eq!(fs::read_dir(socket_of(&server).parent().unwrap()).unwrap().count(), 0);
}

#[test]
fn a_live_socket_is_never_removed() {
    let server = start("");
    attempt(&socket_of(&server)).fails(1, "another server listens there");
    server.process.signal(Signal::STOP);
    attempt(&socket_of(&server)).fails(1, "another server listens there");
    server.process.signal(Signal::CONT);
    server.shell("").acquire("disk", "ex");

    let path = server.state_dir.path().join("datagrams");
    let _other = UnixDatagram::bind(&path).unwrap();
    attempt(&path).fails(1, "another server listens there");
    UnixDatagram::unbound().unwrap().connect(path).unwrap();
}

#[test]
fn of_two_servers_that_find_a_stale_socket_only_one_replaces_it() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("socket");
    let mut killed = Process::spawn(&mut serve(&directory, &path));
    announced(&mut killed);
    killed.end_with(Signal::KILL);
    let rival = File::create(directory.path().join("socket.replacing")).unwrap();
    rival.lock().unwrap();
    attempt(&path).fails(1, "another server listens there");
    // As if the rival were killed halfway.
    rival.unlock().unwrap();
    announced(&mut Process::spawn(&mut serve(&directory, &path)));
}

#[test]
fn what_is_not_a_socket_is_never_removed() {
    let directory = TempDir::new().unwrap();
    let [file, link, stale] = ["file", "link", "stale"].map(|it| directory.path().join(it));
    fs::write(&file, "precious").unwrap();
    drop(UnixListener::bind(&stale).unwrap());
    symlink(&stale, &link).unwrap();
    for path in [&file, &link, directory.path()] {
        attempt(path).fails(1, "that is not a socket");
    }
    assert_eq!(fs::read_to_string(file).unwrap(), "precious");
    assert_eq!(link.read_link().unwrap(), stale);
}

#[test]
fn a_stop_leaves_a_successors_socket_alone() {
    let (mut first, directory) = (start(""), TempDir::new().unwrap());
    fs::remove_file(socket_of(&first)).unwrap();
    let mut second = Process::spawn(&mut serve(&directory, &socket_of(&first)));
    let url = announced(&mut second);
    first.process.end_with(Signal::TERM).succeeds();
    Process::run(&mut status(&url)).succeeds();
}

#[test]
fn a_server_that_fails_to_start_leaves_no_socket() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("socket");
    Process::run(serve(&directory, &path).args(["--cores", "1000"])).fails(1, "--cores");
    assert!(!path.exists());
}

#[test]
fn the_umask_sets_the_permissions_and_they_keep_clients_out() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("socket");
    let wrapper = ["sh", "-c", r#"umask 007 && exec "$@""#, "sh"];
    let mut server = Process::spawn(&mut under(&wrapper, &serve(&directory, &path)));
    let url = announced(&mut server);
    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o770);
    Process::run(&mut unprivileged(&status(&url))).succeeds();

    fs::set_permissions(&path, Permissions::from_mode(0o500)).unwrap();
    for (words, code) in [("status", 1), ("shell", 1), ("run --timeout 100ms disk -- true", 75)] {
        let mut command = unprivileged(&heirlock(&format!("--server {url} {words}")));
        let denied = Process::run(&mut command).fails(code, "join the socket's group");
        assert!(!denied.stderr.contains("start `heirlock serve`"), "{denied:?}");
    }
    let second = TempDir::new().unwrap();
    Process::run(&mut unprivileged(&serve(&second, &path))).fails(1, "cannot tell whether");
    assert!(path.exists());
}

#[test]
fn a_path_may_be_relative_or_a_url_or_as_long_as_the_kernel_allows() {
    let directory = TempDir::new().unwrap();
    let root = directory.path().canonicalize().unwrap();
    let longest = "x".repeat(107 - 1 - root.as_os_str().len());
    for (given, name) in
        [("near", "near"), ("unix://url", "url"), ("unix:short", "short"), (&longest, &longest)]
    {
        let mut server = Process::spawn(serve(&directory, given.as_ref()).current_dir(&root));
        assert_eq!(announced(&mut server), format!("unix://{}/{name}", root.display()));
        Process::run(status(&format!("unix://{name}")).current_dir(&root)).succeeds();
    }
    let beyond = root.join(longest + "x");
    attempt(&beyond).fails(2, "108 bytes, which is too long for a socket; use one of at most 107");
    Process::run(&mut status(&format!("unix://{}", beyond.display()))).fails(2, "at most 107");
}

#[test]
fn a_bad_path_names_its_remedy() {
    let (directory, state_dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let path = |name| directory.path().join(name);
    attempt("".as_ref()).fails(2, "the path is empty");
    attempt(&path("a,b")).fails(2, "no comma");
    for name in ["socket/", "", ".", "socket/.."] {
        attempt(&path(name)).fails(2, "end it with the socket's name");
    }
    attempt(directory.path()).fails(1, "name a file in it");
    let mut misplaced = heirlock("serve --state-dir");
    misplaced.arg(state_dir.path()).arg("--listen").arg(path("socket"));
    Process::run(&mut misplaced).fails(2, "name it with --unix-listen");
    attempt(&path("missing/socket")).fails(1, "create its directory");
    let url = format!("unix://{}", path("socket").display());
    Process::run(&mut status(&url)).fails(1, "there is no such socket");
    fs::set_permissions(&directory, Permissions::from_mode(0o500)).unwrap();
    Process::run(&mut unprivileged(&serve(&state_dir, &path("socket"))))
        .fails(1, "let this user write to its directory");
}

#[test]
fn a_path_without_its_scheme_is_shown_as_a_url() {
    let directory = TempDir::new().unwrap();
    let full = format!("{}/a", directory.path().display());
    let mistakes = [
        ("", &*full),
        ("unix:", &full),
        ("tcp://", &full),
        ("unix:", "a"),
        ("", "./a"),
        ("", "a.sock"),
    ];
    for (scheme, path) in mistakes {
        Process::run(status(&format!("{scheme}{path}")).current_dir(&directory))
            .fails(2, &format!("use \"unix://{path}\""));
    }
}

#[test]
fn a_client_is_told_what_is_at_the_path() {
    let directory = TempDir::new().unwrap();
    let path = |name| directory.path().join(name);
    fs::write(path("file"), "").unwrap();
    fs::set_permissions(path("file"), Permissions::from_mode(0o400)).unwrap();
    fs::create_dir(path("directory")).unwrap();
    drop(UnixListener::bind(path("stale")).unwrap());
    let _other = UnixDatagram::bind(path("datagrams")).unwrap();
    for (name, code, cause) in [
        ("file", 1, "that is not a socket"),
        ("file/socket", 1, "that is not a socket"),
        ("directory", 1, "that is not a socket"),
        ("stale", 1, "its server has ended"),
        ("stale/", 2, "end it with the socket's name"),
        ("datagrams", 1, "another program's socket"),
    ] {
        let url = format!("unix://{}", path(name).display());
        Process::run(&mut unprivileged(&status(&url))).fails(code, cause);
    }
    let run = format!("--server unix://{} run disk -- true", path("file").display());
    Process::run(&mut heirlock(&run)).fails(75, "that is not a socket");
}
