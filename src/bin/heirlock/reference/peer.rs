//! Where a store or a backup is. Its name is looked up again for as long as it cannot be reached.

use std::net::{SocketAddr, ToSocketAddrs};
use std::{fmt, io};

use heirlock::internals::model::limits::{NAME_ADDRESSES_MAX, PEER_LOOK_UP_PAUSE};
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, sleep_until};
use tokio_uring::net::TcpStream;

pub struct Peer {
    /// HOST:PORT
    name: String,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The first is the next to try.
    addresses: Vec<SocketAddr>,
    /// It may outlast the call that began it.
    look_up: Option<JoinHandle<io::Result<Vec<SocketAddr>>>>,
    rests_until: Option<Instant>,
}

impl Peer {
    pub fn new(name: String) -> Self {
        Self { name, known: Mutex::default() }
    }

    /// Tries each address. It waits for a look-up only if it knows of none.
    pub async fn connect(&self) -> io::Result<TcpStream> {
        if let Ok(address) = self.name.parse() {
            return TcpStream::connect(address).await;
        }
        let known = &mut *self.known.lock().await;
        loop {
            let old = known.addresses.clone();
            let Known { addresses, look_up, rests_until } = known;
            let moved = async {
                loop {
                    if let Some(end) = *rests_until {
                        sleep_until(end).await;
                    }
                    let answer = look_up.get_or_insert_with(|| self.start_look_up()).await;
                    (*look_up, *rests_until) = (None, Some(Instant::now() + PEER_LOOK_UP_PAUSE));
                    match answer.expect("it does not panic") {
                        Ok(new) if !is_same_set(&old, &new) => return Ok(new),
                        Err(error) if old.is_empty() => return Err(error),
                        _ => {}
                    }
                }
            };
            known.addresses = tokio::select! {
                biased;
                new = moved => new?,
                stream = try_each(addresses), if !old.is_empty() => return stream,
            };
        }
    }

    fn start_look_up(&self) -> JoinHandle<io::Result<Vec<SocketAddr>>> {
        let name = self.name.clone();
        spawn_blocking(move || {
            let found = Vec::from_iter(name.to_socket_addrs()?.take(NAME_ADDRESSES_MAX));
            if found.is_empty() {
                Err(io::Error::other("the name has no address"))
            } else {
                Ok(found)
            }
        })
    }
}

/// One that is silent until the caller gives up goes last the next time.
async fn try_each(addresses: &mut [SocketAddr]) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for _ in 0..addresses.len() {
        let address = addresses[0];
        addresses.rotate_left(1);
        outcome = TcpStream::connect(address).await;
        if outcome.is_ok() {
            addresses.rotate_right(1);
            break;
        }
    }
    outcome
}

fn is_same_set(old: &[SocketAddr], new: &[SocketAddr]) -> bool {
    old.iter().all(|it| new.contains(it)) && new.iter().all(|it| old.contains(it))
}

impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.escape_debug().fmt(formatter)
    }
}
