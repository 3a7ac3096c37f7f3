//! A device that keeps nothing, and holds the server to its promises.

use bytes::Bytes;

use crate::reference::nbd::{Device, Failure};
use crate::reference::patch::Content;

/// More than the longest request, so that both bounds matter.
const SIZE: u64 = 1 << 30;
const REQUEST_BYTES_MAX: usize = 32 << 20;

pub struct Strict;

fn check(offset: u64, length: usize) -> Result<(), Failure> {
    assert!(offset <= SIZE && length as u64 <= SIZE - offset, "{length} bytes at {offset}");
    if offset % 2 == 1 { Err(Failure::Io) } else { Ok(()) }
}

impl Device for Strict {
    fn size(&self) -> u64 {
        SIZE
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Vec<Bytes>, Failure> {
        assert!(length <= REQUEST_BYTES_MAX, "a read of {length} bytes");
        check(offset, length).map(|()| vec![Bytes::new()])
    }

    async fn write(
        &self,
        offset: u64,
        content: Content,
        _: bool,
        is_abandoned: &impl Fn() -> bool,
    ) -> Result<(), Failure> {
        assert!(!matches!(&content, Content::Data(data) if data.len() > REQUEST_BYTES_MAX));
        check(offset, content.len())?;
        if is_abandoned() { Err(Failure::ShuttingDown) } else { Ok(()) }
    }

    async fn flush(&self) -> Result<(), Failure> {
        Ok(())
    }
}
