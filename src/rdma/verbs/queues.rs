//! What some queue pairs share: a completion queue, registered buffers, and perhaps a receive queue.

use std::ffi::CStr;
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::*;

use super::{Context, Devices, Subject, checked, created, set_nonblocking};

const POLL_BATCH: usize = 64;
/// Set in the `wr_id` of a send, whose opcode an error completion does not give.
pub(super) const SEND: u64 = 1 << 63;
/// The `wr_id` of a receive on a queue pair's own queue. Those complete in order.
pub(super) const OWN_RECEIVE: u64 = 1 << 62;

/// The right to one registered buffer. The device has the buffer while nobody has this.
#[derive(Debug)]
pub struct Buffer(usize);

pub struct Completion {
    /// The number of the queue pair.
    pub queue_pair: u32,
    pub work: Work,
}

pub enum Work {
    /// A message of this length. Without a shared receive queue, the queue pair has its buffer.
    Received(Option<Buffer>, Result<usize, &'static str>),
    /// The sends are over, up to the one with this count.
    Sent(u32, Result<(), &'static str>),
}

/// Null where creation has not got that far, or there is no such thing.
pub(super) struct Handles {
    pub domain: *mut ibv_pd,
    channel: *mut ibv_comp_channel,
    pub completions: *mut ibv_cq,
    pub receives: *mut ibv_srq,
    /// Keeps their device open, even if it is removed.
    _devices: Devices,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Handles {}
// SAFETY: as above.
unsafe impl Sync for Handles {}

impl Drop for Handles {
    fn drop(&mut self) {
        // SAFETY: queue pairs and regions hold these handles, so all of them have gone; and
        // completion events are acknowledged as they are read.
        unsafe {
            NonNull::new(self.receives).map(|it| ibv_destroy_srq(it.as_ptr()));
            NonNull::new(self.completions).map(|it| ibv_destroy_cq(it.as_ptr()));
            NonNull::new(self.channel).map(|it| ibv_destroy_comp_channel(it.as_ptr()));
            ibv_dealloc_pd(self.domain);
        }
    }
}

struct Region {
    registration: NonNull<ibv_mr>,
    _memory: Vec<u8>,
    _handles: Arc<Handles>,
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is ours. This ends the device's access before the memory is freed.
        unsafe { ibv_dereg_mr(self.registration.as_ptr()) };
    }
}

/// What the device allows.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// None if it has no shared receive queues.
    pub shared_receives: Option<usize>,
    pub completions: usize,
    /// Of a queue pair's own queues.
    pub queue_depth: usize,
    /// No call tells this, so it is lowered until a queue pair can be made.
    pub inline_bytes: usize,
    /// The port's MTU. A message of one packet cannot be left half received.
    pub message_bytes: usize,
}

impl Limits {
    pub fn of(Context(context): Context, port: u8) -> io::Result<Self> {
        // SAFETY: zero is a valid start for these C structs, and the context is open.
        let (device, port) = unsafe {
            let (mut device, mut port_state): (ibv_device_attr, ibv_port_attr) =
                (zeroed(), zeroed());
            checked(ibv_query_device(context.as_ptr(), &mut device))?;
            checked(ibv_query_port(context.as_ptr(), port, &mut port_state))?;
            (device, port_state)
        };
        let has_shared = device.max_srq > 0 && device.max_srq_wr > 0;
        Ok(Self {
            shared_receives: has_shared.then_some(device.max_srq_wr as usize),
            completions: device.max_cqe as usize,
            queue_depth: device.max_qp_wr as usize,
            inline_bytes: usize::MAX,
            message_bytes: 128 << port.active_mtu.clamp(1, 5),
        })
    }
}

pub struct Queues {
    pub(super) handles: Arc<Handles>,
    pub limits: Limits,
    regions: Vec<Region>,
    /// By buffer.
    places: Vec<ibv_sge>,
    /// Receives that are not posted yet.
    receives: Vec<ibv_recv_wr>,
    /// The send that is being put together, for whichever queue pair.
    pub(super) staged: super::queue_pair::Staged,
}

// SAFETY: libibverbs is thread-safe, and the pointers in the requests are into what it owns.
unsafe impl Send for Queues {}

impl Queues {
    /// With room for so many completions and, if there is to be one, in a shared receive queue.
    pub fn new(
        Context(context): Context,
        limits: Limits,
        completions: usize,
        shared_receives: Option<usize>,
    ) -> io::Result<Self> {
        let (context, null) = (context.as_ptr(), ptr::null_mut());
        // SAFETY: zero is a valid start for this C struct, and each handle is checked before use.
        let handles = unsafe {
            let mut handles = Handles {
                domain: created(ibv_alloc_pd(context))?.as_ptr(),
                channel: ptr::null_mut(),
                completions: ptr::null_mut(),
                receives: ptr::null_mut(),
                _devices: Devices::list(),
            };
            handles.channel = created(ibv_create_comp_channel(context))?.as_ptr();
            let queue = ibv_create_cq(context, completions as i32, null, handles.channel, 0);
            handles.completions = created(queue).map_err(explain_memlock)?.as_ptr();
            if let Some(size) = shared_receives {
                let mut wanted: ibv_srq_init_attr = zeroed();
                (wanted.attr.max_wr, wanted.attr.max_sge) = (size as u32, 1);
                match created(ibv_create_srq(handles.domain, &mut wanted)) {
                    // The provider may be older than the driver that has reported them.
                    Err(error) if error.kind() == io::ErrorKind::Unsupported => {}
                    queue => handles.receives = queue.map_err(explain_memlock)?.as_ptr(),
                }
            }
            Arc::new(handles)
        };
        let (regions, places, receives, staged) = Default::default();
        let queues = Self { handles, limits, regions, places, receives, staged };
        set_nonblocking(queues.as_fd())?;
        Ok(queues)
    }

