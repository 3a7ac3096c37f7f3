//! Lock ids, how text becomes one, and which shard owns one.

use std::fmt;

use sha2::{Digest, Sha256};

/// Names a lock: any 128-bit number.
///
/// Text converts as it does on the command line. A decimal or `0x` number is that number, `A:B`
/// is [a pair](Self::pair), and anything else is [a name](Self::named).
///
/// ```
/// use heirlock::LockId;
///
/// assert_eq!(LockId::from("0x2a"), LockId::new(42));
/// assert_eq!(LockId::from("7:9"), LockId::pair(7, 9));
/// assert_eq!(LockId::from("volume/7"), LockId::named("volume/7"));
/// ```
// Two halves, not a `u128`, whose alignment would pad every table entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LockId {
    high: u64,
    low: u64,
}

impl LockId {
    /// The lock with this number.
    pub const fn new(number: u128) -> Self {
        Self::pair((number >> 64) as u64, number as u64)
    }

    /// The lock with these halves, such as a volume and a stripe.
    pub const fn pair(high: u64, low: u64) -> Self {
        Self { high, low }
    }

    /// The lock with this name: the first 16 bytes of its SHA-256, read as a big-endian number.
    pub fn named(name: impl AsRef<[u8]>) -> Self {
        let digest = Sha256::digest(name);
        Self::new(u128::from_be_bytes(std::array::from_fn(|index| digest[index])))
    }

    /// The number.
    pub const fn get(self) -> u128 {
        (self.high as u128) << 64 | self.low as u128
    }

    /// The high and the low half.
    pub const fn halves(self) -> (u64, u64) {
        (self.high, self.low)
    }

    /// Which of a server's `shards` owns this lock. The function is part of the protocol.
    #[inline]
    pub const fn shard(self, shards: usize) -> usize {
        if shards == 1 {
            return 0;
        }
        (((mix(self.low ^ mix(self.high)) >> 32) * shards as u64) >> 32) as usize
    }
}

/// MurmurHash3's 64-bit finaliser.
const fn mix(mut word: u64) -> u64 {
    word = (word ^ (word >> 33)).wrapping_mul(0xff51_afd7_ed55_8ccd);
    word = (word ^ (word >> 33)).wrapping_mul(0xc4ce_b9fe_1a85_ec53);
    word ^ (word >> 33)
}

fn parse_number(text: &str) -> Option<u128> {
    let (digits, radix) = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => (digits, 16),
        None => (text, 10),
    };
    // `from_str_radix` would take a sign, and "+1" is a name.
    u128::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))
}

fn parse_pair(text: &str) -> Option<LockId> {
    let half = |text| u64::try_from(parse_number(text)?).ok();
    let (high, low) = text.split_once(':')?;
    Some(LockId::pair(half(high)?, half(low)?))
}

impl From<&str> for LockId {
    fn from(text: &str) -> Self {
        parse_number(text)
            .map(Self::new)
            .or_else(|| parse_pair(text))
            .unwrap_or_else(|| Self::named(text))
    }
}

impl From<&String> for LockId {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<String> for LockId {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl std::str::FromStr for LockId {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(text.into())
    }
}

impl From<u64> for LockId {
    fn from(number: u64) -> Self {
        Self::pair(0, number)
    }
}

impl From<(u64, u64)> for LockId {
    fn from((high, low): (u64, u64)) -> Self {
        Self::pair(high, low)
    }
}

/// Prints text that converts back to the same id.
impl fmt::Display for LockId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.high {
            0 => write!(formatter, "{}", self.low),
            1..=0xffff_ffff => write!(formatter, "{}:{}", self.high, self.low),
            _ => write!(formatter, "{:#034x}", self.get()),
        }
    }
}

impl fmt::Debug for LockId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "LockId({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_the_start_of_its_sha256() {
        assert_eq!(LockId::from("abc").get(), 0xba7816bf_8f01cfea_414140de_5dae2223);
    }

    #[test]
    fn text_that_is_nearly_a_number_is_a_name() {
        let too_wide = format!("{}0", u128::MAX);
        for text in ["+1", "-1", "0x", "0x+1", "1:", "1:2:3", "18446744073709551616:0", &too_wide] {
            assert_eq!(LockId::from(text), LockId::named(text), "{text}");
        }
    }

    #[test]
    fn printed_ids_convert_back() {
        for id in [LockId::new(0), LockId::pair(7, 9), LockId::named("x"), LockId::new(u128::MAX)] {
            assert_eq!(LockId::from(id.to_string().as_str()), id);
        }
    }

    #[test]
    fn sequential_strided_and_named_ids_spread_evenly() {
        const IDS: u64 = 48_000;
        type Pattern = fn(u64) -> LockId;
        let patterns: [(&str, Pattern); 6] = [
            ("sequential", LockId::from),
            ("stride 4096", |n| LockId::from(n << 12)),
            ("stride 2^40", |n| LockId::from(n << 40)),
            ("high half", |n| LockId::pair(n, 0)),
            ("equal halves", |n| LockId::pair(n, n)),
            ("named", |n| LockId::named(format!("volume/{n}"))),
        ];
        for (name, pattern) in patterns {
            let ids: Vec<_> = (0..IDS).map(pattern).collect();
            for shards in [2, 3, 8, 16] {
                let mut counts = vec![0_u64; shards];
                ids.iter().for_each(|id| counts[id.shard(shards)] += 1);
                let fair = IDS / shards as u64;
                let even = counts.iter().all(|count| count.abs_diff(fair) < fair / 12);
                assert!(even, "{name} over {shards} shards: {counts:?}");
            }
        }
    }
}
