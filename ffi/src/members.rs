//! Who else is there, and who is at a lock.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use heirlock::{Backup, Member, Party};

use crate::argument::{Output, array, invalid, output_array, required, string};
use crate::call::{Call, Work};
use crate::client::{command, heirlock_client};
use crate::failure::{Outcome, boundary};
use crate::handle::borrowed;
use crate::hold::heirlock_mode;
use crate::lock_id::heirlock_lock_id;
use crate::options::{HEIRLOCK_BACKUP_NONE, HEIRLOCK_BACKUP_WRITE_THROUGH, heirlock_backup};
use crate::queue::heirlock_queue;
use crate::range::heirlock_range;
use crate::result::heirlock_result;

/// An earlier session of the member's node has failed, and a backup may still be flushing for it.
pub const HEIRLOCK_MEMBER_BEING_RECOVERED: u64 = 1;

/// A live session.
#[repr(C)]
#[allow(missing_docs)]
pub struct heirlock_member {
    pub session: u64,
    pub backup: heirlock_backup,
    pub node: u32,
    /// How much of `published` it has filled.
    pub published_length: u32,
    pub published: [u8; 256],
    /// `program[pid]@host`, ended by a zero byte. The session chose it, so it may have control
    /// characters.
    pub label: [c_char; 136],
    /// The number under which it has named its backup, or 0.
    pub naming: u64,
    /// `HEIRLOCK_MEMBER_*` bits. Ignore those that you do not know.
    pub flags: u64,
    /// For later versions.
    pub reserved: [u64; 6],
}

impl From<Member> for heirlock_member {
    fn from(member: Member) -> Self {
        let label = member.label.as_bytes();
        Self {
            session: member.session.get(),
            backup: match member.backup {
                Backup::Node(node) => node.into(),
                Backup::WriteThrough => HEIRLOCK_BACKUP_WRITE_THROUGH,
                _ => HEIRLOCK_BACKUP_NONE,
            },
            node: member.node,
            published_length: member.published.len() as u32,
            published: std::array::from_fn(|at| member.published.get(at).copied().unwrap_or(0)),
            label: std::array::from_fn(|at| label.get(at).map_or(0, |&byte| byte as c_char)),
            naming: member.naming,
            flags: if member.is_being_recovered { HEIRLOCK_MEMBER_BEING_RECOVERED } else { 0 },
            reserved: [0; 6],
        }
    }
}

/// A session that holds or awaits a lock.
#[repr(C)]
#[allow(missing_docs)]
#[derive(Clone, Copy, Default)]
pub struct heirlock_party {
    pub session: u64,
    /// For an inherited hold or a claim, the failed session. Otherwise 0.
    pub inherited_from: u64,
    pub node: u32,
    pub mode: heirlock_mode,
    pub range: heirlock_range,
    /// For later versions.
    pub reserved: [u64; 2],
}

/// Who holds and awaits a lock.
#[repr(C)]
#[allow(missing_docs)]
pub struct heirlock_lock_state {
    /// All that there are, which may be more than the list has room for.
    pub holder_count: usize,
    pub waiter_count: usize,
    /// How many entries of `holders` are filled. Loop to this.
    pub holders_listed: usize,
    /// How many of `waiters`.
    pub waiters_listed: usize,
    /// For later versions.
    pub reserved: [u64; 4],
    pub holders: [heirlock_party; 100],
    /// The queue in its order, and then waiting claims.
    pub waiters: [heirlock_party; 100],
}

fn listed<const N: usize>(parties: &[Party]) -> ([heirlock_party; N], usize) {
    let converted = |party: &Party| heirlock_party {
        session: party.session.get(),
        inherited_from: party.inherited_from.map_or(0, |it| it.get()),
        node: party.node,
        mode: crate::hold::mode_number(party.mode),
        range: party.range.into(),
        reserved: [0; 2],
    };
    let list = std::array::from_fn(|at| parties.get(at).map(converted).unwrap_or_default());
    (list, parties.len().min(N))
}

/// Shows up to 256 bytes to whoever lists the members, in place of the last. It does not wait, and
/// the library says it again to each new server.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_publish(
    client: Option<&heirlock_client>,
    bytes: *const c_void,
    length: usize,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for `length` bytes that last for the call.
        let bytes = unsafe { array(bytes.cast::<u8>(), length, "bytes") }?;
        Ok(borrowed(client, "client")?.session.client.publish(bytes)?)
    })
}

/// Lists the live sessions by node, this one among them. It sets `*count` to their number, and
/// writes as many as `capacity` allows. There are at most 4,096.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_members(
    client: Option<&heirlock_client>,
    members: *mut heirlock_member,
    capacity: usize,
    count: Option<&'static mut MaybeUninit<usize>>,
) -> heirlock_result {
    // SAFETY: the header asks for such an array.
    boundary(|| unsafe { list(client, members, capacity, count) }?.wait())
}

