//! Byte streams over RDMA, for server and client alike. `docs/rdma.md` has the design.
//!
//! A stream is a reliable-connected queue pair that carries two-sided messages: a small header,
//! then the next bytes. Frames are cut and joined above, just as over TCP.

#[cfg(not(feature = "rdma"))]
mod absent;
mod blocking;
#[cfg(feature = "rdma")]
mod credits;
#[cfg(feature = "rdma")]
mod fabric;
#[cfg(feature = "rdma")]
mod framing;
#[cfg(feature = "rdma")]
mod listener;
#[cfg(feature = "rdma")]
mod pool;
#[cfg(feature = "rdma")]
mod tuning;
#[cfg(feature = "rdma")]
pub mod verbs;
#[cfg(feature = "rdma")]
mod wakers;

#[cfg(not(feature = "rdma"))]
pub use absent::{Channel, Fabric, Incoming, Listener};
pub use blocking::BlockingStream;
#[cfg(feature = "rdma")]
pub use {
    fabric::Fabric,
    listener::{Incoming, Listener},
    verbs::Channel,
};

/// Names a stream, until it is closed or reported [`Ended`](StreamEvent::Ended).
pub type StreamKey = usize;

/// What [`Fabric::poll`] has to tell about a stream.
pub enum StreamEvent<'a> {
    Bytes(&'a [u8]),
    /// [`Fabric::write`] is due, even with nothing to write: it also returns credits.
    Writable,
    Ended(&'a str),
}

#[derive(Clone, Copy, Debug)]
pub struct Sizing {
    /// Streams that there are queues for at first, and at most, on one port.
    pub streams_first: usize,
    pub streams_max: usize,
    /// A pool's buffers for busy streams to borrow, for receiving and again for sending.
    pub spare_buffers: usize,
    /// A listener reads its devices' events, without which a shared receive queue is not safe.
    pub is_server: bool,
}
