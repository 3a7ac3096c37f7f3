//! What `run` and its guardian tell each other. Its end tells either that the other has died.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, Shutdown, SockFlag, SockType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::LOCKS_MAX;

/// A token has up to 20 digits and a comma.
const MESSAGE_BYTES_MAX: usize = 256 + 21 * LOCKS_MAX;

/// Times are nanoseconds on the clock that runs through suspend, so a delay cannot extend them.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Start { tokens: Vec<u64>, unrecovered: bool, suspect: bool, kill_at: u64 },
    Renew { kill_at: u64 },
    Pass { signal: i32, from_terminal: bool },
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// A signal has stopped the command.
    Stopped { command: i32, signal: i32 },
    /// It has been killed, or may not be, and is still there.
    Lingering { process: i32 },
    /// The command ended by itself, and its tree is gone.
    Finished { status: u8, signal: Option<i32> },
    /// The time ran out first, and the tree is gone.
    Expired,
}

pub enum Incoming<T> {
    Message(T),
    Nothing,
    End,
}

/// Neither sending nor receiving ever waits.
pub struct Channel<Out, In>(OwnedFd, PhantomData<(Out, In)>);

pub fn pair() -> io::Result<(Channel<Order, Report>, Channel<Report, Order>)> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let (one, other) = socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
    Ok((Channel(one, PhantomData), Channel(other, PhantomData)))
}

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    /// A message to a dead or long stopped peer is lost, which at worst gets the command killed.
    pub fn send(&self, message: Out) {
        let bytes = serde_json::to_vec(&message).expect("it is plain data");
        let _ = socket::send(self.0.as_raw_fd(), &bytes, MsgFlags::MSG_NOSIGNAL);
    }

    pub fn receive(&self) -> Incoming<In> {
        let mut bytes = [0; MESSAGE_BYTES_MAX];
        match socket::recv(self.0.as_raw_fd(), &mut bytes, MsgFlags::empty()) {
            Ok(length) => {
                serde_json::from_slice(&bytes[..length]).map_or(Incoming::End, Incoming::Message)
            }
            Err(Errno::EAGAIN) => Incoming::Nothing,
            // The peer left messages unread. This is said once, ahead of its last messages.
            Err(Errno::ECONNRESET) => self.receive(),
            Err(_) => Incoming::End,
        }
    }

    pub fn hang_up(&self) {
        let _ = socket::shutdown(self.0.as_raw_fd(), Shutdown::Write);
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
