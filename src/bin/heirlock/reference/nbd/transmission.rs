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
use crate::reference::patch::Content;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;
const FLAG_FUA: u16 = 1 << 0;
const FLAG_NO_HOLE: u16 = 1 << 1;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISCONNECT: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_WRITE_ZEROES: u16 = 6;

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
            writer.queue(header.as_flattened(), Bytes::new());
            writer.queue(&request.cookie, Bytes::new());
            outcome.into_iter().flatten().for_each(|piece| writer.queue(&[], piece));
            writer.room().await;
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
    let (command, flags) = (request.command.get(), request.flags.get());
    let allowed = FLAG_FUA | if command == CMD_WRITE_ZEROES { FLAG_NO_HOLE } else { 0 };
    let content = match command {
        _ if flags & !allowed != 0 => return Err(Failure::Invalid),
        CMD_READ if is_within && length <= REQUEST_BYTES_MAX => {
            return device.read(offset, length).await;
        }
        CMD_FLUSH => return device.flush().await.map(|()| Vec::new()),
        CMD_WRITE | CMD_WRITE_ZEROES if !is_within => return Err(Failure::NoSpace),
        CMD_WRITE => Content::Data(data),
        CMD_WRITE_ZEROES if flags & FLAG_NO_HOLE != 0 => Content::Zeros(length),
        CMD_WRITE_ZEROES | CMD_TRIM if is_within => Content::Hole(length),
        _ => return Err(Failure::Invalid),
    };
    let is_forced = flags & FLAG_FUA != 0;
    device.write(offset, content, is_forced, &|| writer.has_hung_up()).await.map(|()| Vec::new())
}
