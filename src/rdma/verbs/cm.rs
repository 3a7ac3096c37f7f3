//! The connection manager: event channels and ids.

use std::ffi::{CStr, c_int};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use rustix::net::SocketAddrAny;

use super::{Subject, checked, created, set_nonblocking};

/// The session's own probes give a connection up long before either of these does.
const RESOLVE_TIMEOUT_MS: i32 = 10_000;
const RETRIES_MAX: u8 = 7;
/// A lost packet is sent again after 4.096 µs × 2^14, which is 67 ms. rdma_cm's own choice is over
/// half a second. A connection that loses all of its retries is made anew.
const ACK_TIMEOUT: u8 = 14;

// For `rdma_set_option`. The binding lacks them.
const OPTION_ID: c_int = 0;
const OPTION_ID_TOS: c_int = 0;
const OPTION_ID_ACK_TIMEOUT: c_int = 3;

/// An open device. librdmacm closes one that has been removed, once no id and no list has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context(pub(super) NonNull<ibv_context>);

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Context {}

impl Context {
    pub fn subject(self) -> Subject {
        Subject(self.0.addr().get())
    }
}

/// Every device of this host. They stay open for as long as this lives.
pub struct Devices(Option<NonNull<*mut ibv_context>>, usize);

impl Devices {
    pub fn list() -> Self {
        let mut count = 0;
        // SAFETY: it only writes the count.
        let list = NonNull::new(unsafe { rdma_get_devices(&mut count) });
        Self(list, count as usize)
    }

    /// librdmacm closes a device that has gone only once it has been asked for a list without it.
    /// The removal of a software device waits for that.
    pub fn close_removed() {
        drop(Self::list());
    }

    /// There is no list while any one device cannot be opened, which says nothing of the others.
    pub fn lacks(&self, context: Context) -> bool {
        self.0.is_some() && self.contexts().all(|it| it != context)
    }

    pub fn contexts(&self) -> impl Iterator<Item = Context> {
        // SAFETY: the list has that many entries.
        let entry = |index| NonNull::new(unsafe { self.0?.add(index).read() });
        (0..self.1).filter_map(entry).map(Context)
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        // SAFETY: the list is ours.
        self.0.inspect(|list| unsafe { rdma_free_devices(list.as_ptr()) });
    }
}

/// Where a thread's connection events arrive.
#[derive(Debug)]
pub struct Channel(NonNull<rdma_event_channel>);

// SAFETY: it is only a descriptor, and librdmacm is thread-safe.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

/// Tells which id an event is about, for as long as that id lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdKey(usize);

/// An event, already acknowledged. The bytes are the peer's private data.
pub enum Event {
    Request(Id, Vec<u8>),
    AddressResolved,
    RouteResolved,
    Established(Vec<u8>),
    DeviceRemoved,
    /// To another port, as when a bond fails over.
    AddressMoved,
    /// The connection has ended or could not be made, for this reason.
    Ended(String),
    Other,
}

