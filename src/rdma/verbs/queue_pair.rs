//! A reliable connection's queues. Sends are batched, inline where they fit, and seldom signalled.

use std::collections::VecDeque;
use std::mem::zeroed;
use std::sync::Arc;
use std::{io, ptr};

use rdma_sys::*;

use super::queues::{Handles, OWN_RECEIVE, SEND, explain_memlock};
use super::{Buffer, Id, Queues, Subject, checked};

/// These are tried in turn. bnxt_re takes 96, and irdma 48 or 101.
const INLINE_BYTES: [usize; 7] = [256, 128, 96, 64, 48, 32, 0];

/// Messages for one post.
#[derive(Default)]
pub(super) struct Staged {
    /// An inline message has its offset in `inline` for an address.
    places: Vec<(ibv_sge, bool)>,
    inline: Vec<u8>,
    requests: Vec<ibv_send_wr>,
}

pub struct QueuePair {
    pub id: Id,
    pub number: u32,
    pub inline_bytes: usize,
    depth: u32,
    // Counts of sends, which wrap. A slot is free only once a later completion has been polled.
    posted: u32,
    signalled: u32,
    completed: u32,
    /// Buffers that the device may be reading, each with its send's count.
    lent: VecDeque<(u32, Buffer)>,
    /// Those on its own receive queue, in order.
    receiving: VecDeque<Buffer>,
    _handles: Arc<Handles>,
}

/// What rdma_cm has made of a connection's options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub ack_timeout: u8,
    pub traffic_class: u8,
}

