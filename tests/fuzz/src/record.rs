//! The record's format. What parses must read back the same, and a server must run on it.
#![no_main]

use heirlock::Backup;
use heirlock::internals::model::limits::LEASE_MAX;
use heirlock::internals::record::Record;
use heirlock::internals::roster::{RosterConfig, Start};
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::internals::wire::{Role, Route};
use heirlock_sim::rig::{Rig, Setup};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = Record::from_bytes(input);
    if let Ok(record) = Record::from_bytes(&seal(input)) {
        assert_reads_back(&record);
        serve(record);
    }
});

/// Gives the record and each of its pages a length and a checksum, which no mutation would get past.
fn seal(mut input: &[u8]) -> Vec<u8> {
    let mut sealed = Vec::new();
    while !input.is_empty() {
        let next_page = (1..input.len()).find(|&at| input[at..].starts_with(b"HEIRLMRK"));
        let (piece, rest) = input.split_at(next_page.unwrap_or(input.len()));
        let (mut piece, length) = (piece.to_vec(), piece.len() as u32 + 4);
        if let Some([2, 0, 0, 0, field @ ..]) = piece.get_mut(8..16) {
            field.copy_from_slice(&length.to_le_bytes());
        }
        sealed.extend([&piece[..], &crc32fast::hash(&piece).to_le_bytes()].concat());
        input = rest;
    }
    sealed
}

fn assert_reads_back(record: &Record) {
    assert_eq!(Record::from_bytes(&record.to_bytes()).as_ref(), Ok(record));
}

fn serve(record: Record) {
    let setup = Setup { shards: 2, ..Setup::default() };
    let Setup { shards, full_period, tokens_ahead, .. } = setup;
    let config = RosterConfig {
        shards,
        recovery_period: None,
        full_period,
        max_lease: LEASE_MAX,
        provisional_delay: Default::default(),
        tokens_ahead,
        io: "",
    };
    if Start::new(config, record.clone(), 0).is_err() {
        return;
    }
    let mut rig = Rig::new(setup);
    rig.record = record.clone();
    rig.crash();

    let (node, key, backup, lease) = (0, 0, Backup::None, std::time::Duration::from_millis(50));
    rig.open(Route::Control, Role::Join { node, key, backup, lease, recall_timeout: None });
    let evictions = record.sessions.iter().map(|it| Query::Evict { node: it.node, fenced: true });
    let closings = record.recoveries.iter().flat_map(|it| {
        let session = Text(it.session);
        [Query::CloseRecovery { session }, Query::Acknowledge { session }]
    });
    let listings = [Query::Status, Query::Nodes, Query::Recoveries];
    // The rest are left to the timers.
    for query in listings.into_iter().chain(evictions.take(2)).chain(closings.take(4)) {
        let line = rig.open(Route::Control, Role::Operator);
        rig.send(line, query);
        rig.turns(2);
        assert_reads_back(&rig.record);
    }
    rig.turns(50);
    assert_reads_back(&rig.record);
}
