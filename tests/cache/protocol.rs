//! NBD's corners, and bad input.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;

use heirlock_harness::LONG_LEASE;
use heirlock_harness::nbd::{Nbd, WRITE};

use crate::cluster::*;

const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;

/// Not just any error: a server that waited for more would give a timeout.
fn assert_hung_up(mut nbd: Nbd) {
    let kind = nbd.take(1).unwrap_err().kind();
    assert!(matches!(kind, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset), "{kind}");
}

#[test]
fn bad_requests_get_errors_or_cost_only_their_connection() {
    // The last stripe is short.
    const SIZE: u64 = STRIPE as u64 + 10;
    let cluster = Cluster::trio(SIZE as usize, LONG_LEASE);
    let connect = || Nbd::connect(cluster.address(A)).unwrap();
    let mut nbd = connect();
    assert_eq!(nbd.write(SIZE - 12, b"the very end").unwrap(), Ok(()));
    assert_eq!(nbd.write(SIZE - 1, b"xx").unwrap(), Err(ENOSPC));
    assert_eq!(nbd.read(u64::MAX, 2).unwrap(), Err(EINVAL));
    assert_eq!(nbd.read(0, u32::MAX as usize).unwrap(), Err(EINVAL));
    assert_eq!(nbd.read(5, 0).unwrap(), Ok(Vec::new()));
    nbd.send(99, 0, 0, &[]).unwrap();
    assert_eq!(nbd.reply(0).unwrap(), Err(EINVAL));

    let (mut oversized, mut garbled) = (connect(), connect());
    oversized.send(WRITE, 0, u32::MAX as usize, &[]).unwrap();
    garbled.stream.write_all(&[0; 28]).unwrap();
    let mut cut_short = connect();
    cut_short.send(WRITE, SIZE - 12, 4, b"xxx").unwrap();
    cut_short.stream.shutdown(Shutdown::Write).unwrap();
    [oversized, garbled, cut_short].into_iter().for_each(assert_hung_up);
    assert_eq!(nbd.read(SIZE - 12, 12).unwrap().unwrap(), b"the very end");
}

#[test]
fn an_unknown_or_malformed_option_is_refused_and_the_next_one_is_heard() {
    let cluster = trio();
    let mut nbd = Nbd::greet(cluster.address(A)).unwrap();
    for (option, data, error) in [(999, &b"x"[..], 1), (7, b"\xff\xff\xff\xff", 3), (3, b"x", 3)] {
        nbd.send_option(option, data).unwrap();
        assert_eq!(nbd.take(20).unwrap()[12..], [0x80, 0, 0, error, 0, 0, 0, 0]);
    }
    nbd.send_option(1, b"").unwrap();
    assert_eq!(nbd.take(8).unwrap(), (32 * STRIPE as u64).to_be_bytes());
}

#[test]
fn an_option_with_a_bad_magic_or_of_4_gib_costs_only_its_connection() {
    let cluster = trio();
    for header in [b"IHAVENOT\0\0\0\x07\0\0\0\0", b"IHAVEOPT\0\0\0\x07\xff\xff\xff\xff"] {
        let mut nbd = Nbd::greet(cluster.address(A)).unwrap();
        nbd.stream.write_all(header).unwrap();
        assert_hung_up(nbd);
    }
    cluster.qemu_io(A, "read -P 0 0 1").succeeds();
}
