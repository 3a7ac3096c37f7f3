//! The record in parts, each in the file's format. etcd keeps every version of a key until it is
//! compacted, so a join should rewrite a few kilobytes and not all of it.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::model::{SessionId, TEMPORARY_NODES};
use crate::record::format::Outline;
use crate::record::{Damage, Record};

/// With the keys that go with them, within etcd's 128 operations to a transaction.
pub const COUNT: usize = 64;

/// Temporary sessions come and go far more often than other entries, and so have parts of their own.
const LASTING: Range<usize> = 2..32;
const PASSING: Range<usize> = 32..COUNT;

/// The first has the counters. The second names the pages of marks, the earlier epochs and the bans,
/// since every join rewrites the first. A reader takes an entry from any part.
pub fn split(record: &Record) -> Vec<Vec<u8>> {
    let Record { cluster, epoch, token_limit, next_session, .. } = *record;
    let Record { writes, receipt_key, restored, owes_wait, longest_lease, .. } = *record;
    let mut parts = vec![Record { cluster, ..Record::default() }; COUNT];
    parts[0] = Record {
        cluster,
        epoch,
        token_limit,
        next_session,
        writes,
        receipt_key,
        restored,
        owes_wait,
        longest_lease,
        ..Record::default()
    };
    parts[1].line.clone_from(&record.line);
    parts[1].marks.clone_from(&record.marks);
    parts[1].banned.clone_from(&record.banned);
    let mut places = BTreeMap::new();
    let mut place = |session: SessionId, among: Range<usize>| {
        *places
            .entry(session)
            .or_insert(among.start + (session.get() % among.len() as u64) as usize)
    };
    for &entry in &record.sessions {
        let among = if entry.node >= TEMPORARY_NODES { PASSING } else { LASTING };
        parts[place(entry.session, among)].sessions.push(entry);
    }
    record.recoveries.iter().for_each(|&it| parts[place(it.session, LASTING)].recoveries.push(it));
    record.labels.iter().for_each(|(&id, &it)| _ = parts[place(id, LASTING)].labels.insert(id, it));
    record
        .namings
        .iter()
        .for_each(|(&id, &it)| _ = parts[place(id, LASTING)].namings.insert(id, it));
    parts.iter().map(Record::outline_bytes).collect()
}

pub fn join<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Result<Outline, Damage> {
    let mut parts = parts.map(Outline::from_bytes).collect::<Result<Vec<_>, _>>()?;
    if parts.len() != COUNT
        || parts.iter().any(|part| part.record.cluster != parts[0].record.cluster)
        || parts.iter().enumerate().any(|(index, part)| index != 1 && !part.pages.is_empty())
    {
        return Err(Damage::Inconsistent);
    }
    let Outline { mut record, mut pages } = parts.remove(0);
    for part in parts {
        record.sessions.extend(part.record.sessions);
        record.recoveries.extend(part.record.recoveries);
        record.labels.extend(part.record.labels);
        record.namings.extend(part.record.namings);
        record.banned.extend(part.record.banned);
        record.line.extend(part.record.line);
        pages.extend(part.pages);
    }
    record.sessions.sort_by_key(|it| it.session);
    record.recoveries.sort_by_key(|it| it.session);
    Ok(Outline { record, pages })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::format::tests::sample;

    #[test]
    fn the_parts_make_the_whole_and_none_may_be_missing() {
        let parts = split(&sample());
        let pages: Vec<_> =
            sample().stored_pages().map(|it| it.to_bytes(sample().cluster)).collect();
        let mut pages = pages.iter().map(Vec::as_slice);
        let outline = join(parts.iter().map(Vec::as_slice)).unwrap();
        assert_eq!(outline.fill(|_| pages.next()), Ok(sample()));
        assert_eq!(join(parts[1..].iter().map(Vec::as_slice)).err(), Some(Damage::Inconsistent));
    }

    #[test]
    fn a_join_changes_two_parts() {
        let mut later = Record { next_session: 100, writes: 42, ..sample() };
        later.sessions.pop();
        let changed =
            split(&sample()).into_iter().zip(split(&later)).filter(|(old, new)| old != new);
        assert_eq!(changed.count(), 2);
    }
}
