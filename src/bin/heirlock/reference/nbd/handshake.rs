//! From the greeting to the choice of an export.

use std::io;
use std::time::Duration;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Unaligned};

use super::REQUEST_BYTES_MAX;
use crate::reference::net::{Reader, Writer, invalid};

const OPTION_MAGIC: [u8; 8] = *b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x3e889045565a9;
const FIXED_NEWSTYLE: u32 = 1 << 0;
const NO_ZEROES: u32 = 1 << 1;
/// HAS_FLAGS, SEND_FLUSH, SEND_FUA, SEND_TRIM, SEND_WRITE_ZEROES and CAN_MULTI_CONN.
const TRANSMISSION_FLAGS: u16 = 1 << 0 | 1 << 2 | 1 << 3 | 1 << 5 | 1 << 6 | 1 << 8;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
const REP_ERR_INVALID: u32 = 1 << 31 | 3;

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

/// A name is at most 4,096 bytes.
const OPTION_BYTES_MAX: usize = 8192;
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(FromBytes, Unaligned)]
#[repr(C)]
struct OptionHeader {
    magic: [u8; 8],
    option: U32,
    length: U32,
}

/// Says whether the client goes on to use the export.
pub async fn negotiate(reader: &mut Reader, writer: &Writer, size: u64) -> io::Result<bool> {
    tokio::time::timeout(TIMEOUT, answer_options(reader, writer, size)).await?
}

async fn answer_options(reader: &mut Reader, writer: &Writer, size: u64) -> io::Result<bool> {
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    send(writer, &[b"NBDMAGIC", &OPTION_MAGIC, &(offered as u16).to_be_bytes()]).await?;
    let taken = reader.read::<U32>().await?.get();
    if taken & !offered != 0 {
        return Err(invalid("unknown NBD client flags"));
    }
    let export = [&U64::new(size).to_bytes()[..], &TRANSMISSION_FLAGS.to_be_bytes()].concat();
    loop {
        let OptionHeader { magic, option, length } = reader.read().await?;
        if magic != OPTION_MAGIC || length.get() as usize > OPTION_BYTES_MAX {
            return Err(invalid("a malformed NBD option"));
        }
        let data = reader.take(length.get() as usize).await?;
        let reply = async |kind: u32, data: &[u8]| {
            let header = [option.get(), kind, data.len() as u32].map(u32::to_be_bytes);
            send(writer, &[&REPLY_MAGIC.to_be_bytes(), header.as_flattened(), data]).await
        };
        match option.get() {
            OPT_EXPORT_NAME => {
                let padding = if taken & NO_ZEROES == 0 { &[0; 124][..] } else { &[] };
                return send(writer, &[&export, padding]).await.map(|()| true);
            }
            OPT_ABORT => return reply(REP_ACK, &[]).await.map(|()| false),
            OPT_LIST if data.is_empty() => {
                reply(REP_SERVER, &0_u32.to_be_bytes()).await?;
                reply(REP_ACK, &[]).await?;
            }
            OPT_INFO | OPT_GO if is_info_request(&data) => {
                // Any alignment will do, but reads from the store are of whole pages.
                let sizes = [1, 4096, REQUEST_BYTES_MAX].map(|it| (it as u32).to_be_bytes());
                reply(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &export[..]].concat()).await?;
                reply(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()].concat())
                    .await?;
                reply(REP_ACK, &[]).await?;
                if option == OPT_GO {
                    return Ok(true);
                }
            }
            OPT_LIST | OPT_INFO | OPT_GO => reply(REP_ERR_INVALID, &[]).await?,
            _ => reply(REP_ERR_UNSUP, &[]).await?,
        }
    }
}

async fn send(writer: &Writer, parts: &[&[u8]]) -> io::Result<()> {
    writer.queue(&parts.concat(), bytes::Bytes::new());
    writer.room().await;
    if writer.has_hung_up() { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
}

/// A name and a list of two-byte items, each after its length.
fn is_info_request(data: &[u8]) -> bool {
    let check = || {
        let (name_bytes, rest) = data.split_first_chunk()?;
        let (count, items) =
            rest.get(u32::from_be_bytes(*name_bytes) as usize..)?.split_first_chunk()?;
        Some(items.len() == 2 * usize::from(u16::from_be_bytes(*count)))
    };
    check() == Some(true)
}
