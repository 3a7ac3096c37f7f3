//! Requests and their replies, several in flight.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Semaphore;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Unaligned};

use super::{Device, Failure, REQUEST_BYTES_MAX};
use crate::reference::net::{Reader, Writer, invalid};

const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;
const FLAG_FUA: u16 = 1 << 0;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISCONNECT: u16 = 2;
const CMD_FLUSH: u16 = 3;

/// What one connection's requests may add up to before it is read no further.
const IN_FLIGHT_BYTES_MAX: usize = REQUEST_BYTES_MAX;
/// What each counts for at least, which allows 128.
const REQUEST_WEIGHT_MIN: usize = IN_FLIGHT_BYTES_MAX / 128;

#[derive(FromBytes, Unaligned)]
#[repr(C)]
struct Request {
    magic: U32,
    flags: U16,
    command: U16,
    cookie: [u8; 8],
    offset: U64,
    length: U32,
}

pub async fn serve(
    mut reader: Reader,
    writer: Rc<Writer>,
    device: Rc<impl Device>,
) -> io::Result<()> {
    let room = Arc::new(Semaphore::new(IN_FLIGHT_BYTES_MAX));
    loop {
        let request: Request = reader.read().await?;
        let (length, is_write) = (request.length.get() as usize, request.command == CMD_WRITE);
        if request.magic != REQUEST_MAGIC || is_write && length > REQUEST_BYTES_MAX {
            return Err(invalid("a malformed or oversized NBD request"));
        }
        if request.command == CMD_DISCONNECT {
            // What was asked before is still to be answered.
            let all_places = room.acquire_many(IN_FLIGHT_BYTES_MAX as u32).await;
            return all_places.map(drop).map_err(io::Error::other);
        }
        let weight = length.clamp(REQUEST_WEIGHT_MIN, IN_FLIGHT_BYTES_MAX) as u32;
        let place = room.clone().acquire_many_owned(weight).await;
        let data = reader.take(if is_write { length } else { 0 }).await?;
        let (writer, device) = (writer.clone(), device.clone());
        tokio_uring::spawn(async move {
            let outcome = carry_out(&*device, &request, data, &writer).await;
            let header = [REPLY_MAGIC, outcome.as_ref().err().map_or(0, |&it| it as u32)]
                .map(u32::to_be_bytes);
            let mut parts = vec![header.as_flattened(), &request.cookie];
            parts.extend(outcome.iter().flatten().map(|piece| &piece[..]));
            // If this fails, so does the next read.
            let _ = writer.send(&parts).await;
            drop(place);
        });
    }
}

async fn carry_out(
    device: &impl Device,
    request: &Request,
    data: Bytes,
    writer: &Writer,
) -> Result<Vec<Bytes>, Failure> {
    let (offset, length) = (request.offset.get(), request.length.get() as usize);
    let is_within = offset.checked_add(length as u64).is_some_and(|end| end <= device.size());
    match request.command.get() {
        _ if request.flags.get() & !FLAG_FUA != 0 => Err(Failure::Invalid),
        CMD_READ if is_within && length <= REQUEST_BYTES_MAX => device.read(offset, length).await,
        CMD_WRITE if is_within => {
            device.write(offset, data, &|| writer.has_hung_up()).await.map(|()| Vec::new())
        }
        CMD_WRITE => Err(Failure::NoSpace),
        // Every write is safe once it is answered, so neither this nor FUA has anything to add.
        CMD_FLUSH => Ok(Vec::new()),
        _ => Err(Failure::Invalid),
    }
}
