//! What `heirlock serve` tells systemd.

use std::os::unix::net::UnixDatagram;
use std::path::Path;

use heirlock_harness::{Listeners, Process, heirlock, patience};
use rustix::process::Signal;
use tempfile::TempDir;

/// Starts a server that notifies the socket `notify` in `directory`.
fn serve(directory: &Path, flags: &str) -> Process {
    let mut command = heirlock(&format!("serve {flags}"));
    command.args(Listeners::fresh().flags()).arg("--state-dir").arg(directory.join("state"));
    Process::spawn(command.env("NOTIFY_SOCKET", directory.join("notify")))
}

fn next_message(socket: &UnixDatagram) -> String {
    let mut bytes = [0; 256];
    socket.set_read_timeout(Some(patience())).unwrap();
    let length = socket.recv(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes[..length]).into()
}

#[test]
fn it_says_when_it_is_ready_and_when_it_stops() {
    let directory = TempDir::new().unwrap();
    let socket = UnixDatagram::bind(directory.path().join("notify")).unwrap();
    let mut server = serve(directory.path(), "--shards 1");
    assert_eq!(next_message(&socket), "READY=1\n");
    let url = server.listening_on();
    Process::run(&mut heirlock(&format!("status --server {url}"))).succeeds();

    server.end_with(Signal::TERM).succeeds();
    assert_eq!(next_message(&socket), "STOPPING=1\n");
}

#[test]
fn one_that_cannot_start_is_never_ready() {
    let directory = TempDir::new().unwrap();
    let socket = UnixDatagram::bind(directory.path().join("notify")).unwrap();
    // Unlike bad usage, this shows only once the server is starting its threads.
    serve(directory.path(), "--cores 60000").wait().fails(1, "--cores");
    socket.set_nonblocking(true).unwrap();
    assert!(socket.recv(&mut [0; 256]).is_err());
}

#[test]
fn a_missing_socket_is_only_a_warning() {
    let directory = TempDir::new().unwrap();
    let mut server = serve(directory.path(), "--shards 1");
    server.next_line().unwrap();
    server.end_with(Signal::TERM).fails(0, "NOTIFY_SOCKET");
}
