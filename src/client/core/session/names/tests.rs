use super::*;
use crate::auth::Nonces;
use crate::client::core::Machine;
use crate::client::core::link::Word;
use crate::client::net::resolve::parse_servers;
use crate::client::{Config, Error};
use crate::model::SessionId;
use crate::wire::{ControlReply, Fault, Features, Message, Welcome};

const LEASE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(300);
const UNKNOWN: &str = "no such name";

/// A session in virtual time. A server is known by the last byte of its address.
struct Rig {
    machine: Machine,
    now: Time,
}

fn at(server: u8) -> SocketAddr {
    ([10, 0, 0, server], 7).into()
}

impl Rig {
    fn new(list: &str) -> Self {
        let (config, now) = (Config::new(list).lease(LEASE), Time(1));
        let session = Session::new(&config, Vec::new(), 1, Nonces::Seeded(1), now);
        Self { machine: Machine::new(session.with_urls(parse_servers(list).unwrap()), 1), now }
    }

    /// Welcomed by server 1, which is `a`, a pause after the look-up.
    fn joined(list: &str) -> Self {
        let mut rig = Self::new(list);
        assert_eq!(rig.wishes(), ["a"]);
        rig.answer("a", &[1]);
        assert_eq!(rig.next_try(), 1);
        rig.welcome();
        // It has no shard's connection, and is not to give up for that.
        rig.machine.session.standing.set_phase(Phase::Open);
        rig.run_until(rig.now + PAUSE);
        rig
    }

    fn run_until(&mut self, time: Time) {
        self.now = self.now.max(time);
        self.machine.handle_time(self.now, |_| {});
    }

    fn wishes(&mut self) -> Vec<String> {
        std::iter::from_fn(|| self.machine.session.take_wish_for_look_up()).collect()
    }

    /// With no servers, the look-up has failed.
    fn answer(&mut self, name: &str, servers: &[u8]) {
        let found = servers.iter().map(|&it| at(it)).collect();
        let answer = if servers.is_empty() { Err(UNKNOWN.into()) } else { Ok(found) };
        self.machine.session.handle_look_up(name, answer);
    }

    fn next_try(&mut self) -> u8 {
        while self.machine.session.control.is_down() {
            assert!(self.machine.failure().is_none());
            self.run_until(self.machine.deadline());
        }
        let server = self.machine.session.control.attempt().unwrap().server;
        (1..=255).find(|&it| server == Address::Tcp(at(it))).unwrap()
    }

    fn refuse(&mut self) -> u8 {
        let server = self.next_try();
        self.machine.session.control.handle_closed(&"refused");
        self.run_until(self.now);
        server
    }

    fn refusals<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.refuse())
    }

    fn say<'a>(&mut self, message: impl Message<'a>) {
        message.encode(self.machine.session.control.input());
        self.run_until(self.now);
    }

    fn welcome(&mut self) {
        let (session, features) = (SessionId::new(1), Features::LOOKOUT);
        self.say(Welcome { cluster: 1, epoch: 1, shards: 1, session, node: 1, features });
        assert!(self.machine.session.control.is_up());
    }

    fn end(&mut self) -> Error {
        self.run_until(self.machine.deadline());
        self.machine.failure().unwrap()
    }
}

#[test]
fn it_leaves_a_silent_address_as_soon_as_the_name_has() {
    let mut rig = Rig::joined("a:7");
    let last_heard = rig.now;
    while rig.wishes().is_empty() {
        rig.run_until(rig.machine.deadline());
    }
    assert_eq!(rig.next_try(), 1);
    let answered_at = rig.now;
    rig.answer("a", &[2]);
    assert_eq!(rig.next_try(), 2);
    assert!(rig.now - answered_at < LEASE / 100 && rig.now - last_heard < LEASE * 2 / 3);
}

#[test]
fn nothing_is_looked_up_for_an_address_or_while_a_server_answers() {
    let mut rig = Rig::new("10.0.0.1:7,10.0.0.2:7");
    assert_eq!(rig.refusals(), [1, 2, 1]);
    assert!(rig.wishes().is_empty());

    let mut rig = Rig::joined("a:7");
    for _ in 0..100 {
        rig.run_until(rig.now + LEASE / 6);
        rig.say(ControlReply::Renewed(rig.now.0));
        assert!(rig.machine.session.control.is_up() && rig.wishes().is_empty());
    }
}

#[test]
fn look_ups_keep_their_pace_however_long_the_outage() {
    let (mut rig, mut times) = (Rig::joined("a:7"), Vec::new());
    while times.len() < 100 {
        rig.refuse();
        for name in rig.wishes() {
            times.push(rig.now);
            rig.answer(&name, &[1]);
        }
    }
    assert!(times.windows(2).all(|it| (PAUSE..PAUSE * 2).contains(&(it[1] - it[0]))));
}

