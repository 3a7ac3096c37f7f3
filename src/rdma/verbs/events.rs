//! A device's asynchronous events.
//!
//! All threads share a device's one queue of them, and so does any other user of librdmacm in the
//! process. So only a listener reads them, and passes each to the thread that has what it is about.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use rdma_sys::ibv_event_type::*;
use rdma_sys::*;

use super::{Context, Devices, set_nonblocking};
use crate::doorbell::Doorbell;

/// A queue pair, a queue or a device, by its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject(pub(super) usize);

/// Whom a note is for, among those that share an inbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressee {
    Stream(usize),
    Pool(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// The queue pair has failed or was shut down, and takes no more from its shared receive queue.
    LastReceive,
    Failed(&'static str),
}

/// By subject, and then by the address of the inbox and the addressee's number.
type Place = (Subject, usize, usize);
static SUBSCRIBERS: Mutex<BTreeMap<Place, (Arc<Inbox>, Addressee)>> = Mutex::new(BTreeMap::new());
const UNPOISONED: &str = "nothing panics under it";

/// One thread's notes.
pub struct Inbox {
    pub bell: Doorbell,
    notes: Mutex<Vec<(Addressee, Note)>>,
}

impl Inbox {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { bell: Doorbell::new()?, notes: Mutex::default() }))
    }

    pub fn subscribe(self: &Arc<Self>, subject: Subject, addressee: Addressee) -> Subscription {
        let (Addressee::Stream(number) | Addressee::Pool(number)) = addressee;
        let place = (subject, Arc::as_ptr(self).addr(), number);
        SUBSCRIBERS.lock().expect(UNPOISONED).insert(place, (self.clone(), addressee));
        Subscription(place)
    }

    pub fn take(&self) -> Vec<(Addressee, Note)> {
        self.bell.silence();
        std::mem::take(&mut self.notes.lock().expect(UNPOISONED))
    }
}

/// Dropping it also drops its unread notes, since its addressee's number will be used again.
pub struct Subscription(Place);

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut subscribers = SUBSCRIBERS.lock().expect(UNPOISONED);
        if let Some((inbox, addressee)) = subscribers.remove(&self.0) {
            inbox.notes.lock().expect(UNPOISONED).retain(|note| note.0 != addressee);
        }
    }
}

impl Subject {
    pub fn announce(self, note: Note) {
        let subscribers = SUBSCRIBERS.lock().expect(UNPOISONED);
        for (_, (inbox, addressee)) in
            subscribers.range((self, 0, 0)..=(self, usize::MAX, usize::MAX))
        {
            inbox.notes.lock().expect(UNPOISONED).push((*addressee, note));
            inbox.bell.ring();
        }
    }
}

/// Reads one device's events.
pub struct Events {
    pub context: Context,
    name: String,
    _devices: Devices,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Events {}

impl Events {
    pub fn of(context: Context) -> io::Result<Self> {
        // SAFETY: the caller has an id or a list that keeps the device open, and the name is its own.
        let name = unsafe { CStr::from_ptr(ibv_get_device_name(context.0.as_ref().device)) };
        let events =
            Self { context, name: name.to_string_lossy().into(), _devices: Devices::list() };
        set_nonblocking(events.as_fd())?;
        Ok(events)
    }

    /// Logs or passes on all that there are. Says whether the device is still there.
    pub fn read(&self) -> bool {
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        // SAFETY: the context is open. What an event is about lives until it is acknowledged. Its
        // kind is read as a number, since a later library may have kinds that the binding lacks.
        unsafe {
            while ibv_get_async_event(self.context.0.as_ptr(), event.as_mut_ptr()) == 0 {
                let kind = (&raw const (*event.as_ptr()).event_type).cast::<u32>().read();
                let element = &raw const (*event.as_ptr()).element;
                self.handle(kind, Subject((*element).qp.addr()), (*element).port_num);
                ibv_ack_async_event(event.as_mut_ptr());
                if kind == IBV_EVENT_DEVICE_FATAL as u32 {
                    return false;
                }
            }
        }
        matches!(
            io::Error::last_os_error().kind(),
            io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
        )
    }

    fn handle(&self, kind: u32, subject: Subject, port: i32) {
        let (device, is) =
            (&self.name, |kinds: &[ibv_event_type]| kinds.iter().any(|&it| it as u32 == kind));
        if is(&[IBV_EVENT_QP_LAST_WQE_REACHED]) {
            subject.announce(Note::LastReceive);
        } else if is(&[IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR]) {
            subject.announce(Note::Failed("the RDMA connection has failed"));
        } else if is(&[IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_ERR]) {
            tracing::error!(
                device,
                kind,
                "an RDMA queue has failed; its connections are made anew"
            );
            subject.announce(Note::Failed("an RDMA queue has failed"));
        } else if is(&[IBV_EVENT_DEVICE_FATAL]) {
            tracing::error!(device, "an RDMA device has failed or gone; see the kernel's log");
        } else if is(&[IBV_EVENT_PORT_ERR]) {
            tracing::error!(device, port, "an RDMA port is down");
        } else if is(&[IBV_EVENT_PORT_ACTIVE]) {
            tracing::info!(device, port, "an RDMA port is up");
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor lives as long as the context.
        unsafe { BorrowedFd::borrow_raw(self.context.0.as_ref().async_fd) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_reaches_each_subscriber_and_none_that_takes_its_number_later() {
        let ([one, other], subject) = ([(); 2].map(|()| Inbox::new().unwrap()), Subject(1));
        let _kept = [1, 2].map(|number| one.subscribe(subject, Addressee::Pool(number)));
        let dropped = other.subscribe(subject, Addressee::Stream(1));
        let _unrelated = other.subscribe(Subject(2), Addressee::Stream(2));
        subject.announce(Note::LastReceive);
        drop(dropped);
        assert_eq!(one.take(), [1, 2].map(|number| (Addressee::Pool(number), Note::LastReceive)));
        assert_eq!(other.take(), []);
    }
}
