//! Stands in for the module in a build without the `rdma` feature, so that its users need no
//! conditions. Nothing here can be made: asking for RDMA gives an error that names the remedy.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use super::{Sizing, StreamEvent, StreamKey};

fn absent<T>() -> io::Result<T> {
    Err(io::Error::other("this build has no RDMA; build with `--features rdma`, or use TCP"))
}

pub enum Channel {}
pub enum Incoming {}
pub enum Fabric {}
pub enum Listener {}

impl Incoming {
    pub fn origin(&self) -> Option<crate::model::Origin> {
        match *self {}
    }
}

impl Fabric {
    pub fn new(_: Sizing) -> io::Result<Self> {
        absent()
    }
    pub fn channel(&self) -> Arc<Channel> {
        match *self {}
    }
    pub fn connect(&mut self, _: SocketAddr, _: usize) -> io::Result<StreamKey> {
        match *self {}
    }
    pub fn accept(&mut self, _: Incoming, _: Instant) -> io::Result<StreamKey> {
        match *self {}
    }
    pub fn has_work(&mut self) -> bool {
        match *self {}
    }
    pub fn prepare_to_sleep(&mut self) -> bool {
        match *self {}
    }
    pub fn read_events(&mut self) {}
    pub fn poll(&mut self, _: impl FnMut(StreamKey, StreamEvent<'_>)) {}
    pub fn write(&mut self, _: StreamKey, _: &[u8], _: bool) -> usize {
        match *self {}
    }
    pub fn close(&mut self, _: StreamKey, _: &[u8]) {}
}

impl AsFd for Fabric {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}

impl Listener {
    pub fn bind(_: SocketAddr) -> io::Result<Self> {
        absent()
    }
    pub fn address(&self) -> SocketAddr {
        match *self {}
    }
    pub fn is_listening(&self) -> bool {
        match *self {}
    }
    pub fn prepare(&self, _: &mut Fabric) -> io::Result<()> {
        match *self {}
    }
    pub fn next_request(&mut self, _: &[Arc<Channel>]) -> Option<(usize, Incoming)> {
        match *self {}
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}
