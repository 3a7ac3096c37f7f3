//! Which locks TPC-C's transactions take. `scripts/compare` uses this file too.

use fastrand::Rng;
use heirlock::Mode::{self, Exclusive, ProtectedRead};

pub const WAREHOUSES: u64 = 1200;
pub const CLIENTS: usize = 64;

/// A warehouse's locks are its own, its districts', their customers' and its groups of stock.
pub const LOCKS_PER_WAREHOUSE: u64 = STOCK + STOCK_GROUPS;
const DISTRICT: u64 = 1;
const CUSTOMERS: u64 = DISTRICT + DISTRICTS;
const STOCK: u64 = CUSTOMERS + DISTRICTS;
const DISTRICTS: u64 = 10;
const STOCK_GROUPS: u64 = 100;

/// With its district, a new order has no more than 14 exclusive locks.
const ORDER_LINES_LOCKED_MAX: usize = 13;
/// A stock level looks at so many recent orders.
const RECENT_ORDERS: usize = 20;

/// Replaces `locks` with those of a new transaction, by number, each once.
pub fn draw(warehouses: u64, random: &mut Rng, locks: &mut Vec<(u64, Mode)>) {
    let warehouse = |random: &mut Rng| random.u64(..warehouses) * LOCKS_PER_WAREHOUSE;
    let (home, district) = (warehouse(random), random.u64(..DISTRICTS));
    let mostly_home = |random: &mut Rng, percent_remote| {
        if random.u8(..100) < percent_remote { warehouse(random) } else { home }
    };
    let stock = |random: &mut Rng| STOCK + random.u64(..STOCK_GROUPS);
    let (its_district, its_customers) = (home + DISTRICT + district, home + CUSTOMERS + district);
    locks.clear();
    match random.u8(..100) {
        // A new order.
        0..45 => {
            locks.extend([home, its_customers].map(|it| (it, ProtectedRead)));
            locks.push((its_district, Exclusive));
            let lines = 0..random.usize(5..=15).min(ORDER_LINES_LOCKED_MAX);
            locks.extend(lines.map(|_| (mostly_home(random, 1) + stock(random), Exclusive)));
        }
        // A payment. The history has no locks of its own, so a group of stock stands for its row.
        45..88 => {
            let customers = mostly_home(random, 15) + CUSTOMERS + district;
            let history = home + stock(random);
            locks.extend([home, its_district, customers, history].map(|it| (it, Exclusive)));
        }
        // An order's status.
        88..92 => locks.extend([its_district, its_customers].map(|it| (it, ProtectedRead))),
        // A delivery, to every district.
        92..96 => locks.extend((DISTRICT..STOCK).map(|it| (home + it, Exclusive))),
        // A stock level.
        _ => {
            locks.push((its_district, ProtectedRead));
            locks.extend((0..RECENT_ORDERS).map(|_| (home + stock(random), ProtectedRead)));
        }
    }
    locks.sort_unstable_by_key(|&(number, _)| number);
    locks.dedup();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transactions_have_the_mix_and_the_locks_of_their_kinds() {
        let (mut random, mut locks, mut kinds) = (Rng::with_seed(1), Vec::new(), [0_u32; 5]);
        for _ in 0..20_000 {
            draw(3, &mut random, &mut locks);
            assert!(locks.is_sorted_by(|one, next| one.0 < next.0));
            assert!(locks.iter().all(|&(number, _)| number < 3 * 121));
            let shared = locks.iter().filter(|(_, mode)| *mode == ProtectedRead).count();
            kinds[match (shared, locks.len() - shared) {
                (2, 2..=14) => 0,
                (0, 4) => 1,
                (2, 0) => 2,
                (0, 20) => 3,
                (3..=21, 0) => 4,
                _ => panic!("{locks:?}"),
            }] += 1;
        }
        assert_eq!(kinds.map(|count| (count + 100) / 200), [45, 43, 4, 4, 4]);
    }
}