    #[inline]
    pub fn shares_receives(&self) -> bool {
        !self.handles.receives.is_null()
    }

    pub fn subjects(&self) -> Vec<Subject> {
        let shared = self.shares_receives().then_some(self.handles.receives.addr());
        shared.into_iter().chain([self.handles.completions.addr()]).map(Subject).collect()
    }

    pub(super) fn place(&self, buffer: &Buffer) -> ibv_sge {
        self.places[buffer.0]
    }

    /// Registers `count` more buffers.
    pub fn register(&mut self, count: usize) -> io::Result<impl Iterator<Item = Buffer> + use<>> {
        let size = self.limits.message_bytes;
        let mut memory = vec![0_u8; count * size];
        let (start, access) = (memory.as_mut_ptr(), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0);
        // SAFETY: the region keeps the memory, and no reference to the vector's bytes is made.
        let registration =
            unsafe { ibv_reg_mr(self.handles.domain, start.cast(), memory.len(), access as i32) };
        let registration = created(registration).map_err(explain_memlock)?;
        // SAFETY: it has just been made.
        let lkey = unsafe { registration.as_ref().lkey };
        self.regions.push(Region { registration, _memory: memory, _handles: self.handles.clone() });
        let first = self.places.len();
        let place = |index| ibv_sge {
            addr: (start.expose_provenance() + index * size) as u64,
            length: size as u32,
            lkey,
        };
        self.places.extend((0..count).map(place));
        Ok((first..first + count).map(Buffer))
    }

    pub fn bytes<'a>(&'a self, buffer: &'a Buffer) -> &'a [u8] {
        let ibv_sge { addr, length, .. } = self.places[buffer.0];
        // SAFETY: it lies in one of our regions, and the device is done with it.
        unsafe {
            std::slice::from_raw_parts(ptr::with_exposed_provenance(addr as usize), length as usize)
        }
    }

