//! Every bound and default, in one place. `docs/limits.md` states them for operators.

use std::time::Duration;

pub const LEASE_MIN: Duration = Duration::from_millis(50);
pub const LEASE_MAX: Duration = Duration::from_secs(60);
pub const LEASE_DEFAULT: Duration = Duration::from_secs(3);
/// A client distrusts this fraction of its lease, which covers clocks up to 1.5 % apart in rate.
pub const DRIFT_MARGIN_DIVISOR: u32 = 64;

pub const SHARDS_MAX: usize = 256;
pub const SPACE_NAME_BYTES_MAX: usize = 63;
/// Locks that one session holds or asks for.
pub const LOCKS_PER_SESSION_MAX: usize = 1 << 25;
/// Requests and claims that wait on one lock with ranges, at its shard or among a `Client`'s users.
pub const RANGE_WAITERS_MAX: usize = 8192;
/// Releases and downgrades that a client has sent to one shard and not had confirmed.
pub const UNCONFIRMED_MAX: usize = 1 << 25;
/// The body of a frame sent to a server.
pub const REQUEST_BODY_BYTES_MAX: usize = 1024;
/// Bytes that a client reads ahead of its application, per connection.
pub const CLIENT_INPUT_BYTES_MAX: usize = 1 << 20;

/// The absolute path of a Unix socket. The kernel has room for no more.
pub const SOCKET_PATH_BYTES_MAX: usize = 107;

pub const LABEL_BYTES_MAX: usize = 128;
pub const PUBLISHED_BYTES_MAX: usize = 256;
/// A longer name is not told to the server.
pub const LOCK_NAME_BYTES_MAX: usize = 255;
/// Names that a shard keeps, and a client for each shard.
pub const LOCK_NAMES_MAX: usize = 4096;
/// A session's unanswered questions about the members, and about each shard's locks.
pub const INQUIRIES_MAX: usize = 1024;
/// Unread notices beyond which a member that came and went unread is dropped from them.
pub const MEMBER_NOTICES_MAX: usize = 1 << 14;

pub const KEY_FILE_BYTES_MAX: usize = 64 << 10;
pub const KEYS_MAX: usize = 64;

/// Servers that a client remembers because another has named them.
pub const SERVERS_LEARNED_MAX: usize = 16;
/// Addresses that are kept for one host name.
pub const NAME_ADDRESSES_MAX: usize = 64;
/// The pause after a look-up of a name is a tenth of the lease, within these.
pub const LOOK_UP_PAUSE_MIN: Duration = Duration::from_millis(10);
pub const LOOK_UP_PAUSE_MAX: Duration = Duration::from_secs(1);
/// The same for a cache node's store or backup.
pub const PEER_LOOK_UP_PAUSE: Duration = Duration::from_millis(500);
/// The pause before a lookout is made again. It doubles while none lasts for the longest pause.
pub const LOOKOUT_BACKOFF_MIN: Duration = Duration::from_millis(10);
pub const LOOKOUT_BACKOFF_MAX: Duration = Duration::from_secs(5);

/// Idle locks that a `Client` keeps, unless it is told otherwise.
pub const CACHE_CAPACITY_DEFAULT: usize = 1 << 16;
/// Cached locks that a `Client` serves with no mutex. Any beyond take that of their shard.
pub const CACHE_CELLS_MAX: usize = 1 << 20;
/// Failures with unsettled marks that a client remembers before it asks which are still there.
pub const UNSETTLED_REVIEW_MIN: usize = 256;
/// Lock requests that may wait in a `Client`. Each shard has an equal part.
pub const CLIENT_WAITING_MAX: usize = 1 << 22;
/// Verdicts of one `Client` that the server has not answered.
pub const CLIENT_VERDICTS_MAX: usize = 1 << 14;
/// Unread notices of recalled inherited holds. Later ones are dropped; their guards still know.
pub const RECALL_NOTICES_MAX: usize = 1 << 16;
/// Commands, events, claims or evictions that a `Client`'s driver handles between two looks at
/// its sockets, so that bulk work cannot delay a heartbeat.
pub const DRIVER_SLICE: usize = 1024;
/// Deferred flushes that have begun and not finished. The rest queue, one per lock.
pub const FLUSHES_IN_FLIGHT_MAX: usize = 1024;
/// The pause after a flush's first failure. It doubles with each further one.
pub const FLUSH_BACKOFF_MIN: Duration = Duration::from_millis(10);
pub const FLUSH_BACKOFF_MAX: Duration = Duration::from_secs(1);
/// Failures of one flush in a row at which a waiting `release` or `close` reports the error.
pub const FLUSH_FAILURES_REPORTED: u32 = 5;

