//! The record in parts, each in the file's format. etcd keeps every version of a key until it is
//! compacted, so a join should rewrite a few kilobytes and not all of it.

use crate::record::{Damage, Record};

/// With the keys that go with them, within etcd's 128 operations to a transaction.
pub const COUNT: usize = 64;

/// The first has the counters, and the others share the entries by session id.
pub fn split(record: &Record) -> Vec<Vec<u8>> {
    let Record { cluster, epoch, token_limit, next_session, .. } = *record;
    let mut parts = vec![Record { cluster, ..Record::default() }; COUNT];
    parts[0] = Record { cluster, epoch, token_limit, next_session, ..Record::default() };
    let place =
        |session: crate::model::SessionId| 1 + (session.get() % (COUNT as u64 - 1)) as usize;
    record.sessions.iter().for_each(|&it| parts[place(it.session)].sessions.push(it));
    record.recoveries.iter().for_each(|&it| parts[place(it.session)].recoveries.push(it));
    parts.iter().map(Record::to_bytes).collect()
}

pub fn join<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Result<Record, Damage> {
    let parts = parts.map(Record::part_from_bytes).collect::<Result<Vec<_>, _>>()?;
    if parts.len() != COUNT || parts.iter().any(|part| part.cluster != parts[0].cluster) {
        return Err(Damage::Inconsistent);
    }
    let mut record = parts[0].clone();
    for part in &parts[1..] {
        record.sessions.extend(&part.sessions);
        record.recoveries.extend(&part.recoveries);
    }
    record.sessions.sort_by_key(|it| it.session);
    record.recoveries.sort_by_key(|it| it.session);
    record.checked()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::format::tests::sample;

    #[test]
    fn the_parts_make_the_whole_and_none_may_be_missing() {
        let parts = split(&sample());
        assert_eq!(join(parts.iter().map(Vec::as_slice)), Ok(sample()));
        assert_eq!(join(parts[1..].iter().map(Vec::as_slice)), Err(Damage::Inconsistent));
    }

    #[test]
    fn a_join_changes_two_parts() {
        let mut later = Record { next_session: 100, ..sample() };
        later.sessions.pop();
        let changed =
            split(&sample()).into_iter().zip(split(&later)).filter(|(old, new)| old != new);
        assert_eq!(changed.count(), 2);
    }
}
