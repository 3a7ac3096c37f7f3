//! A packet between the stand-in for libdlm and the agent.
#![no_main]

use heirlock::internals::agent::{Call, PACKET_BYTES_MAX, Reply};

libfuzzer_sys::fuzz_target!(|packet: &[u8]| {
    if let Some(call) = Call::decode(packet) {
        assert!(call.encode().len() <= PACKET_BYTES_MAX);
        assert_eq!(Call::decode(&call.encode()), Some(call));
    }
    if let Some(reply) = Reply::decode(packet) {
        assert_eq!(Reply::decode(&reply.encode()), Some(reply));
    }
});
