//! Someone on the path between two of a test's processes, who reads everything and meddles on request.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::{own_host, wait_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    There,
    Back,
}

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    /// A bit of the last byte. In a challenge, that is the offer of TLS.
    Alter,
    Replay,
    /// The first byte.
    Strip,
    /// All of it.
    Swallow,
    /// The bit with which a `Hello` offers TLS.
    StripOffer,
}

/// What to do to a connection's read of this number. Each end waits for the other during the
/// handshake, so reads 0 to 2 are its steps, and read 3 is the first one after it.
#[derive(Clone, Copy, Debug)]
pub struct Meddling(pub Way, pub usize, pub Edit);

impl Meddling {
    /// Each kind, each way, at each of these reads.
    pub fn every(reads: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Self> {
        let at = |read| {
            [Edit::Alter, Edit::Replay, Edit::Strip]
                .map(|edit| [Way::There, Way::Back].map(|way| Self(way, read, edit)))
        };
        reads.into_iter().flat_map(at).flatten()
    }
}

struct Connection {
    ends: [TcpStream; 2],
    /// By way, as it was sent.
    tapes: [Vec<u8>; 2],
    has_ended: bool,
}

#[derive(Default)]
struct State {
    connections: Vec<Connection>,
    /// For the first connection from this number on that gets so far.
    plan: Option<(usize, Meddling)>,
    /// For the next read on this way.
    next: Option<(Way, Edit)>,
    victim: Option<usize>,
    is_cut: bool,
}

#[derive(Clone)]
pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind((own_host(), 0)).unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let own = proxy.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(target) else { continue };
                let mut state = own.state.lock().unwrap();
                let number = state.connections.len();
                for (way, from, to) in [(Way::There, &near, &far), (Way::Back, &far, &near)] {
                    let (own, ends) = (own.clone(), [from, to].map(|it| it.try_clone().unwrap()));
                    thread::spawn(move || own.pass(number, way, ends));
                }
                let (ends, tapes) = ([near, far], Default::default());
                state.connections.push(Connection { ends, tapes, has_ended: false });
            }
        });
        proxy
    }

    fn pass(&self, number: usize, way: Way, [mut from, mut to]: [TcpStream; 2]) {
        let (mut buffer, _) = (vec![0; 1 << 16], to.set_nodelay(true));
        for read in 0.. {
            let Ok(count @ 1..) = from.read(&mut buffer) else { break };
            let (mut bytes, mut state) = (buffer[..count].to_vec(), self.state.lock().unwrap());
            state.connections[number].tapes[way as usize].extend(&bytes);
            let planned = state.plan.take_if(|(first, Meddling(its_way, its_read, _))| {
                number >= *first && (*its_way, *its_read) == (way, read)
            });
            let next = state.next.take_if(|it| it.0 == way).map(|it| it.1);
            if let Some(edit) = planned.map(|it| it.1.2).or(next) {
                state.victim = Some(number);
                match edit {
                    Edit::Alter => bytes[count - 1] ^= 1,
                    Edit::Replay => bytes.extend_from_within(..),
                    Edit::Strip => _ = bytes.remove(0),
                    Edit::Swallow => bytes.clear(),
                    Edit::StripOffer => bytes[40] &= 0x7f,
                }
            }
            bytes.retain(|_| !state.is_cut);
            drop(state);
            let _ = to.write_all(&bytes);
        }
        let _ = to.shutdown(Shutdown::Both);
        self.state.lock().unwrap().connections[number].has_ended = true;
    }

    /// Swallows everything from now on.
    pub fn cut(&self) {
        self.state.lock().unwrap().is_cut = true;
    }

    /// Passes everything again, on new connections.
    pub fn mend(&self) {
        let mut state = self.state.lock().unwrap();
        let ends = state.connections.iter().flat_map(|it| &it.ends);
        ends.for_each(|end| _ = end.shutdown(Shutdown::Both));
        state.is_cut = false;
    }

    /// Cuts every connection, and meddles with one of those that are made next.
    pub fn meddle(&self, meddling: Meddling) {
        // For a test that fails.
        eprintln!("{meddling:?}");
        let mut state = self.state.lock().unwrap();
        let ends = state.connections.iter().flat_map(|it| &it.ends);
        ends.for_each(|end| _ = end.shutdown(Shutdown::Both));
        (state.plan, state.victim) = (Some((state.connections.len(), meddling)), None);
    }

    /// Meddles with whatever comes next, on a connection that there is.
    pub fn meddle_with_next(&self, way: Way, edit: Edit) {
        let mut state = self.state.lock().unwrap();
        (state.next, state.victim) = (Some((way, edit)), None);
    }

    #[track_caller]
    pub fn await_meddling(&self) {
        wait_until("a connection to meddle with", || self.state.lock().unwrap().victim.is_some());
    }

    /// Waits until one of its ends has dropped the connection that was meddled with.
    #[track_caller]
    pub fn await_break(&self) {
        wait_until("the end of a connection that was meddled with", || {
            let state = self.state.lock().unwrap();
            state.victim.is_some_and(|it| state.connections[it].has_ended)
        });
    }

    /// What has been sent this way, by connection.
    pub fn tapes(&self, way: Way) -> Vec<Vec<u8>> {
        let state = self.state.lock().unwrap();
        state.connections.iter().map(|it| it.tapes[way as usize].clone()).collect()
    }

    pub fn has_seen(&self, secret: impl AsRef<[u8]>) -> bool {
        let (tapes, secret) = ([Way::There, Way::Back].map(|it| self.tapes(it)), secret.as_ref());
        tapes.iter().flatten().any(|tape| tape.windows(secret.len()).any(|it| it == secret))
    }
}