#[cfg(feature = "server")]
pub use server::*;

#[cfg(feature = "server")]
mod server {
    use std::time::Duration;

    /// How long a backup goes first, unless the server is told otherwise.
    pub const RECOVERY_PERIOD_DEFAULT: Duration = Duration::from_secs(8);
    pub const ETCD_LEASE_MIN: Duration = Duration::from_secs(1);
    pub const ETCD_LEASE_MAX: Duration = Duration::from_secs(600);
    /// Long enough for etcd to elect a leader of its own meanwhile, at its default timings.
    pub const ETCD_LEASE_DEFAULT: Duration = Duration::from_secs(5);
    pub const ADVERTISED_MAX: usize = 16;
    /// The pause between a server's look-ups of the names that it advertises.
    pub const ADVERTISED_LOOK_UP_PAUSE: Duration = Duration::from_secs(2);
    /// Standbys that are linked to the active server.
    pub const STANDBYS_MAX: usize = 16;
    /// Lookouts that a standby keeps: one for each session that there can be.
    pub const LOOKOUTS_MAX: usize = SESSIONS_MAX;
    /// How long the active server waits for a standby's word. A standby waits twice as long.
    pub const STANDBY_PATIENCE: Duration = Duration::from_millis(200);
    /// Changes of one shard that its standby has not acknowledged, at which background work waits.
    pub const STREAM_BYTES_PAUSE: u64 = 256 << 10;
    /// The same, at which the standby is given up.
    pub const STREAM_BYTES_MAX: u64 = 64 << 20;
    /// How long plain releases wait for a batch that has to go to the standby anyway.
    pub const STREAM_RELEASE_DELAY: Duration = Duration::from_millis(2);
    /// How long a server that is stopping waits for a standby to catch up and take over.
    pub const HAND_OVER_TIME_MAX: Duration = Duration::from_secs(10);
    /// Locks in one server, unless it is told otherwise.
    pub const LOCKS_DEFAULT: usize = 50_000_000;
    /// The most locks that a server can be told to allow.
    pub const LOCKS_MAX: usize = 1 << 30;
    /// Holds and marks on the ranges of one lock, at which it refuses requests.
    pub const RANGES_PER_LOCK_MAX: usize = 1 << 21;
    /// So many times that, at which a session's cuts of a range are counted.
    pub const RANGES_OVERSHOOT_MAX: usize = 8;
    /// Those cuts, after which each further one ends its connection.
    pub const EXCESS_CUTS_MAX: u16 = 1024;
    /// Pieces of a lock that a listing goes through.
    pub const LISTED_PIECES_MAX: usize = 4096;
    /// Other ranges that a grant grows over, in each direction.
    pub const GROWTH_RANGES_MAX: usize = 1024;
    /// A younger wait counts for no cycle, since the shards are not asked at the same instant.
    pub const CYCLE_AGE_MIN: Duration = Duration::from_millis(200);
    /// Waits that one shard reports for finding cycles: in all, on one lock, and of one request.
    pub const WAITS_REPORTED_MAX: usize = 1 << 14;
    pub const WAITS_PER_LOCK_MAX: usize = 1024;
    pub const BLOCKERS_REPORTED_MAX: usize = 256;
    /// The least memory that a server can be told to allow for locks.
    pub const MEMORY_BYTES_MIN: usize = 1 << 20;
    /// By default locks leave this fraction of the memory for connections' buffers and the rest.
    pub const HEADROOM_DIVISOR: u64 = 4;
    pub const SESSIONS_MAX: usize = 4096;
    /// Live sessions of temporary nodes, so that numbered ones always find room.
    pub const TEMPORARY_SESSIONS_MAX: usize = 3072;
    /// Remembered failures of one node, or of all temporary ones together.
    pub const FAILURES_PER_KEY_MAX: usize = 4096;
    /// Closed failures of temporary nodes beyond which the oldest are merged.
    /// It leaves room for all temporary sessions to fail at once.
    pub const TEMPORARY_FAILURES_KEPT: usize = 1000;
    /// Live sessions and remembered failures together, which bounds the record.
    pub const RECORD_ENTRIES_MAX: usize = 20_480;
    /// What labels may add to the record. Any beyond come back with their sessions.
    pub const RECORDED_LABEL_BYTES_MAX: usize = 96 << 10;
    pub const BANS_MAX: usize = 4096;
    /// Marks in the record, in so many pages. Each page of a write adds up to 96 KiB to it, and
    /// etcd takes 1.5 MiB.
    pub const RECORDED_MARKS_MAX: usize = 1 << 20;
    pub const MARK_PAGES_MAX: usize = 256;
    pub const MARK_PAGES_PER_WRITE_MAX: usize = 6;
    /// Earlier epochs that the record remembers, by which a client can prove it an old copy.
    pub const PAST_EPOCHS_MAX: usize = 64;
    /// A recovery that is over within this time writes no provisional marks.
    pub const PROVISIONAL_MARKS_DELAY: Duration = Duration::from_millis(250);
    /// Marks a second that are written again only because others in their pages have gone.
    pub const MARK_REWRITES_PER_SECOND: u32 = 2_000;
    /// Waiting requests in one server, unless it is told otherwise.
    pub const WAITING_DEFAULT: usize = 1 << 23;
    /// In the grace, waiting requests may take this fraction of the memory for locks. Waiting claims
    /// may take as much again, in the grace or on a full shard.
    pub const WAITING_DIVISOR: usize = 8;
    /// Waiting requests of one session, and its waiting claims on one shard.
    pub const WAITING_PER_SESSION_MAX: usize = 1 << 22;
    /// However short its lease, a session gets this long for a step of connecting or restating.
    pub const PATIENCE_MIN: Duration = Duration::from_millis(250);
    /// How many more of those it has, once a shard doubts its connection.
    pub const DOUBT_PATIENCES: u32 = 2;
    /// Connections in a row on which a restatement may start over and still count as progress.
    pub const RESTATEMENT_TRIES: u32 = 3;
    /// This many holders of a lock hear only with the next survey that a request has left.
    pub const CROWD_HOLDERS: usize = 64;
    /// Locks of one shard for which that is put off at a time.
    pub const CROWDS_MAX: usize = 16;
    /// Answers that one session waits for on its control connections.
    pub const ANSWERS_OWED_MAX: usize = 1 << 15;
    /// Tokens reserved ahead of need by a server that has just started.
    pub const TOKENS_AHEAD_MIN: u64 = 1 << 26;
    pub const TOKENS_AHEAD_MAX: u64 = 1 << 32;
    /// Connections of one server thread that have not finished the handshake.
    pub const HANDSHAKES_MAX: usize = 4096;
    /// Operators' connections to one space on one server thread, and as many of observers.
    pub const OPERATORS_MAX: usize = 64;
    /// Beside `default`.
    pub const SPACES_MAX: usize = 256;
    /// The memory for the locks of a space that was given no limit.
    pub const SPACE_MEMORY_BYTES_DEFAULT: usize = 256 << 20;
    /// Connections that wait to hear whether their space exists.
    pub const SPACE_LOOK_UPS_MAX: usize = 256;
    /// Input that a thread takes from one space in a turn, while others want it too.
    pub const SPACE_SHARE_BYTES: usize = 16 << 10;
    /// Clearings of marks on one shard that wait for the record.
    pub const CLEARINGS_MAX: usize = 1024;
    /// Descriptors that connections must leave for the record, etcd and the metrics.
    pub const DESCRIPTORS_RESERVED: u64 = 64;
    /// RDMA connections of one server thread on one device: every session's, and operators'.
    pub const RDMA_STREAMS_MAX: usize = SESSIONS_MAX + 256;
    /// What a connection may send inside TLS, its handshake included, before it has proved its key.
    pub const TLS_HANDSHAKE_BYTES_MAX: usize = 8 << 10;
    /// How long a new connection may take over its handshake.
    pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
    /// Connections to the metrics listener. Beyond that the oldest makes way.
    pub const SCRAPERS_MAX: usize = 16;
    /// The head of an HTTP request.
    pub const HTTP_REQUEST_BYTES_MAX: usize = 8 << 10;
    /// Unread output at which the server stops reading from a connection.
    pub const OUTPUT_BYTES_PAUSE: usize = 256 << 10;
    /// Unread output at which the server drops a connection. Grants and recalls come unasked,
    /// so pausing alone does not bound it.
    pub const OUTPUT_BYTES_MAX: usize = 256 << 20;
}
