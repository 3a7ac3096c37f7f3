//! Stands between a node and the store, as a network would.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

#[derive(Default)]
struct State {
    /// What has been sent towards the store while it is held back, and on which connection.
    held: Option<Vec<(TcpStream, Vec<u8>)>>,
    /// A connection that has been idle for this long carries nothing more.
    idle_limit: Option<Duration>,
    connections: usize,
    calls: usize,
    bytes_passed: [usize; 2],
}

#[derive(Clone)]
pub struct Relay {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Relay {
    pub fn to(target: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay =
            Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let own = relay.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&target) else { continue };
                own.state.lock().unwrap().connections += 1;
                for (way, from, to) in [(0, &near, &far), (1, &far, &near)] {
                    let (own, from, to) =
                        (own.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || own.pass(way, from, to));
                }
            }
        });
        relay
    }

    fn pass(&self, way: usize, mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
        let (mut buffer, mut last) = (vec![0; 1 << 16], Instant::now());
        to.set_nodelay(true)?;
        while let count @ 1.. = from.read(&mut buffer)? {
            let mut state = self.state.lock().unwrap();
            if state.idle_limit.is_some_and(|limit| last.elapsed() > limit) {
                continue;
            }
            (last, state.calls) = (Instant::now(), state.calls + usize::from(way == 0));
            match state.held.as_mut().filter(|_| way == 0) {
                Some(held) => held.push((to.try_clone()?, buffer[..count].into())),
                None => {
                    state.bytes_passed[way] += count;
                    drop(state);
                    to.write_all(&buffer[..count])?;
                }
            }
        }
        if self.state.lock().unwrap().held.is_none() {
            to.shutdown(Shutdown::Write)
        } else {
            Ok(())
        }
    }

    pub fn hold_back(&self) {
        self.state.lock().unwrap().held = Some(Vec::new());
    }

    pub fn bytes_held(&self) -> usize {
        self.state.lock().unwrap().held.iter().flatten().map(|it| it.1.len()).sum()
    }

    pub fn let_go(&self) {
        let mut state = self.state.lock().unwrap();
        for (mut to, bytes) in state.held.take().unwrap() {
            let _ = to.write_all(&bytes);
        }
    }

    pub fn drop_idle_connections(&self, limit: Duration) {
        self.state.lock().unwrap().idle_limit = Some(limit);
    }

    /// How many connections have been made, and how often the node has sent something.
    pub fn counts(&self) -> (usize, usize) {
        let state = self.state.lock().unwrap();
        (state.connections, state.calls)
    }

    /// Towards the store, and back.
    pub fn take_bytes_passed(&self) -> [usize; 2] {
        std::mem::take(&mut self.state.lock().unwrap().bytes_passed)
    }
}
