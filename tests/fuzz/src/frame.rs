//! Frames, cut anywhere: through the deframer, through every decoder, and into a server.
//!
//! The input is a list of steps. Each is a byte for the action, a byte for a length, and that many
//! bytes.
#![no_main]

use std::fmt::Debug;
use std::time::Duration;

use heirlock::Backup;
use heirlock::internals::shard::RecoveryScope;
use heirlock::internals::wire::change::Change;
use heirlock::internals::wire::operator::{Answer, Query};
use heirlock::internals::wire::spaces::SpaceQuery;
use heirlock::internals::wire::standby::{ActiveWord, StandbyWord};
use heirlock::internals::wire::{
    ControlReply, ControlRequest, Credential, Deframer, Fault, Features, Frame, Hello, Inspection,
    LockRemark, MemberNews, MemberRequest, Message, Ranged, Redirect, Rejection, Role, Route,
    ShardReply, ShardRequest, Welcome, split_frame,
};
use heirlock_sim::rig::{Line, Rig, Setup};

/// Control and shard for each of two sessions and a visitor, and one that has yet to say a word.
const LINES: usize = 7;
/// Those of the second session. The first is of the first release.
const FEATURES: Features =
    Features::RANGES.union(Features::AWAITED).union(Features::MEMBERS).union(Features::REASONS);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let steps = steps(input);
    let stream: Vec<u8> = steps.iter().flat_map(|(_, bytes)| *bytes).copied().collect();
    assert_eq!(deframe(steps.iter().map(|(_, bytes)| *bytes)), deframe([&stream[..]]));
    for mut bytes in steps.iter().map(|(_, bytes)| *bytes).chain([&stream[..]]) {
        while let Some((frame, body)) = split_frame(&mut bytes) {
            decode_every_way(frame, body);
        }
    }
    serve(&steps);
});

fn steps(mut input: &[u8]) -> Vec<(u8, &[u8])> {
    let mut steps = Vec::new();
    while let [action, length, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min((*length).into()));
        steps.push((*action, bytes));
    }
    steps
}

/// The frames that come out, as bytes, and how it ends.
fn deframe<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Vec<u8>>, Result<(), Fault>) {
    let (mut deframer, mut frames) = (Deframer::default(), Vec::new());
    let outcome = pieces.into_iter().try_for_each(|piece| {
        deframer.feed(piece, |batch| {
            let bytes = |(frame, body)| [zerocopy::IntoBytes::as_bytes(frame), body].concat();
            frames.extend(batch.map(bytes));
            Ok(())
        })
    });
    (frames, outcome)
}

fn decode_every_way(frame: &Frame, body: &[u8]) {
    macro_rules! each {
        ($($kind:ty),*) => { $(round_trip(<$kind>::decode(frame, body), &mut Vec::new());)* };
    }
    each!(Hello, Credential, Welcome, Redirect, Rejection);
    each!(ControlRequest, ControlReply, ShardRequest, ShardReply, Query, Answer);
    each!(Ranged<ShardRequest>, Ranged<ShardReply>, Ranged<Change>);
    each!(MemberRequest, MemberNews, LockRemark, Ranged<Inspection>);
    each!(SpaceQuery, StandbyWord, ActiveWord);
}

fn round_trip<'a, M>(decoded: Result<M, Fault>, buffer: &'a mut Vec<u8>)
where
    M: Message<'a> + Debug + PartialEq,
{
    let Ok(message) = decoded else { return };
    message.encode(buffer);
    let mut rest = &buffer[..];
    let (frame, body) = split_frame(&mut rest).expect("a message is a whole frame");
    assert_eq!((M::decode(frame, body), rest), (Ok(message), &[][..]));
}

fn serve(steps: &[(u8, &[u8])]) {
    let is_wide = steps.first().is_some_and(|(action, _)| action & 0x80 != 0);
    let scope = if is_wide { RecoveryScope::Shard } else { RecoveryScope::Held };
    // Small enough for a short input to reach.
    let mut rig = Rig::new(Setup { scope, locks_max: 4, tokens_ahead: 8, ..Setup::default() });
    let sessions = [
        rig.join(1, Backup::Node(2), Some(Duration::from_millis(100))).0,
        rig.join(2, Backup::Node(1), None).0,
    ];
    let mut lines = [None::<Line>; LINES];
    for &(action, bytes) in steps {
        match usize::from(action & 0xf) {
            index @ ..LINES => {
                let (route, party) = (Route::numbered(index % 2), index / 2);
                let open = lines[index].filter(|&line| !rig.is_closed(line));
                let line = open.unwrap_or_else(|| match party {
                    0 => rig.attach(route, sessions[0], 1),
                    1 => rig.attach_with(FEATURES, route, sessions[1], 2),
                    2 => {
                        let role = match action >> 4 & 3 {
                            1 => Role::Observer,
                            2 => Role::Standby { life: 1, epoch: rig.record.epoch },
                            3 => Role::Steward { may_order: true },
                            _ => Role::Operator,
                        };
                        rig.open(route, role)
                    }
                    _ => rig.dial(),
                });
                lines[index] = Some(line);
                rig.write(line, bytes);
            }
            7 => rig.turns(4),
            8 => rig.turns(40),
            9 => {
                rig.crash();
                lines.fill(None);
            }
            10 => {
                lines[usize::from(action >> 4) % LINES].into_iter().for_each(|it| rig.hang_up(it))
            }
            11 => rig.disk_is_failing ^= true,
            12 => rig.shards_are_stalled ^= true,
            _ => rig.turn(),
        }
    }
    rig.turns(4);
    for line in lines.into_iter().flatten() {
        let mut replies = &rig.read_bytes(line)[..];
        while split_frame(&mut replies).is_some() {}
        assert!(replies.is_empty(), "the server sends only whole frames");
    }
}
