//! What a session is told unasked.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use heirlock::{Notice, SessionId};

use crate::argument::{Output, required};
use crate::call::{Call, Work};
use crate::client::heirlock_client;
use crate::failure::{Outcome, boundary};
use crate::handle::borrowed;
use crate::lock_id::heirlock_lock_id;
use crate::queue::heirlock_queue;
use crate::range::heirlock_range;
use crate::result::heirlock_result;

/// `session` of `node`, which named this node as its backup, has failed: claim its locks. It is
/// repeated after each reconnect while that recovery is open or has marks. See
/// `heirlock_notice_naming`.
pub const HEIRLOCK_NOTICE_NODE_FAILED: u32 = 1;
/// The server cannot name the locks that the failure of `session` of `node` marked.
pub const HEIRLOCK_NOTICE_KNOWLEDGE_LOST: u32 = 2;
/// The lease has run out by this side's count: guards are invalid, and requests wait.
pub const HEIRLOCK_NOTICE_JEOPARDY: u32 = 3;
/// The session lives, with all of its locks.
pub const HEIRLOCK_NOTICE_RESUMED: u32 = 4;
/// Someone waits for `lock`, which was inherited from `session`: flush it next. See
/// `heirlock_notice_range`.
pub const HEIRLOCK_NOTICE_INHERITED_RECALLED: u32 = 5;
/// After `heirlock_watch_members`: `session` of `node` is there.
pub const HEIRLOCK_NOTICE_MEMBER_JOINED: u32 = 6;
/// It has another backup, or has published something else.
pub const HEIRLOCK_NOTICE_MEMBER_CHANGED: u32 = 7;
/// It has closed or failed. Its backup has had any `HEIRLOCK_NOTICE_NODE_FAILED` before this.
pub const HEIRLOCK_NOTICE_MEMBER_LEFT: u32 = 8;
/// After `heirlock_watch_backup`: `node`, this session's backup, has no session.
pub const HEIRLOCK_NOTICE_BACKUP_ABSENT: u32 = 9;
/// It has one again.
pub const HEIRLOCK_NOTICE_BACKUP_PRESENT: u32 = 10;

/// News for a session. The fields that its kind does not name are zero.
#[repr(C)]
#[allow(missing_docs)]
#[derive(Default)]
pub struct heirlock_notice {
    /// One of `HEIRLOCK_NOTICE_*`. Ignore a notice whose kind you do not know.
    pub kind: u32,
    pub node: u32,
    pub session: u64,
    pub lock: heirlock_lock_id,
    /// For what some kinds add.
    pub reserved: [u64; 4],
}

/// For `HEIRLOCK_NOTICE_NODE_FAILED`, the number under which the session had named this node (see
/// `heirlock_name_backup`). It is 0 if there was none, and for NULL.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_notice_naming(notice: Option<&heirlock_notice>) -> u64 {
    notice.filter(|it| it.kind == HEIRLOCK_NOTICE_NODE_FAILED).map_or(0, |it| it.reserved[0])
}

/// For `HEIRLOCK_NOTICE_INHERITED_RECALLED`, the bytes that are wanted. It is `{0, 0}` for other
/// kinds, and for NULL.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_notice_range(notice: Option<&heirlock_notice>) -> heirlock_range {
    let recall = notice.filter(|it| it.kind == HEIRLOCK_NOTICE_INHERITED_RECALLED);
    let [start, end, ..] = recall.map_or([0; 4], |it| it.reserved);
    heirlock_range { start, end }
}

impl From<Notice> for heirlock_notice {
    fn from(notice: Notice) -> Self {
        let bare = |kind| Self { kind, ..Self::default() };
        let about =
            |kind, node, session: SessionId| Self { node, session: session.get(), ..bare(kind) };
        match notice {
            Notice::NodeFailed { node, session, naming, .. } => Self {
                reserved: [naming.unwrap_or(0), 0, 0, 0],
                ..about(HEIRLOCK_NOTICE_NODE_FAILED, node, session)
            },
            Notice::KnowledgeLost { node, session, .. } => {
                about(HEIRLOCK_NOTICE_KNOWLEDGE_LOST, node, session)
            }
            Notice::MemberJoined { node, session, .. } => {
                about(HEIRLOCK_NOTICE_MEMBER_JOINED, node, session)
            }
            Notice::MemberChanged { node, session, .. } => {
                about(HEIRLOCK_NOTICE_MEMBER_CHANGED, node, session)
            }
            Notice::MemberLeft { node, session, .. } => {
                about(HEIRLOCK_NOTICE_MEMBER_LEFT, node, session)
            }
            Notice::BackupAbsent { node, .. } => {
                Self { node, ..bare(HEIRLOCK_NOTICE_BACKUP_ABSENT) }
            }
            Notice::BackupPresent { node, .. } => {
                Self { node, ..bare(HEIRLOCK_NOTICE_BACKUP_PRESENT) }
            }
            Notice::Jeopardy => bare(HEIRLOCK_NOTICE_JEOPARDY),
            Notice::Resumed => bare(HEIRLOCK_NOTICE_RESUMED),
            Notice::InheritedRecalled { session, lock, range, .. } => Self {
                session: session.get(),
                lock: lock.into(),
                reserved: [range.start(), range.end(), 0, 0],
                ..bare(HEIRLOCK_NOTICE_INHERITED_RECALLED)
            },
            _ => Self::default(),
        }
    }
}

/// Waits for the next notice. Once the session has ended and all are read, the result says how it
/// ended: `HEIRLOCK_CLOSED` after a clean close. Failures are never dropped; of several unread
/// spells of jeopardy only the last is kept.
///
/// Threads: any. Each notice goes to one caller.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_next_notice(
    client: Option<&heirlock_client>,
    notice: Option<&'static mut MaybeUninit<heirlock_notice>>,
) -> heirlock_result {
    boundary(|| next_notice(client, notice)?.wait())
}

/// The non-blocking form of `heirlock_next_notice`.
///
/// Threads: any. Each notice goes to one caller.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_next_notice_async(
    client: Option<&heirlock_client>,
    notice: Option<&'static mut MaybeUninit<heirlock_notice>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| next_notice(client, notice)?.submit(queue, user))
}

fn next_notice(
    client: Option<&heirlock_client>,
    output: Option<Output<heirlock_notice>>,
) -> Outcome<Call<impl Work + use<>>> {
    let (session, output) = (&borrowed(client, "client")?.session, required(output, "notice")?);
    let next = session.client.next_notice();
    Ok(Call::new(session, async move {
        let notice = next.await;
        move || {
            output.write(notice?.into());
            Ok(())
        }
    }))
}
