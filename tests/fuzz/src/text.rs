//! Text from a user, from etcd or from another node, to each of its parsers.
#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use heirlock::ByteRange;
use heirlock::internals::model::{Address, SettingChanges, SpaceName, SpaceSettings};
use heirlock::internals::wire::{MemberNews, Message, Opcode, split_frame};
use heirlock::mirror::Offer;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // As etcd's values are read.
    let text = String::from_utf8_lossy(input);
    round_trip::<ByteRange>(&text);
    round_trip::<SpaceName>(&text);
    round_trip::<Address>(&text);
    let addresses = Address::split(&text);
    assert_eq!(Address::split(&Address::join(&addresses)), addresses);

    let changes = text.parse::<SettingChanges>().ok();
    let changed = changes.and_then(|it| SpaceSettings::default().with(&it).ok());
    for settings in SpaceSettings::from_json(input).into_iter().chain(changed) {
        assert_eq!(SpaceSettings::from_json(&settings.to_json()), Ok(settings));
    }

    if let Some(address) = offered_address(input.to_vec()) {
        let offer = Offer::new(GROUP, "", &address).expect("it is one line");
        assert_eq!(offered_address(offer.to_bytes()), Some(address));
    }
});

const GROUP: &str = "g";

fn round_trip<T: FromStr + Display + Debug + PartialEq>(text: &str) {
    let Ok(value) = text.parse::<T>() else { return };
    assert_eq!(value.to_string().parse().ok(), Some(value));
}

/// Where a member that has published this takes calls, if it is an offer.
fn offered_address(published: Vec<u8>) -> Option<String> {
    // Only the library can make a `Member`. This frame's body is its naming.
    let mut present = [0; 40];
    (present[0], present[4]) = (Opcode::Present as u8, 8);
    let (frame, body) = split_frame(&mut &present[..]).expect("it is whole");
    let news = MemberNews::decode(frame, body);
    let Ok(MemberNews::Member { mut member, .. }) = news else { panic!("{news:?}") };
    member.published = published;
    let own = Offer::new(GROUP, "", "").expect("it has no line break");
    own.candidates(member.node + 1, &[member]).pop().map(|it| it.address)
}
