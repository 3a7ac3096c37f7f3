//! Linux's open-file-description locks as an oracle for ranges in PR and EX.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use fastrand::Rng;
use heirlock::{ByteRange, Error, Event, LockId, Mode, Refusal, Release, Request};

use crate::support::*;

const OWNERS: usize = 3;
const SEEDS: u64 = 12;
const STEPS: usize = 150;
/// So few that the holds of all owners fit in one answer to `inspect`.
const EDGES: u64 = 30;

/// Locks, or with no mode unlocks. Says whether the kernel has agreed.
#[allow(unsafe_code)]
fn set_in_kernel(file: &File, range: ByteRange, mode: Option<Mode>) -> bool {
    let kind =
        mode.map_or(libc::F_UNLCK, |it| if it == EX { libc::F_WRLCK } else { libc::F_RDLCK });
    let request = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.start() as _,
        l_len: if range.end() == u64::MAX { 0 } else { range.len() as _ },
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and this command only reads the `flock`.
    let is_set = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &request) } == 0;
    let error = io::Error::last_os_error();
    assert!(is_set || error.kind() == io::ErrorKind::WouldBlock, "{error}");
    is_set
}

/// From lines such as `lock: 1: OFDLCK ADVISORY WRITE -1 00:1f:7 10 EOF`.
fn held_in_kernel(file: &File) -> String {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd())).unwrap();
    describe(info.lines().filter(|line| line.starts_with("lock:")).map(|line| {
        let [.., kind, _, _, first, last] = Vec::from_iter(line.split_whitespace())[..] else {
            panic!("{line}");
        };
        let end = if last == "EOF" { u64::MAX } else { last.parse::<u64>().unwrap() + 1 };
        (ByteRange::new(first.parse().unwrap(), end), if kind == "WRITE" { EX } else { PR })
    }))
}

fn set_in_heirlock(peer: &mut Peer, lock: LockId, range: ByteRange, mode: Option<Mode>) -> bool {
    let how = Release::new().range(range).confirm(0);
    let Some(mode) = mode else {
        match peer.0.release(lock, how) {
            Ok(()) => assert!(matches!(peer.event(), Event::Released { .. })),
            Err(error) => assert!(matches!(error, Error::NoHold(_)), "{error}"),
        }
        return true;
    };
    match peer.ask(lock, Request::new(mode).range(range).nowait()) {
        Ok(grant) => assert_eq!(grant.range, range),
        Err(Refusal::WouldBlock) => return false,
        Err(reason) => panic!("{reason}"),
    }
    // A grant lowers no byte, where the kernel's read lock replaces a write lock.
    if mode == PR {
        peer.0.downgrade(lock, PR, how).unwrap();
        assert!(matches!(peer.event(), Event::Downgraded { .. }));
    }
    true
}

#[test]
fn the_kernel_gives_the_same_answers_and_ends_in_the_same_states() {
    let server = server();
    let mut peers = [(); OWNERS].map(|()| Peer::new(&server));
    let mut answers = [0; 2];
    for seed in 0..SEEDS {
        let (lock, mut random) = (LockId::from(seed), Rng::with_seed(seed));
        let file = tempfile::NamedTempFile::new().unwrap();
        let files = [(); OWNERS].map(|()| file.reopen().unwrap());
        let unit = [1, 4097, 1 << 57][seed as usize % 3];
        for step in 0..STEPS {
            let (owner, start) = (random.usize(..OWNERS), random.u64(..EDGES));
            let end = start + random.u64(1..10);
            let range =
                ByteRange::new(start * unit, if end < EDGES { end * unit } else { u64::MAX });
            let range = if random.u8(..40) == 0 { ByteRange::WHOLE } else { range };
            let mode = [None, Some(PR), Some(EX)][random.usize(..3)];
            let at = format!("seed {seed}, step {step}: owner {owner} sets {range} to {mode:?}");

            let answer = set_in_kernel(&files[owner], range, mode);
            assert_eq!(set_in_heirlock(&mut peers[owner], lock, range, mode), answer, "{at}");
            answers[usize::from(answer)] += usize::from(mode.is_some());

            peers[owner].0.inspect(lock).unwrap();
            let Event::Inspected { result: Ok(state), .. } = peers[owner].event() else {
                panic!("{at}");
            };
            for (peer, file) in peers.iter().zip(&files) {
                let expected = held_in_kernel(file);
                assert_eq!(peer.held(lock), expected, "the client, at {at}");
                let session = peer.0.session().unwrap();
                assert_eq!(describe_holds(&state, session), expected, "the server, at {at}");
            }
        }
    }
    assert!(answers.iter().all(|&count| count > STEPS), "refused and granted: {answers:?}");
}
