//! The store's two files: the raw volume, and beside it the highest token of each stripe.

use std::cell::Cell;
use std::fs;
use std::io::{self, BufReader, ErrorKind, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use super::Volume;
use crate::reference::patch::{Content, Patch};
use crate::reference::{STRIPE_BYTES, Stripe};

/// The last byte is the format version.
const MAGIC: [u8; 8] = *b"HLFENCE1";
/// A store that has just been killed keeps its lock until the kernel has torn its ring down.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Starts the token file. A little-endian `u64` per stripe follows.
#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    volume: U32,
    stripe_bytes: U32,
    volume_bytes: U64,
}

pub struct Files {
    pub volume: Volume,
    /// The highest token of all, and its stripe.
    pub highest_fence: Cell<(u64, Stripe)>,
    data: File,
    tokens: File,
}

impl Files {
    pub fn open(path: &Path, bytes: Option<u64>) -> anyhow::Result<Self> {
        let mut options = fs::File::options();
        options.read(true).write(true).create(bytes.is_some());
        let data = options
            .open(path)
            .with_context(|| format!("cannot open {path:?} (a new volume needs --size)"))?;
        let give_up_at = Instant::now() + LOCK_TIMEOUT;
        while data.try_lock().is_err() {
            ensure!(Instant::now() < give_up_at, "another store is using {path:?}; stop it first");
            std::thread::sleep(Duration::from_millis(5));
        }
        let tokens_path = with_suffix(path, ".tokens");
        let bytes = match (data.metadata()?.len(), bytes) {
            // Under its old id, running nodes would take the zeros for their data.
            (0, _) if tokens_path.exists() => {
                bail!("{path:?} has lost its data; restore it, or remove {tokens_path:?} too")
            }
            (0, None | Some(0)) => bail!("{path:?} is empty; give it a --size"),
            (0, Some(wanted)) => {
                data.set_len(wanted).and_then(|()| data.sync_all()).map(|()| wanted)?
            }
            (found, Some(wanted)) if found != wanted => {
                bail!("{path:?} has {found} bytes, not {wanted}; correct --size or leave it out")
            }
            (found, _) => found,
        };

        let tokens = match options.create(false).open(&tokens_path) {
            Err(error) if error.kind() == ErrorKind::NotFound => create_tokens(&tokens_path, bytes),
            opened => opened,
        };
        let tokens = tokens.with_context(|| format!("cannot open {tokens_path:?}"))?;
        let mut header = Header::new_zeroed();
        let is_whole = tokens.read_exact_at(header.as_mut_bytes(), 0).is_ok()
            && (header.magic, header.stripe_bytes.get() as usize) == (MAGIC, STRIPE_BYTES)
            && (header.volume_bytes.get(), tokens.metadata()?.len())
                == (bytes, tokens_length(bytes));
        ensure!(
            is_whole,
            "{tokens_path:?} is damaged or another volume's; stop every cache node, then remove it"
        );
        // A killed store may have left a fence or data that it never made durable.
        tokens.sync_all()?;
        data.sync_data()?;
        // So that reads, which raise fences, go on when the disk is full.
        if let Err(error) = fallocate(&tokens, FallocateFlags::empty(), 0, tokens_length(bytes)) {
            tracing::warn!(%error, "cannot set room aside for the tokens; on a full disk, reads may wait");
        }
        let (volume, highest_fence) =
            (Volume { id: header.volume.get(), bytes }, highest_fence(&tokens, bytes)?);
        Ok(Self {
            volume,
            highest_fence: highest_fence.into(),
            data: File::new(data)?,
            tokens: File::new(tokens)?,
        })
    }

    pub fn fence(&self, stripe: Stripe) -> io::Result<u64> {
        let mut token = [0; size_of::<u64>()];
        self.tokens.plain.read_exact_at(&mut token, token_offset(stripe))?;
        Ok(u64::from_le_bytes(token))
    }

    pub fn raise_fence(&self, stripe: Stripe, token: u64) -> io::Result<()> {
        self.tokens.for_writing().write_all_at(&token.to_le_bytes(), token_offset(stripe))?;
        self.highest_fence.update(|highest| highest.max((token, stripe)));
        Ok(())
    }

    pub async fn read(&self, stripe: Stripe, range: Range<usize>) -> io::Result<Bytes> {
        let offset = stripe * STRIPE_BYTES as u64 + range.start as u64;
        let (outcome, bytes) =
            self.data.ringed.read_exact_at(Vec::with_capacity(range.len()), offset).await;
        outcome.map(|()| bytes.into())
    }

    pub fn write(&self, stripe: Stripe, patch: &Patch) -> io::Result<()> {
        let (file, punch) =
            (self.data.for_writing(), FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE);
        for (start, content) in patch.extents() {
            let offset = stripe * STRIPE_BYTES as u64 + *start as u64;
            if let Content::Hole(length) = *content {
                match fallocate(file, punch, offset, length as u64) {
                    Ok(()) => continue,
                    Err(Errno::OPNOTSUPP) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            file.write_all_at(&content.to_bytes(), offset)?;
        }
        Ok(())
    }

    /// Makes all that has been written so far durable.
    pub async fn sync(&self) -> io::Result<()> {
        let (data, tokens) = tokio::join!(self.data.sync(), self.tokens.sync());
        data.and(tokens)
    }
}

fn highest_fence(mut tokens: &fs::File, volume_bytes: u64) -> io::Result<(u64, Stripe)> {
    tokens.seek(io::SeekFrom::Start(token_offset(0)))?;
    let (mut tokens, mut token) = (BufReader::new(tokens), [0; size_of::<u64>()]);
    (0..volume_bytes.div_ceil(STRIPE_BYTES as u64)).try_fold((0, 0), |highest, stripe| {
        tokens.read_exact(&mut token)?;
        Ok(std::cmp::max(highest, (u64::from_le_bytes(token), stripe)))
    })
}

fn token_offset(stripe: Stripe) -> u64 {
    size_of::<Header>() as u64 + stripe * size_of::<u64>() as u64
}

fn tokens_length(volume_bytes: u64) -> u64 {
    token_offset(volume_bytes.div_ceil(STRIPE_BYTES as u64))
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Under another name first, so that a crash leaves none or a whole one.
fn create_tokens(path: &Path, volume_bytes: u64) -> io::Result<fs::File> {
    let header = Header {
        magic: MAGIC,
        volume: fastrand::u32(1..).into(),
        stripe_bytes: (STRIPE_BYTES as u32).into(),
        volume_bytes: volume_bytes.into(),
    };
    let draft = with_suffix(path, ".new");
    let file =
        fs::File::options().read(true).write(true).create(true).truncate(true).open(&draft)?;
    file.write_all_at(header.as_bytes(), 0)?;
    file.set_len(tokens_length(volume_bytes))?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    fs::File::open(std::path::absolute(path)?.parent().expect("it is a file"))?.sync_all()?;
    Ok(file)
}

/// Writes go straight to the kernel's cache, so nothing can come between a fence and its write.
/// What waits for the disk goes through the ring.
struct File {
    plain: fs::File,
    ringed: tokio_uring::fs::File,
    is_written: Cell<bool>,
}

impl File {
    fn new(plain: fs::File) -> io::Result<Self> {
        let ringed = tokio_uring::fs::File::from_std(plain.try_clone()?);
        Ok(Self { plain, ringed, is_written: Cell::new(false) })
    }

    fn for_writing(&self) -> &fs::File {
        self.is_written.set(true);
        &self.plain
    }

    async fn sync(&self) -> io::Result<()> {
        if self.is_written.take() { self.ringed.sync_data().await } else { Ok(()) }
    }
}