/// The non-blocking form of `heirlock_members`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_members_async(
    client: Option<&heirlock_client>,
    members: *mut heirlock_member,
    capacity: usize,
    count: Option<&'static mut MaybeUninit<usize>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    // SAFETY: the header asks for such an array.
    boundary(|| unsafe { list(client, members, capacity, count) }?.submit(queue, user))
}

/// # Safety
/// `members` is null, or room for `capacity` that the caller leaves alone until the call is over.
unsafe fn list(
    client: Option<&heirlock_client>,
    members: *mut heirlock_member,
    capacity: usize,
    count: Option<Output<usize>>,
) -> Outcome<Call<impl Work + use<>>> {
    let (session, count) = (&borrowed(client, "client")?.session, required(count, "count")?);
    // SAFETY: the caller vouches for it.
    let room: &'static mut [_] = unsafe { output_array(members, capacity, "members") }?;
    let client = session.client.clone();
    Ok(Call::new(session, async move {
        let members = client.members().await;
        move || {
            let members = members?;
            count.write(members.len());
            room.iter_mut().zip(members).for_each(|(place, it)| _ = place.write(it.into()));
            Ok(())
        }
    }))
}

/// Asks for `HEIRLOCK_NOTICE_MEMBER_JOINED` for each live session, and then for a notice of each
/// change. They add up to the true list across reconnects and failovers, though a session that
/// comes and goes while this one is cut off is never seen.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_watch_members(client: Option<&heirlock_client>) -> heirlock_result {
    boundary(|| Ok(borrowed(client, "client")?.session.client.watch_members()?))
}

/// Asks for `HEIRLOCK_NOTICE_BACKUP_ABSENT` whenever this session's backup has no session, which may
/// be now, and for `HEIRLOCK_NOTICE_BACKUP_PRESENT` when it has one again.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_watch_backup(client: Option<&heirlock_client>) -> heirlock_result {
    boundary(|| Ok(borrowed(client, "client")?.session.client.watch_backup()?))
}

/// As `heirlock_set_backup` for a node, under a number that its notice of this session's failure
/// will carry. Tell the backup that number first, and have it keep its copies under it. Each must
/// be higher than the last: a backup in the options has 1, and `heirlock_set_backup` takes the next.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_name_backup(
    client: Option<&heirlock_client>,
    node: u32,
    naming: u64,
) -> heirlock_result {
    boundary(|| command(client, move |it| it.name_backup(node, naming))?.wait())
}

/// The non-blocking form of `heirlock_name_backup`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_name_backup_async(
    client: Option<&heirlock_client>,
    node: u32,
    naming: u64,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| command(client, move |it| it.name_backup(node, naming))?.submit(queue, user))
}

/// Says who holds and awaits a lock. It recalls nobody. A hold that is only cached counts, and in a
/// server's grace some may be missing.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_inspect(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    state: Option<&'static mut MaybeUninit<heirlock_lock_state>>,
) -> heirlock_result {
    boundary(|| inspect(client, lock, state)?.wait())
}

/// The non-blocking form of `heirlock_inspect`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_inspect_async(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    state: Option<&'static mut MaybeUninit<heirlock_lock_state>>,
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| inspect(client, lock, state)?.submit(queue, user))
}

fn inspect(
    client: Option<&heirlock_client>,
    lock: heirlock_lock_id,
    output: Option<Output<heirlock_lock_state>>,
) -> Outcome<Call<impl Work + use<>>> {
    let (session, output) = (&borrowed(client, "client")?.session, required(output, "state")?);
    let client = session.client.clone();
    Ok(Call::new(session, async move {
        let state = client.inspect(lock).await;
        move || {
            let state = state?;
            let (holders, holders_listed) = listed(&state.holders);
            let (waiters, waiters_listed) = listed(&state.waiters);
            output.write(heirlock_lock_state {
                holder_count: state.holder_count,
                waiter_count: state.waiter_count,
                holders_listed,
                waiters_listed,
                reserved: [0; 4],
                holders,
                waiters,
            });
            Ok(())
        }
    }))
}

/// As `heirlock_lock_id_parse` for text in UTF-8. The server is told the name, if it has at most 255
/// bytes, so that `heirlock locks` and `heirlock top` can show it.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_name_lock(
    client: Option<&heirlock_client>,
    name: *const c_char,
    lock: Option<&mut MaybeUninit<heirlock_lock_id>>,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for a string that lasts for the call.
        let name = required(unsafe { string(name) }, "name")?.to_str();
        let name = name.map_err(|_| invalid("`name` is not UTF-8; use heirlock_lock_id_parse"))?;
        let (client, lock) = (borrowed(client, "client")?, required(lock, "lock")?);
        lock.write(client.session.client.name_lock(name).into());
        Ok(())
    })
}