impl Channel {
    pub fn new() -> io::Result<Arc<Self>> {
        // SAFETY: it takes no arguments. Without the library, the binding fails with EOPNOTSUPP.
        let channel = created(unsafe { rdma_create_event_channel() }).map_err(|error| {
            io::Error::other(match error.raw_os_error() {
                Some(libc::EOPNOTSUPP) => {
                    "librdmacm is not installed; install rdma-core (Debian: librdmacm1 and \
                     ibverbs-providers), or use TCP"
                        .into()
                }
                _ => format!(
                    "this host has no usable RDMA device ({error}); check `rdma link`, that the \
                     rdma_ucm module is loaded and that ibverbs-providers is installed, or use TCP"
                ),
            })
        })?;
        let channel = Self(channel);
        set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    pub fn next_event(self: &Arc<Self>) -> Option<(IdKey, Event)> {
        let mut raw = ptr::null_mut();
        // SAFETY: the event and its private data are valid until it is acknowledged, which
        // happens here, since destroying an id waits for that. A request's id is ours to own.
        unsafe {
            checked(rdma_get_cm_event(self.0.as_ptr(), &mut raw)).ok()?;
            let rdma_cm_event { id, event: kind, status, ref param, .. } = *raw;
            let private_data = || {
                let rdma_conn_param { private_data, private_data_len, .. } = param.conn;
                let start = NonNull::new(private_data.cast_mut().cast::<u8>());
                let data =
                    start.map(|it| NonNull::slice_from_raw_parts(it, private_data_len.into()));
                data.map(|data| data.as_ref().to_vec()).unwrap_or_default()
            };
            let event = match kind {
                RDMA_CM_EVENT_CONNECT_REQUEST => {
                    let id = Id { raw: NonNull::new_unchecked(id), channel: self.clone() };
                    Event::Request(id, private_data())
                }
                RDMA_CM_EVENT_ADDR_RESOLVED => Event::AddressResolved,
                RDMA_CM_EVENT_ROUTE_RESOLVED => Event::RouteResolved,
                RDMA_CM_EVENT_ESTABLISHED => Event::Established(private_data()),
                RDMA_CM_EVENT_DEVICE_REMOVAL => Event::DeviceRemoved,
                RDMA_CM_EVENT_ADDR_CHANGE => Event::AddressMoved,
                RDMA_CM_EVENT_TIMEWAIT_EXIT => Event::Other,
                RDMA_CM_EVENT_DISCONNECTED => Event::Ended("connection closed".into()),
                RDMA_CM_EVENT_REJECTED => Event::Ended("connection refused".into()),
                RDMA_CM_EVENT_ADDR_ERROR => Event::Ended(
                    "no RDMA device leads there (loopback never does); check `rdma link`".into(),
                ),
                _ => {
                    let name = CStr::from_ptr(rdma_event_str(kind)).to_string_lossy();
                    Event::Ended(format!("{name}, status {status}"))
                }
            };
            rdma_ack_cm_event(raw);
            Some((IdKey(id.addr()), event))
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor lives as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: every id on it has gone, since each holds it.
        unsafe { rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

/// One end of a connection, or a listener.
#[derive(Debug)]
pub struct Id {
    pub(super) raw: NonNull<rdma_cm_id>,
    channel: Arc<Channel>,
}

// SAFETY: librdmacm is thread-safe, and an id has one owner.
unsafe impl Send for Id {}

impl Id {
    /// A connection's type of service is its client's, but on iWARP each end has its own.
    fn new(channel: &Arc<Channel>, type_of_service: Option<u8>) -> io::Result<Self> {
        let (mut raw, space) = (ptr::null_mut(), rdma_port_space::RDMA_PS_TCP);
        // SAFETY: the id keeps its channel alive.
        checked(unsafe { rdma_create_id(channel.0.as_ptr(), &mut raw, ptr::null_mut(), space) })?;
        let id = Self { raw: created(raw)?, channel: channel.clone() };
        type_of_service.into_iter().try_for_each(|it| id.set_option(OPTION_ID_TOS, it))?;
        Ok(id)
    }

    fn set_option(&self, option: c_int, mut value: u8) -> io::Result<()> {
        // SAFETY: the value is only read, and only during the call.
        checked(unsafe {
            rdma_set_option(self.raw.as_ptr(), OPTION_ID, option, (&raw mut value).cast(), 1)
        })
    }

    /// Each end has its own, and a request does not inherit its listener's. Linux before 5.1 has none.
    fn set_ack_timeout(&self) {
        let _ = self.set_option(OPTION_ID_ACK_TIMEOUT, ACK_TIMEOUT);
    }

    /// Returns the listener and its port.
    pub fn listen(
        channel: &Arc<Channel>,
        address: SocketAddr,
        backlog: i32,
        type_of_service: Option<u8>,
    ) -> io::Result<(Self, u16)> {
        let (id, mut address) =
            (Self::new(channel, type_of_service)?, SocketAddrAny::from(address));
        // SAFETY: the address is only read, and only during the call.
        unsafe {
            checked(rdma_bind_addr(id.raw.as_ptr(), address.as_mut_ptr().cast()))?;
            checked(rdma_listen(id.raw.as_ptr(), backlog))?;
        }
        // SAFETY: the id is bound, and a port lies at the same place in both kinds of address.
        let port = unsafe {
            ptr::from_ref(rdma_get_local_addr(id.raw.as_ref()))
                .cast::<libc::sockaddr_in>()
                .read()
                .sin_port
        };
        Ok((id, u16::from_be(port)))
    }

    /// The first step of connecting. `AddressResolved` follows.
    pub fn resolve(
        channel: &Arc<Channel>,
        address: SocketAddr,
        type_of_service: Option<u8>,
    ) -> io::Result<Self> {
        let (id, mut address) =
            (Self::new(channel, type_of_service)?, SocketAddrAny::from(address));
        id.set_ack_timeout();
        let (source, target) = (ptr::null_mut(), address.as_mut_ptr().cast());
        // SAFETY: the address is only read, and only during the call.
        checked(unsafe { rdma_resolve_addr(id.raw.as_ptr(), source, target, RESOLVE_TIMEOUT_MS) })?;
        Ok(id)
    }

    /// The second step. `RouteResolved` follows.
    pub fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the id is live.
        checked(unsafe { rdma_resolve_route(self.raw.as_ptr(), RESOLVE_TIMEOUT_MS) })
    }

    /// The last step, once it has a queue pair. `Established` follows.
    pub fn connect(&self, private_data: &[u8]) -> io::Result<()> {
        // SAFETY: the parameters are copied during the call.
        checked(unsafe { rdma_connect(self.raw.as_ptr(), &mut parameters(private_data)) })
    }

    pub fn accept(&self, private_data: &[u8]) -> io::Result<()> {
        self.set_ack_timeout();
        // SAFETY: as in `connect`.
        checked(unsafe { rdma_accept(self.raw.as_ptr(), &mut parameters(private_data)) })
    }

    /// Has its events go to another thread's channel. Call it on the thread that reads its present one.
    pub fn migrate(&mut self, channel: &Arc<Channel>) -> io::Result<()> {
        // SAFETY: no event is unacknowledged, and the id keeps the new channel alive.
        checked(unsafe { rdma_migrate_id(self.raw.as_ptr(), channel.0.as_ptr()) })?;
        self.channel = channel.clone();
        Ok(())
    }

    pub fn key(&self) -> IdKey {
        IdKey(self.raw.addr().get())
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        // SAFETY: the id is live, and has room for any address there.
        let address = unsafe {
            let storage = ptr::from_ref(rdma_get_peer_addr(self.raw.as_ref()));
            SocketAddrAny::read(storage.cast(), size_of::<libc::sockaddr_in6>() as u32)
        };
        address.try_into().ok()
    }

    /// Its device and port, once an address ties it to one.
    pub fn device(&self) -> Option<(Context, u8)> {
        // SAFETY: the id is live.
        let id = unsafe { self.raw.as_ref() };
        Some((Context(NonNull::new(id.verbs)?), id.port_num))
    }
}

/// Destroying an id rejects its request or ends its connection.
impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: its queue pair has gone, since that owns it.
        unsafe { rdma_destroy_id(self.raw.as_ptr()) };
    }
}

fn parameters(private_data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len() as u8,
        // Neither end reads the other's memory.
        responder_resources: 0,
        initiator_depth: 0,
        flow_control: 0,
        retry_count: RETRIES_MAX,
        rnr_retry_count: RETRIES_MAX,
        // These two are taken from the id's queue pair.
        srq: 0,
        qp_num: 0,
    }
}
