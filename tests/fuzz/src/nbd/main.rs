//! A client's bytes through the cache node's NBD server, which is compiled in from its source.
#![no_main]

mod device;
mod reference;

// The server spawns its tasks through this name, and here they need no ring.
extern crate self as tokio_uring;
use tokio::task::spawn_local as spawn;

use std::rc::Rc;

use tokio::runtime::{Builder, Runtime};
use tokio::task::LocalSet;

thread_local! {
    static RUNTIME: Runtime = Builder::new_current_thread().enable_time().build().unwrap();
    /// The server's signature asks for one. Nothing is accepted from it.
    static LISTENER: std::net::TcpListener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    reference::net::INPUT.set(input.to_vec().into());
    let listener = LISTENER.with(|it| it.try_clone().unwrap());
    let tasks = LocalSet::new();
    tasks.spawn_local(reference::nbd::serve(listener, Rc::new(device::Strict)));
    RUNTIME.with(|runtime| runtime.block_on(tasks));
});
