//! Starting, messaging and stopping a server's threads.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use crate::dispatch::{SpaceId, ToControl, ToServer};
use crate::doorbell::Doorbell;

/// The way to send to a thread that waits in an event loop.
pub struct Mailbox<T> {
    sender: mpsc::Sender<T>,
    pub doorbell: Doorbell,
}

pub struct Inbox<T> {
    pub receiver: mpsc::Receiver<T>,
    pub doorbell: Doorbell,
}

impl<T> Mailbox<T> {
    pub fn new() -> io::Result<(Self, Inbox<T>)> {
        let ((sender, receiver), doorbell) = (mpsc::channel(), Doorbell::new()?);
        Ok((Self { sender, doorbell: doorbell.clone() }, Inbox { receiver, doorbell }))
    }

    /// Queues a message without ringing. A thread is gone only when the server is stopping.
    pub fn queue(&self, message: T) {
        let _ = self.sender.send(message);
    }

    /// Queues the messages and rings once.
    #[inline]
    pub fn send(&self, messages: impl IntoIterator<Item = T>) {
        if messages.into_iter().map(|message| self.queue(message)).count() > 0 {
            self.doorbell.ring();
        }
    }
}

pub enum ControlMail {
    Space(SpaceId, ToControl),
    Server(ToServer),
}

impl Mailbox<ControlMail> {
    pub fn tell(&self, space: SpaceId, mail: ToControl) {
        self.send([ControlMail::Space(space, mail)]);
    }

    pub fn tell_server(&self, mail: ToServer) {
        self.send([ControlMail::Server(mail)]);
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), doorbell: self.doorbell.clone() }
    }
}

/// Set before each thread's doorbell is rung for the last time.
#[derive(Clone, Debug, Default)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    pub fn is_due(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

/// Dropping this stops the threads and waits for them.
#[derive(Debug, Default)]
pub struct Threads {
    stop: Stop,
    doorbells: Vec<Doorbell>,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    pub fn spawn(
        &mut self,
        name: &str,
        doorbell: Option<Doorbell>,
        run: impl FnOnce(&Stop) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let stop = self.stop.clone();
        let handle = std::thread::Builder::new().name(name.into()).spawn(move || {
            // With one thread gone, the others would renew leases on locks that nobody serves.
            if catch_unwind(AssertUnwindSafe(|| run(&stop).expect("the event loop failed")))
                .is_err()
            {
                std::process::abort();
            }
        })?;
        self.doorbells.extend(doorbell);
        self.handles.push(handle);
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop.0.store(true, Ordering::Release);
        self.doorbells.iter().for_each(Doorbell::ring);
        self.handles.drain(..).for_each(|handle| handle.join().expect("a panic aborts"));
    }
}
