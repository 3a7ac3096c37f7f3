//! The store's two files: the raw volume, and beside it the highest token of each stripe.

use std::cell::Cell;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use tokio::sync::Mutex;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use super::Volume;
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
    data: DurableFile,
    tokens: DurableFile,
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
        // A killed store may have raised a fence that it never made durable.
        tokens.sync_all()?;
        let volume = Volume { id: header.volume.get(), bytes };
        Ok(Self { volume, data: DurableFile::new(data), tokens: DurableFile::new(tokens) })
    }

    /// Notes a token durably, and returns the stripe's highest.
    pub async fn raise_fence(&self, stripe: Stripe, token: u64) -> io::Result<u64> {
        let stored = self.tokens.read(token_offset(stripe), size_of::<u64>()).await?;
        let highest = U64::read_from_bytes(&stored).expect("the size is right").get();
        if token > highest {
            self.tokens
                .write(token_offset(stripe), Bytes::copy_from_slice(&token.to_le_bytes()))
                .await?;
        }
        Ok(highest.max(token))
    }

    pub async fn read(&self, stripe: Stripe) -> io::Result<Bytes> {
        self.data.read(stripe * STRIPE_BYTES as u64, self.volume.stripe_bytes(stripe)).await
    }

    pub async fn write(&self, stripe: Stripe, data: Bytes) -> io::Result<()> {
        self.data.write(stripe * STRIPE_BYTES as u64, data).await
    }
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

/// A file whose writes finish only once they are durable. Those that wait together share a sync.
struct DurableFile {
    file: tokio_uring::fs::File,
    written: Cell<u64>,
    /// How many of the writes are durable.
    synced: Mutex<u64>,
    /// After a failed sync the kernel may have dropped the pages, and a second would succeed.
    failed: Cell<bool>,
}

impl DurableFile {
    fn new(file: fs::File) -> Self {
        let file = tokio_uring::fs::File::from_std(file);
        Self { file, written: Cell::new(0), synced: Mutex::new(0), failed: Cell::new(false) }
    }

    async fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        self.check()?;
        let (outcome, bytes) = self.file.read_exact_at(vec![0; length], offset).await;
        outcome.map(|()| bytes.into())
    }

    async fn write(&self, offset: u64, bytes: Bytes) -> io::Result<()> {
        self.file.write_all_at(bytes, offset).await.0?;
        let ours = self.written.get() + 1;
        self.written.set(ours);
        let mut synced = self.synced.lock().await;
        if *synced < ours {
            self.check()?;
            let covered = self.written.get();
            self.file.sync_data().await.inspect_err(|_| self.failed.set(true))?;
            *synced = covered;
        }
        Ok(())
    }

    fn check(&self) -> io::Result<()> {
        match self.failed.get() {
            true => Err(io::Error::other("a sync has failed; mend the disk and restart the store")),
            false => Ok(()),
        }
    }
}
