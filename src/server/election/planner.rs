//! Keeps the plans of this server's spaces up to date: who follows each, and where a drain sends it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::placement;
use super::registry::Views;
use super::seats::InUse;
use crate::model::limits::HAND_OVER_TIME_MAX;
use crate::model::{SpaceName, Time};
use crate::record::etcd::Directory;

/// After this a move that has not come about is called off.
const MOVE_TIME_MAX: Duration = HAND_OVER_TIME_MAX.saturating_mul(2);

/// Without `--replicate`, a space that nobody has used has nothing to hand over, and so no follower.
pub async fn run(mut directory: Directory, mut views: Views, replicates: bool, in_use: InUse) {
    // By space and the revision of its plan: when the move was first seen.
    let mut moves = BTreeMap::<(SpaceName, i64), Time>::new();
    let mut view = views.next().await;
    loop {
        let (listing, now) = (&view.listing, Time::now());
        let moving = listing.spaces.iter().filter(|it| it.1.plan.is_some_and(|it| it.is_move));
        let moving = moving.map(|(&name, it)| (name, it.plan_revision));
        moves = moving.map(|it| (it, moves.get(&it).copied().unwrap_or(now))).collect();
        let needs_follower =
            |name| replicates || in_use.borrow().get(&name).is_some_and(|it| it.get());
        let is_overdue =
            |name| now - moves[&(name, listing.spaces[&name].plan_revision)] > MOVE_TIME_MAX;
        let own = view.own_entry().filter(|_| view.trouble.is_none());
        let plans =
            own.map(|it| placement::new_plans(listing, it.name(), needs_follower, is_overdue));
        let mut has_changed = false;
        for (name, plan) in plans.unwrap_or_default() {
            match directory.set_plan(name, &listing.spaces[&name], plan).await {
                Ok(is_set) => has_changed |= is_set,
                Err(error) => {
                    tracing::debug!(%error, space = %name, "cannot write a space's plan");
                    break;
                }
            }
        }
        view = if has_changed { views.fresh().await } else { views.next().await };
    }
}