    /// Copies `parts` into a buffer, and says where they are.
    pub(super) fn fill(&self, buffer: &mut Buffer, parts: [&[u8]; 2]) -> ibv_sge {
        let place = self.places[buffer.0];
        let start = ptr::with_exposed_provenance_mut(place.addr as usize);
        // SAFETY: as in `bytes`, and `&mut Buffer` makes the access exclusive.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, place.length as usize) };
        let (head, rest) = bytes.split_at_mut(parts[0].len());
        head.copy_from_slice(parts[0]);
        rest[..parts[1].len()].copy_from_slice(parts[1]);
        ibv_sge { length: (parts[0].len() + parts[1].len()) as u32, ..place }
    }

    /// Lends a buffer to the shared receive queue, from the next [`post_receives`](Self::post_receives).
    pub fn receive_into(&mut self, Buffer(index): Buffer) {
        let (next, sg_list) = (ptr::null_mut(), ptr::null_mut());
        self.receives.push(ibv_recv_wr { wr_id: index as u64, next, sg_list, num_sge: 1 });
    }

    pub fn post_receives(&mut self) -> io::Result<()> {
        let mut first = ptr::null_mut();
        let places = self.places.as_mut_ptr();
        for request in &mut self.receives {
            (request.next, request.sg_list) = (first, places.wrapping_add(request.wr_id as usize));
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the chain is copied during the call, and the buffers were given up for this.
        let status =
            unsafe { ibv_post_srq_recv(self.handles.receives, first, &mut ptr::null_mut()) };
        self.receives.clear();
        checked(status)
    }

    /// Takes some completions, with no system call.
    #[inline]
    pub fn poll(&mut self, mut take: impl FnMut(Completion)) -> io::Result<()> {
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; POLL_BATCH];
        // SAFETY: there is room for as many as are asked for.
        let count = unsafe {
            ibv_poll_cq(self.handles.completions, POLL_BATCH as i32, batch.as_mut_ptr().cast())
        };
        let count = usize::try_from(count)
            .map_err(|_| io::Error::other("the completion queue has failed"))?;
        for entry in batch[..count].iter().map(MaybeUninit::as_ptr) {
            // SAFETY: these three fields are valid in every completion, and the length in a
            // successful receive's. The status names are static.
            take(unsafe {
                let (id, queue_pair, status) = ((*entry).wr_id, (*entry).qp_num, (*entry).status);
                let outcome = match status {
                    ibv_wc_status::IBV_WC_SUCCESS => Ok(()),
                    _ => Err(CStr::from_ptr(ibv_wc_status_str(status))
                        .to_str()
                        .unwrap_or("an error")),
                };
                let work = match id & SEND {
                    0 => Work::Received(
                        (id != OWN_RECEIVE).then_some(Buffer(id as usize)),
                        outcome.map(|()| (*entry).byte_len as usize),
                    ),
                    _ => Work::Sent(id as u32, outcome),
                };
                Completion { queue_pair, work }
            });
        }
        Ok(())
    }

    /// Has the next completion make the descriptor readable. Poll again before sleeping.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        checked(unsafe { ibv_req_notify_cq(self.handles.completions, 0) })
    }

    /// Reads the event that one `arm` leads to, and says whether there was one.
    pub fn take_event(&self) -> bool {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and the queue that it names is ours.
        unsafe {
            let found = ibv_get_cq_event(self.handles.channel, &mut queue, &mut context) == 0;
            if found {
                ibv_ack_cq_events(queue, 1);
            }
            found
        }
    }
}

impl AsFd for Queues {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor lives as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.handles.channel).fd) }
    }
}

pub(super) fn explain_memlock(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) => io::Error::other(format!(
            "cannot lock memory for RDMA ({error}); raise the limit with `ulimit -l`, or \
             LimitMEMLOCK in a systemd unit"
        )),
        _ => error,
    }
}
