//! The real messages, among stand-ins for what they use of the store and the sockets.

#[allow(dead_code)]
#[path = "../../../../../src/bin/heirlock/reference/rpc/message.rs"]
pub mod message;
pub mod net;
#[allow(dead_code)]
#[path = "../../../../../src/bin/heirlock/reference/patch.rs"]
pub mod patch;

pub const STRIPE_BYTES: usize = 64 << 10;
pub type Stripe = u64;

pub mod store {
    #[derive(Debug, PartialEq, Eq)]
    pub struct Volume {
        pub id: u32,
        pub bytes: u64,
    }

    #[derive(Debug, PartialEq, Eq)]
    pub struct Description {
        pub volume: Volume,
        pub highest_fence: (u64, super::Stripe),
    }
}
