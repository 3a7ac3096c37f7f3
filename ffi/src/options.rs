//! The terms of a session, in a struct that can grow.

use std::ffi::{OsStr, c_char, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use heirlock::{Backup, Client, ClientBuilder, Config, Encryption, Error, Keys, Pending};

use crate::argument::{array, invalid, output_array, required, string};
use crate::client::heirlock_cluster_id;
use crate::failure::{Failure, Outcome, boundary};
use crate::flush::{
    heirlock_deferred_flush_hook, heirlock_flush_hook, heirlock_invalidate_hook, with_flush_hook,
    with_invalidate_hook,
};
use crate::result::{HEIRLOCK_UNSUPPORTED, heirlock_result};

/// Who has a session's unflushed writes if it fails: a node's number, which may be its own, or
/// one of `HEIRLOCK_BACKUP_*`.
pub type heirlock_backup = u64;

/// Nobody. Locks held for writing are marked as unrecovered and handed on at once.
pub const HEIRLOCK_BACKUP_NONE: heirlock_backup = 0;
/// There are no unflushed writes, so a failure leaves nothing to recover and no mark.
pub const HEIRLOCK_BACKUP_WRITE_THROUGH: heirlock_backup = 0x1_0000_0000;

/// Keep no idle locks, whatever `cache_capacity` says.
pub const HEIRLOCK_OPTION_NO_CACHE: u32 = 1;
// 2 stays unused: the tests of released versions pass it as a flag that no library knows.
/// Refuse a server that does not encrypt. It takes a `key_file`.
pub const HEIRLOCK_OPTION_REQUIRE_ENCRYPTION: u32 = 4;
/// Prove the keys but do not encrypt, for a trusted fabric.
pub const HEIRLOCK_OPTION_PLAINTEXT: u32 = 8;

const ENCRYPTION_FLAGS: u32 = HEIRLOCK_OPTION_REQUIRE_ENCRYPTION | HEIRLOCK_OPTION_PLAINTEXT;

/// That of the first release.
const SIZE_MIN: usize = offset_of!(heirlock_options, on_invalidate);
/// Tells a newer caller's struct from one that was never initialised.
const SIZE_MAX: usize = 4096;

/// The terms of a session. Start with `heirlock_options_init`. Zero is the default of every field
/// but `size` and `servers`. Later versions add fields at the end.
// A new field must leave no padding.
#[repr(C)]
pub struct heirlock_options {
    /// `sizeof(heirlock_options)`, as the caller was compiled.
    pub size: u32,
    /// `HEIRLOCK_OPTION_*` bits.
    pub flags: u32,
    /// This session's backup. By default there is none.
    pub backup: heirlock_backup,
    /// The node to join as, which has one session at a time. By default a temporary one.
    pub node: u32,
    /// How long the session outlives its last heartbeat: 50 to 60,000. By default 3,000.
    pub lease_ms: u32,
    /// Asks to be evicted if it keeps another session waiting for this long, by rule S2 in
    /// docs/semantics.md. By default a recall may take any time.
    pub recall_timeout_ms: u32,
    /// How long joining may take, by default 5,000, or `connect_limit_ms`. Waiting for an earlier life
    /// of the node to end takes as long as its lease instead.
    pub connect_timeout_ms: u32,
    /// How many idle locks to keep. By default 65,536.
    pub cache_capacity: usize,
    /// `tcp://HOST:PORT`, `rdma://HOST:PORT`, `unix://PATH` or `HOST:PORT`, or several with commas between.
    pub servers: *const c_char,
    /// A file from `heirlock keygen`. It is read again when a server knows none of its keys.
    pub key_file: *const c_char,
    /// The flush hook. Set this or the next, or neither.
    pub on_flush: heirlock_flush_hook,
    /// The flush hook of a host with I/O of its own.
    pub on_flush_deferred: heirlock_deferred_flush_hook,
    /// The hook's first argument. See `heirlock_client_free` for how long it must last.
    pub flush_user: *mut c_void,
    /// The invalidation hook.
    pub on_invalidate: heirlock_invalidate_hook,
    /// Its first argument, which must last as long as `flush_user`.
    pub invalidate_user: *mut c_void,
    /// When `heirlock_connect` gets `HEIRLOCK_TIMEOUT`, whatever it waits for, an earlier life of
    /// the node included. It then ends as if cancelled. By default never.
    pub connect_limit_ms: u32,
    /// When each `heirlock_close` gets `HEIRLOCK_TIMEOUT`. By default never.
    pub close_limit_ms: u32,
    /// When each `heirlock_abandon` gets `HEIRLOCK_TIMEOUT`. By default never.
    pub abandon_limit_ms: u32,
    /// For how many microseconds a blocking call on a lock polls for the answer before it sleeps,
    /// which saves the wake-up and keeps a core busy. By default, and over RDMA, it sleeps at once.
    pub spin_us: u32,
    /// Passes over any server that is not of this cluster. By default any cluster will do.
    pub cluster: heirlock_cluster_id,
    /// The space to join, which an operator must have made. Null is the space `default`.
    pub space: *const c_char,
}

#[derive(Clone, Copy)]
pub(crate) struct TimeLimits {
    pub connect: Option<Duration>,
    pub close: Option<Duration>,
    pub abandon: Option<Duration>,
}

pub(crate) fn within<T: 'static>(
    operation: Pending<Result<T, Error>>,
    limit: Option<Duration>,
) -> Pending<Result<T, Error>> {
    match limit {
        Some(limit) => operation.timeout(limit),
        None => operation,
    }
}

