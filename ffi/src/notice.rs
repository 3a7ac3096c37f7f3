//! What a session is told unasked.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use heirlock::Notice;

use crate::argument::{Output, required};
use crate::call::{Call, Work};
use crate::client::heirlock_client;
use crate::failure::{Outcome, boundary};
use crate::handle::borrowed;
use crate::lock_id::heirlock_lock_id;
use crate::queue::heirlock_queue;
use crate::result::heirlock_result;

/// `session` of `node`, which named this node as its backup, has failed: claim its locks. It is
/// repeated after each reconnect while that recovery is open or has marks.
pub const HEIRLOCK_NOTICE_NODE_FAILED: u32 = 1;
/// The server cannot name the locks that the failure of `session` of `node` marked.
pub const HEIRLOCK_NOTICE_KNOWLEDGE_LOST: u32 = 2;
/// The lease has run out by this side's count: guards are invalid, and requests wait.
pub const HEIRLOCK_NOTICE_JEOPARDY: u32 = 3;
/// The session lives, with all of its locks.
pub const HEIRLOCK_NOTICE_RESUMED: u32 = 4;
/// Someone waits for `lock`, which was inherited from `session`: flush it next.
pub const HEIRLOCK_NOTICE_INHERITED_RECALLED: u32 = 5;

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
    /// For later kinds.
    pub reserved: [u64; 4],
}

impl From<Notice> for heirlock_notice {
    fn from(notice: Notice) -> Self {
        let bare = |kind| Self { kind, ..Self::default() };
        match notice {
            Notice::NodeFailed { node, session, .. } => {
                Self { node, session: session.get(), ..bare(HEIRLOCK_NOTICE_NODE_FAILED) }
            }
            Notice::KnowledgeLost { node, session, .. } => {
                Self { node, session: session.get(), ..bare(HEIRLOCK_NOTICE_KNOWLEDGE_LOST) }
            }
            Notice::Jeopardy => bare(HEIRLOCK_NOTICE_JEOPARDY),
            Notice::Resumed => bare(HEIRLOCK_NOTICE_RESUMED),
            Notice::InheritedRecalled { session, lock, .. } => Self {
                session: session.get(),
                lock: lock.into(),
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