impl QueuePair {
    /// Gives an id its queue pair, with so many slots for sends and, unless they are shared, receives.
    pub fn new(id: Id, queues: &mut Queues, sends: usize, receives: usize) -> io::Result<Self> {
        let (handles, has_own) = (queues.handles.clone(), !queues.shares_receives());
        let create = |inline_bytes: usize| {
            // SAFETY: zero is a valid start for this C struct.
            let mut wanted: ibv_qp_init_attr = unsafe { zeroed() };
            (wanted.send_cq, wanted.recv_cq) = (handles.completions, handles.completions);
            (wanted.srq, wanted.qp_type) = (handles.receives, ibv_qp_type::IBV_QPT_RC);
            (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (sends as u32, 1);
            if has_own {
                (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (receives as u32, 1);
            }
            wanted.cap.max_inline_data = inline_bytes as u32;
            // SAFETY: the queue pair will keep the id and the handles alive.
            checked(unsafe { rdma_create_qp(id.raw.as_ptr(), handles.domain, &mut wanted) })?;
            Ok(inline_bytes)
        };
        let sizes = INLINE_BYTES.into_iter().filter(|&it| it <= queues.limits.inline_bytes);
        let untried = Err(io::ErrorKind::Other.into());
        // A provider may say that it has granted more, but not all can then send that much.
        let inline_bytes = sizes
            .fold(untried, |tried, next| tried.or_else(|_| create(next)))
            .map_err(explain_memlock)?;
        queues.limits.inline_bytes = inline_bytes;
        Ok(Self {
            // SAFETY: it has just been made.
            number: unsafe { (*id.raw.as_ref().qp).qp_num },
            id,
            inline_bytes,
            depth: sends as u32,
            posted: 0,
            signalled: 0,
            completed: 0,
            lent: VecDeque::new(),
            receiving: VecDeque::new(),
            _handles: handles,
        })
    }

    pub fn subject(&self) -> Subject {
        Subject(self.raw().addr())
    }

    pub fn path(&self) -> io::Result<Path> {
        let mask = (ibv_qp_attr_mask::IBV_QP_TIMEOUT | ibv_qp_attr_mask::IBV_QP_AV).0 as i32;
        // SAFETY: zero is a valid start for these C structs, and the queue pair is live.
        unsafe {
            let (mut found, mut made_with): (ibv_qp_attr, ibv_qp_init_attr) = (zeroed(), zeroed());
            checked(ibv_query_qp(self.raw(), &mut found, mask, &mut made_with))?;
            Ok(Path { ack_timeout: found.timeout, traffic_class: found.ah_attr.grh.traffic_class })
        }
    }

    pub fn receives_posted(&self) -> usize {
        self.receiving.len()
    }

    /// Posts a buffer on its own receive queue.
    pub fn receive_into(&mut self, queues: &Queues, buffer: Buffer) -> io::Result<()> {
        let mut place = queues.place(&buffer);
        self.receiving.push_back(buffer);
        let mut request = ibv_recv_wr {
            wr_id: OWN_RECEIVE,
            next: ptr::null_mut(),
            sg_list: &mut place,
            num_sge: 1,
        };
        // SAFETY: the request is copied during the call, and `receiving` keeps the buffer from everyone.
        checked(unsafe { ibv_post_recv(self.raw(), &mut request, &mut ptr::null_mut()) })
    }

    /// The buffer of the receive that has just completed on its own queue.
    pub fn take_received(&mut self) -> Buffer {
        self.receiving.pop_front().expect("only what was posted completes")
    }

    /// Whether one more message may be staged.
    pub fn has_room(&self, queues: &Queues) -> bool {
        self.posted.wrapping_sub(self.completed) + (queues.staged.places.len() as u32) < self.depth
    }

    /// Whether every signalled send has completed.
    pub fn is_drained(&self) -> bool {
        self.completed.wrapping_sub(self.signalled) as i32 >= 0
    }

    pub fn buffers_lent(&self) -> usize {
        self.lent.len()
    }

    /// Adds a message to the next post: in `buffer`, or inline if there is none.
    pub fn stage(&mut self, queues: &mut Queues, parts: [&[u8]; 2], buffer: Option<Buffer>) {
        let place = match buffer {
            Some(mut buffer) => {
                let place = queues.fill(&mut buffer, parts);
                let count = self.posted.wrapping_add(queues.staged.places.len() as u32 + 1);
                self.lent.push_back((count, buffer));
                (place, false)
            }
            None => {
                let inline = &mut queues.staged.inline;
                let offset = inline.len();
                parts.iter().for_each(|part| inline.extend_from_slice(part));
                let length = (inline.len() - offset) as u32;
                (ibv_sge { addr: offset as u64, length, lkey: 0 }, true)
            }
        };
        queues.staged.places.push(place);
    }

    /// Posts what is staged in one call. Only the last send is ever signalled, and only if
    /// `signal` asks, a buffer must come back, or half of the slots await a signal.
    pub fn post(&mut self, queues: &mut Queues, signal: bool) -> io::Result<()> {
        let Staged { places, inline, requests } = &mut queues.staged;
        if places.is_empty() {
            return Ok(());
        }
        let last = self.posted.wrapping_add(places.len() as u32);
        let signal = signal
            || places.iter().any(|&(_, is_inline)| !is_inline)
            || last.wrapping_sub(self.signalled) >= self.depth / 2;
        for (count, (place, is_inline)) in (1..).zip(places.iter_mut()) {
            let count = self.posted.wrapping_add(count);
            let mut request = self.request(count, signal && count == last);
            if *is_inline {
                place.addr += inline.as_ptr().expose_provenance() as u64;
                request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
            }
            (request.sg_list, request.num_sge) = (place, 1);
            requests.push(request);
        }
        let outcome = self.post_chain(requests);
        places.clear();
        inline.clear();
        requests.clear();
        outcome
    }

    /// Takes a send's completion, and hands back the buffers that it frees.
    pub fn complete(&mut self, count: u32, mut give_back: impl FnMut(Buffer)) {
        self.completed = count;
        let is_done = |lent_for| count.wrapping_sub(lent_for) as i32 >= 0;
        while self.lent.front().is_some_and(|&(lent_for, _)| is_done(lent_for)) {
            give_back(self.lent.pop_front().expect("just seen").1);
        }
    }

    /// Disconnects, and fails whatever is under way.
    pub fn shut_down(&mut self) -> io::Result<()> {
        // SAFETY: zero is a valid start for this C struct, and the id and its queue pair are live.
        unsafe {
            // It fails where the connection was never made; the change of state does not.
            rdma_disconnect(self.id.raw.as_ptr());
            let mut wanted: ibv_qp_attr = zeroed();
            wanted.qp_state = ibv_qp_state::IBV_QPS_ERR;
            checked(ibv_modify_qp(self.raw(), &mut wanted, ibv_qp_attr_mask::IBV_QP_STATE.0 as i32))
        }
    }

    /// Destroys it, after which the device touches none of its buffers: for sending, and for receiving.
    pub fn destroy(mut self) -> (Vec<Buffer>, VecDeque<Buffer>) {
        let sends = std::mem::take(&mut self.lent).into_iter().map(|(_, buffer)| buffer).collect();
        (sends, std::mem::take(&mut self.receiving))
    }

    fn raw(&self) -> *mut ibv_qp {
        // SAFETY: the id is live.
        unsafe { self.id.raw.as_ref().qp }
    }

    fn request(&self, count: u32, signal: bool) -> ibv_send_wr {
        // SAFETY: zero is a valid start for this C struct.
        let mut request: ibv_send_wr = unsafe { zeroed() };
        request.wr_id = SEND | u64::from(count);
        request.opcode = ibv_wr_opcode::IBV_WR_SEND;
        request.send_flags = if signal { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 };
        request
    }

    fn post_chain(&mut self, requests: &mut [ibv_send_wr]) -> io::Result<()> {
        self.posted = self.posted.wrapping_add(requests.len() as u32);
        if requests
            .last()
            .is_some_and(|it| it.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0)
        {
            self.signalled = self.posted;
        }
        let mut first = ptr::null_mut();
        for request in requests.iter_mut().rev() {
            request.next = first;
            first = request;
        }
        // SAFETY: the chain and inline bytes are copied during the call, and `lent` keeps the
        // other buffers from everyone until they complete.
        checked(unsafe { ibv_post_send(self.raw(), first, &mut ptr::null_mut()) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it is live, and goes before its id and its queues, which are fields.
        unsafe { rdma_destroy_qp(self.id.raw.as_ptr()) };
    }
}
