//! The socket, and the programs that have connected to it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use heirlock::internals::agent::{
    Call, HANDLES_FILE, Handle, Opening, PACKET_BYTES_MAX, Reply, SOCKET_FILE,
};
use nix::fcntl::{FcntlArg, fcntl};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::Letter;
use super::lockspaces::Lockspaces;

/// One more is hung up on.
const CALLERS_MAX: usize = 4096;
/// Beyond so many unread answers, a caller's calls are left unread. The library never has so many.
const REPLIES_MAX: usize = 1 << 21;
const CALLS_PER_TURN: usize = 64;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

struct Caller {
    socket: OwnedFd,
    pid: u32,
    replies: VecDeque<Reply>,
    is_full: bool,
}

pub struct Callers {
    listener: OwnedFd,
    /// Those that have yet to name their handle.
    strangers: Vec<Caller>,
    by_handle: BTreeMap<Handle, Caller>,
    /// Handles that an earlier agent knew, and that have not connected to this one.
    absent: BTreeSet<Handle>,
    handles_file: File,
}

impl Callers {
    pub fn listen(directory: &Path, absent: impl Iterator<Item = Handle>) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        let handles_file = options.open(directory.join(HANDLES_FILE))?;

        let path = directory.join(SOCKET_FILE);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let listener = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        net::bind(&listener, &net::SocketAddrUnix::new(&path)?)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        net::listen(&listener, CALLERS_MAX as i32)?;
        let (strangers, by_handle, absent) = (Vec::new(), BTreeMap::new(), absent.collect());
        Ok(Self { listener, strangers, by_handle, absent, handles_file })
    }

    /// What to wait for. The outcome goes to [`read`](Self::read), in this order.
    pub fn interests(&self) -> Vec<PollFd<'_>> {
        let callers = self.by_handle.values().chain(&self.strangers).map(|caller| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, caller.replies.len() < REPLIES_MAX);
            flags.set(PollFlags::OUT, caller.is_full);
            PollFd::new(&caller.socket, flags)
        });
        callers.chain([PollFd::new(&self.listener, PollFlags::IN)]).collect()
    }

    pub fn read(&mut self, ready: &[PollFlags], lockspaces: &mut Lockspaces) -> io::Result<()> {
        let mut is_ready = ready.iter().map(|it| it.intersects(!PollFlags::OUT));
        let mut handles = Vec::from_iter(self.by_handle.keys().copied());
        handles.retain(|_| is_ready.next() == Some(true));
        for handle in handles {
            self.read_calls(handle, lockspaces)?;
        }
        for caller in std::mem::take(&mut self.strangers) {
            match is_ready.next() {
                Some(true) => self.greet(caller, lockspaces)?,
                _ => self.strangers.push(caller),
            }
        }
        if is_ready.next() == Some(true) {
            self.accept()?;
        }
        Ok(())
    }

    fn accept(&mut self) -> io::Result<()> {
        let Ok(socket) = net::accept_with(&self.listener, FLAGS) else { return Ok(()) };
        let credentials =
            nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials)?;
        let pid = credentials.pid().cast_unsigned();
        let caller = Caller { socket, pid, replies: VecDeque::new(), is_full: false };
        if self.strangers.len() + self.by_handle.len() < CALLERS_MAX {
            self.strangers.push(caller);
        } else {
            caller.turn_away(libc::EMFILE);
        }
        Ok(())
    }

    fn greet(&mut self, caller: Caller, lockspaces: &mut Lockspaces) -> io::Result<()> {
        match caller.receive() {
            Received::Call(call @ Call::Open { handle, .. })
                if !self.by_handle.contains_key(&handle) =>
            {
                let is_back = matches!(call, Call::Open { how: Opening::Again, .. });
                lockspaces.handle_call(handle, caller.pid, call)?;
                if self.absent.remove(&handle) && is_back {
                    lockspaces.handle_return(handle);
                }
                self.by_handle.insert(handle, caller);
            }
            Received::Nothing => self.strangers.push(caller),
            _ => caller.turn_away(libc::EPROTO),
        }
        Ok(())
    }

    fn read_calls(&mut self, handle: Handle, lockspaces: &mut Lockspaces) -> io::Result<()> {
        let caller = self.by_handle.get_mut(&handle).expect("it was ready");
        for _ in 0..CALLS_PER_TURN {
            match caller.receive() {
                // Its locks stay, since its program may be using them.
                Received::Call(Call::Open { .. }) | Received::Nonsense => {
                    caller.replies.push_back(Reply::status(0, libc::EPROTO));
                }
                Received::Call(call) => lockspaces.handle_call(handle, caller.pid, call)?,
                Received::Nothing => break,
                Received::End => {
                    self.by_handle.remove(&handle);
                    lockspaces.close(handle);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Closes the absent handles that no process has open.
    pub fn close_the_departed(&mut self, lockspaces: &mut Lockspaces) -> io::Result<()> {
        for handle in self.absent.clone() {
            let mut lock = libc::flock {
                l_type: libc::F_WRLCK as _,
                l_whence: libc::SEEK_SET as _,
                l_start: handle.cast_signed(),
                l_len: 1,
                l_pid: 0,
            };
            fcntl(self.handles_file.as_fd(), FcntlArg::F_OFD_GETLK(&mut lock))?;
            if lock.l_type == libc::F_UNLCK as libc::c_short {
                self.absent.remove(&handle);
                lockspaces.close(handle);
            }
        }
        Ok(())
    }

    /// Sends what can be sent to each handle that need not wait. An absent one will ask again.
    pub fn send(&mut self, letters: Vec<Letter>, must_wait: impl Fn(Handle) -> bool) {
        for (handle, reply) in letters {
            self.by_handle.entry(handle).and_modify(|caller| caller.replies.push_back(reply));
        }
        for (&handle, caller) in &mut self.by_handle {
            caller.is_full = false;
            while let Some(&reply) = caller.replies.front().filter(|_| !must_wait(handle)) {
                // Any other error is its end, which reading finds.
                caller.is_full = caller.send(reply) == Err(Errno::AGAIN);
                if caller.is_full {
                    break;
                }
                caller.replies.pop_front();
            }
        }
    }
}

enum Received {
    Call(Call),
    Nonsense,
    Nothing,
    End,
}

impl Caller {
    fn receive(&self) -> Received {
        let mut packet = [0; PACKET_BYTES_MAX + 1];
        match net::recv(&self.socket, &mut packet, RecvFlags::empty()) {
            Ok((0, _)) => Received::End,
            Ok((length, _)) => {
                Call::decode(&packet[..length]).map_or(Received::Nonsense, Received::Call)
            }
            // A reset is told once, ahead of the calls that are left.
            Err(_) => Received::Nothing,
        }
    }

    fn send(&self, reply: Reply) -> Result<usize, Errno> {
        net::send(&self.socket, &reply.encode(), SendFlags::NOSIGNAL)
    }

    fn turn_away(self, status: i32) {
        let _ = self.send(Reply::status(0, status));
    }
}