/// Sets the defaults, and `size`, which is `sizeof *options`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_options_init(
    options: *mut heirlock_options,
    size: usize,
) -> heirlock_result {
    boundary(|| {
        check_size(size)?;
        // SAFETY: the header asks for `size` bytes.
        let bytes = unsafe { output_array(options.cast::<u8>(), size, "options") }?;
        let contents = (size as u32).to_ne_bytes().into_iter().chain(std::iter::repeat(0));
        bytes.iter_mut().zip(contents).for_each(|(byte, content)| _ = byte.write(content));
        Ok(())
    })
}

fn check_size(size: usize) -> Outcome {
    if (SIZE_MIN..=SIZE_MAX).contains(&size) {
        return Ok(());
    }
    Err(invalid(format_args!(
        "the options cannot have {size} bytes; call heirlock_options_init(&options, sizeof options)"
    )))
}

/// The fields that an older caller lacks are zero.
///
/// # Safety
/// `options` is null, or has as many bytes as its first field says.
unsafe fn read(options: *const heirlock_options) -> Outcome<heirlock_options> {
    // SAFETY: even the shortest struct has its first field.
    let size = *required(unsafe { options.cast::<u32>().as_ref() }, "options")? as usize;
    check_size(size)?;
    let (bytes, known_size) = (options.cast::<u8>(), size.min(size_of::<heirlock_options>()));
    let mut known = MaybeUninit::<heirlock_options>::zeroed();
    // SAFETY: it has `size` bytes, and zeros are a value of every field.
    let (known, unknown) = unsafe {
        bytes.copy_to_nonoverlapping(known.as_mut_ptr().cast(), known_size);
        (known.assume_init(), array(bytes.add(known_size), size - known_size, "options")?)
    };
    if known.flags & !(HEIRLOCK_OPTION_NO_CACHE | ENCRYPTION_FLAGS) != 0
        || unknown.iter().any(|&byte| byte != 0)
    {
        let version = env!("CARGO_PKG_VERSION");
        let message =
            format!("libheirlock {version} does not know an option that is set; upgrade it");
        return Err(Failure::new(HEIRLOCK_UNSUPPORTED, message));
    }
    Ok(known)
}

/// Copies all that it needs.
///
/// # Safety
/// `options` is null, or it and its strings and hooks are as the header describes them.
pub(crate) unsafe fn builder(
    options: *const heirlock_options,
) -> Outcome<(ClientBuilder, TimeLimits)> {
    // SAFETY: the caller vouches for the struct.
    let options = unsafe { read(options) }?;
    // SAFETY: the caller vouches for the strings.
    let (servers, key_file) = unsafe { (string(options.servers), string(options.key_file)) };
    let servers = required(servers, "options->servers")?.to_string_lossy();
    let mut config = Config::new(servers).backup(checked_backup(options.backup)?);
    // SAFETY: as for the other strings.
    if let Some(space) = unsafe { string(options.space) } {
        config = config.space(space.to_string_lossy());
    }
    if options.node != 0 {
        config = config.node(options.node);
    }
    if let Some(lease) = duration(options.lease_ms) {
        config = config.lease(lease);
    }
    if let Some(timeout) = duration(options.recall_timeout_ms) {
        config = config.recall_timeout(timeout);
    }
    if let Some(timeout) = duration(options.connect_timeout_ms) {
        config = config.connect_timeout(timeout);
    }
    if let cluster @ 1.. = u128::from(options.cluster.high) << 64 | u128::from(options.cluster.low)
    {
        config = config.cluster(cluster);
    }
    if let Some(path) = key_file {
        let keys = Keys::from_file(OsStr::from_bytes(path.to_bytes()));
        config = config.keys(keys.map_err(Error::from)?);
    }
    config = config.encryption(match options.flags & ENCRYPTION_FLAGS {
        0 => Encryption::Preferred,
        HEIRLOCK_OPTION_REQUIRE_ENCRYPTION => Encryption::Required,
        HEIRLOCK_OPTION_PLAINTEXT => Encryption::Off,
        _ => {
            return Err(invalid(format_args!(
                "HEIRLOCK_OPTION_REQUIRE_ENCRYPTION and HEIRLOCK_OPTION_PLAINTEXT contradict each other; set one of them"
            )));
        }
    });
    let mut builder = Client::builder(config).spin(Duration::from_micros(options.spin_us.into()));
    if options.flags & HEIRLOCK_OPTION_NO_CACHE != 0 {
        builder = builder.cache_capacity(0);
    } else if options.cache_capacity != 0 {
        builder = builder.cache_capacity(options.cache_capacity);
    }
    // SAFETY: the caller vouches for the hooks.
    let builder = unsafe {
        builder = with_invalidate_hook(builder, options.on_invalidate, options.invalidate_user);
        with_flush_hook(builder, options.on_flush, options.on_flush_deferred, options.flush_user)
    }?;
    let limits = TimeLimits {
        connect: duration(options.connect_limit_ms),
        close: duration(options.close_limit_ms),
        abandon: duration(options.abandon_limit_ms),
    };
    Ok((builder, limits))
}

fn duration(milliseconds: u32) -> Option<Duration> {
    (milliseconds != 0).then(|| Duration::from_millis(milliseconds.into()))
}

pub(crate) fn checked_backup(backup: heirlock_backup) -> Outcome<Backup> {
    match backup {
        HEIRLOCK_BACKUP_NONE => Ok(Backup::None),
        HEIRLOCK_BACKUP_WRITE_THROUGH => Ok(Backup::WriteThrough),
        node => node.try_into().map(Backup::Node).map_err(|_| {
            invalid(format_args!("{node} is no backup; use a node or one of HEIRLOCK_BACKUP_*"))
        }),
    }
}