#[test]
fn a_look_up_that_hangs_is_not_repeated_and_holds_nothing_up() {
    let mut rig = Rig::new("a:7,a:8,10.0.0.3:7,b:7");
    assert_eq!(rig.wishes(), ["a", "b"]);
    assert_eq!(rig.refuse(), 3);
    rig.answer("b", &[2]);
    assert_eq!(rig.refusals(), [3, 2, 3]);
    rig.run_until(rig.now + PAUSE);
    rig.refuse();
    assert_eq!(rig.wishes(), ["b"]);
}

#[test]
fn a_failed_look_up_keeps_the_addresses_and_a_shuffled_one_their_order() {
    let mut rig = Rig::joined("a:7");
    rig.refuse();
    for answer in [&[1, 2, 3][..], &[], &[3, 2, 1], &[2, 1, 3]] {
        while rig.wishes().is_empty() {
            rig.refuse();
        }
        rig.answer("a", answer);
        while rig.refuse() != 3 {}
        assert_eq!(rig.refusals(), [1, 2, 3]);
    }
}

#[test]
fn a_name_that_did_not_resolve_is_tried_again() {
    let mut rig = Rig::new("a:7,10.0.0.3:7");
    assert_eq!(rig.wishes(), ["a"]);
    rig.answer("a", &[]);
    while rig.wishes().is_empty() {
        assert_eq!(rig.refuse(), 3);
    }
    rig.answer("a", &[1]);
    assert!(rig.refusals::<2>().contains(&1));
}

#[test]
fn joining_fails_at_once_when_no_name_resolves() {
    let mut rig = Rig::new("a:7,tcp://b:7");
    assert_eq!(rig.wishes(), ["a", "b"]);
    let start = rig.now;
    rig.answer("a", &[]);
    assert!(rig.machine.deadline() > start + LEASE);
    rig.answer("b", &[]);
    let words = format!(r#""a:7": {UNKNOWN}; "tcp://b:7": {UNKNOWN}"#);
    assert!(matches!(rig.end(), Error::Unreachable(cause) if cause == words));
    assert_eq!(rig.now, start);
}

#[test]
fn the_time_for_joining_covers_the_look_up() {
    let mut rig = Rig::new("a:7");
    let start = rig.now;
    assert!(rig.end().to_string().contains(r#""a:7": the look-up has no answer"#));
    assert_eq!(rig.now - start, Duration::from_secs(5));
}

#[test]
fn a_denial_ends_no_join_before_each_name_has_had_its_chance() {
    let mut rig = Rig::new("a:7,10.0.0.3:7");
    assert_eq!(rig.wishes(), ["a"]);
    let deny = |rig: &mut Rig| {
        let server = rig.next_try();
        rig.machine.session.give_up_control(Word::Denied(Fault::Denied.to_string()));
        server
    };
    assert_eq!([(); 3].map(|()| deny(&mut rig)), [3; 3]);
    rig.answer("a", &[1]);
    assert_eq!([(); 2].map(|()| deny(&mut rig)), [3, 1]);
    assert!(matches!(rig.machine.failure(), Some(Error::Denied(_))));
}

#[test]
fn a_server_that_answers_is_kept_until_another_does() {
    let mut rig = Rig::joined("a:7");
    rig.refuse();
    assert_eq!((rig.wishes().len(), rig.next_try()), (1, 1));
    rig.welcome();
    rig.answer("a", &[2]);
    assert!(rig.machine.session.control.is_up());
    assert_eq!(rig.refusals(), [1, 1, 2]);
    while rig.next_try() != 1 {
        rig.refuse();
    }
    rig.refuse();
    assert_eq!(rig.next_try(), 2);
    rig.welcome();
    assert_eq!(rig.refusals(), [2; 4]);
}

#[test]
fn a_standby_stays_when_a_name_that_had_it_moves() {
    let mut rig = Rig::joined("a:7");
    rig.refuse();
    assert_eq!(rig.wishes(), ["a"]);
    rig.answer("a", &[1, 5]);
    assert_eq!(rig.next_try(), 1);
    rig.welcome();
    rig.say(ControlReply::Standby(vec![Address::Tcp(at(5))]));
    while rig.wishes().is_empty() {
        rig.refuse();
    }
    rig.answer("a", &[2]);
    assert!(rig.refusals::<4>().contains(&5));
}

#[test]
fn a_name_that_keeps_moving_keeps_no_server_from_its_turn() {
    let mut rig = Rig::joined("a:7");
    rig.say(ControlReply::Standby(vec![Address::Tcp(at(5))]));
    rig.say(ControlReply::Standby(vec![Address::Tcp(at(6))]));
    let tried = Vec::from_iter((10..50).map(|moved| {
        rig.next_try();
        rig.run_until(rig.now + PAUSE);
        let server = rig.refuse();
        assert_eq!(rig.wishes(), ["a"]);
        rig.answer("a", &[moved]);
        server
    }));
    let has_all = |it: &[u8]| it.contains(&5) && it.contains(&6) && it.iter().any(|&it| it >= 10);
    assert!(tried.windows(10).all(has_all), "{tried:?}");
}
