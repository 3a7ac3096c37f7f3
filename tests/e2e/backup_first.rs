//! A failed primary's backup gets its locks ahead of everyone else.

use std::time::{Duration, Instant};

use heirlock_harness::{LONG_LEASE, Server, Shell, assert_fits, scaled, short_lease, token};
use serde_json::{Value, json};

const UNLIMITED: &str = "--recovery-period unlimited";

/// Node 1 holds `disk` in EX and names node 2 as its backup. Node 3 will want the lock.
struct Cluster {
    primary: Shell,
    backup: Shell,
    rival: Shell,
    server: Server,
    first_grant: Value,
}

impl Cluster {
    fn start(flags: &str, primary_lease: Duration) -> Self {
        let server = Server::start(flags);
        let (backup, rival) = (server.shell("--node 2"), server.shell("--node 3"));
        let mut primary = server.shell_with_lease(primary_lease, "--node 1 --backup 2");
        let first_grant = primary.acquire("disk", "ex");
        Self { primary, backup, rival, server, first_grant }
    }

    /// With an unlimited period, in which the primary has failed and the rival waits.
    fn recovering(flags: &str) -> Self {
        let mut cluster = Self::start(&format!("{UNLIMITED} {flags}"), LONG_LEASE);
        cluster.server.fence(&mut cluster.primary);
        cluster.backup.expect_failure_of(&cluster.primary);
        cluster.rival.send("acquire disk ex");
        cluster.server.await_waiters("disk", &[3]);
        cluster
    }

    /// With a period that ends by itself, and the earliest time at which it may. The backup claims
    /// before the failure, so that it is in time however slow the machine.
    fn inherited_for_a_period() -> (Self, Instant) {
        let period = scaled(Duration::from_secs(1));
        let flags = format!("--recovery-period {}ms", period.as_millis());
        let mut cluster = Self::start(&flags, LONG_LEASE);
        let Self { primary, backup, rival, server, .. } = &mut cluster;
        rival.send("acquire disk ex");
        backup.send(&format!("claim {} disk ex", primary.session));
        server.await_waiters("disk", &[3, 2]);
        let period_end = Instant::now() + period;
        server.fence(primary);
        backup.skip_to(json!({"event": "granted", "lock": "disk", "inherited": true}));
        (cluster, period_end)
    }

    fn close_recovery(&self) {
        self.server.run(&format!("recovery close {}", self.primary.session)).succeeds();
    }

    #[track_caller]
    fn expect_rival_granted(&mut self, unrecovered: bool) -> Value {
        let grant = json!({"event": "granted", "lock": "disk", "unrecovered": unrecovered});
        self.rival.expect(grant)
    }
}

#[test]
fn the_backup_asks_later_and_is_granted_first() {
    let mut cluster = Cluster::start(UNLIMITED, short_lease());
    cluster.primary.kill();
    cluster.backup.expect_failure_of(&cluster.primary);
    cluster.rival.send("acquire disk ex");
    cluster.server.await_waiters("disk", &[3]);

    let inherited = cluster.backup.claim(&cluster.primary, "disk");
    let unrecalled =
        json!([{"holders": [{"node": 2, "recalled": null}], "waiters": [{"node": 3}]}]);
    assert_fits(&cluster.server.rows("locks disk"), unrecalled);

    cluster.close_recovery();
    cluster.backup.expect_recall("disk", "ex");
    cluster.backup.release("disk settled");
    let last = cluster.expect_rival_granted(false);
    assert!(token(&cluster.first_grant) < token(&inherited) && token(&inherited) < token(&last));
}

#[test]
fn the_heir_is_recalled_when_the_period_ends_and_not_before() {
    let (mut cluster, period_end) = Cluster::inherited_for_a_period();
    cluster.backup.skip_to(json!({"event": "recall", "lock": "disk", "mode": "ex"}));
    assert!(Instant::now() >= period_end);
    cluster.server.await_waiters("disk", &[3]);

    cluster.backup.send("release disk settled");
    assert!(token(&cluster.expect_rival_granted(false)) > token(&cluster.first_grant));
}

#[test]
fn a_lock_that_the_heir_has_released_is_granted_when_the_period_ends() {
    let (mut cluster, period_end) = Cluster::inherited_for_a_period();
    cluster.backup.send("release disk settled");
    assert!(token(&cluster.expect_rival_granted(false)) > token(&cluster.first_grant));
    assert!(Instant::now() >= period_end);
}

#[test]
fn a_claim_made_before_the_server_has_noticed_waits_and_goes_first() {
    let mut cluster = Cluster::start(UNLIMITED, LONG_LEASE);
    let Cluster { primary, backup, rival, server, .. } = &mut cluster;
    primary.kill();
    rival.send("acquire disk ex");
    backup.send(&format!("claim {} disk ex", primary.session));
    backup.send(&format!("done {}", primary.session));
    server.await_waiters("disk", &[3, 2]);

    server.run("evict 1 --fenced").succeeds();
    let inherited = backup.skip_to(json!({"event": "granted", "inherited": true}));
    backup.skip_to(json!({"event": "recall", "lock": "disk"}));
    backup.send("release disk settled");
    assert!(token(&cluster.expect_rival_granted(false)) > token(&inherited));
}

#[test]
fn with_done_the_wait_is_the_lease_and_the_flush() {
    let mut cluster = Cluster::start(UNLIMITED, short_lease());
    let Cluster { primary, backup, rival, server, .. } = &mut cluster;
    primary.acquire("clean", "ex");
    primary.kill();
    rival.send("acquire disk ex");
    backup.expect_failure_of(primary);
    backup.claim(primary, "disk");
    backup.send(&format!("done {}", primary.session));
    backup.skip_to(json!({"event": "recall", "lock": "disk"}));
    server.await_waiters("disk", &[3]);

    backup.send("release disk settled");
    cluster.expect_rival_granted(false);
    assert_fits(&cluster.rival.acquire("clean", "ex"), json!({"unrecovered": false}));
    cluster.server.await_status(json!({"open_recoveries": 0, "marks": 0}));
}

#[test]
fn other_locks_are_granted_during_a_recovery() {
    let mut cluster = Cluster::recovering("");
    for lock in 0..16 {
        cluster.rival.acquire(&lock.to_string(), "ex");
    }
    cluster.server.await_status(json!({"open_recoveries": 1, "waiters": 1}));
}

#[test]
fn with_shard_scope_and_the_full_period_no_lock_is_granted() {
    let mut cluster = Cluster::recovering("--recovery-scope shard --full-period");
    for lock in 0..16 {
        cluster.rival.send(&format!("acquire {lock} ex"));
    }
    cluster.backup.claim(&cluster.primary, "disk");
    cluster.backup.done(&cluster.primary);
    cluster.backup.release("disk settled");
    cluster.server.await_status(json!({"open_recoveries": 1, "waiters": 17}));

    cluster.close_recovery();
    for _ in 0..17 {
        cluster.rival.expect(json!({"event": "granted", "unrecovered": false}));
    }
}

#[test]
fn after_give_up_the_lock_is_unrecovered_until_someone_settles_it() {
    let mut cluster = Cluster::recovering("");
    let session = cluster.primary.session.clone();
    cluster.backup.send(&format!("give-up {session}"));
    cluster.backup.expect(json!({"event": "gave-up", "session": session}));
    cluster.expect_rival_granted(true);
    cluster.backup.send(&format!("claim {session} disk ex")).expect_refusal("disk", "too-late");

    cluster.rival.release("disk");
    assert_fits(&cluster.rival.acquire("disk", "ex"), json!({"unrecovered": true}));
    cluster.rival.release("disk settled");
    assert_fits(&cluster.rival.acquire("disk", "ex"), json!({"unrecovered": false}));
}

#[test]
fn only_the_backup_may_claim_and_only_what_was_held() {
    let Cluster { primary, backup, rival, .. } = &mut Cluster::recovering("");
    let session = &primary.session;
    rival.send(&format!("claim {session} disk ex")).expect_refusal("disk", "not-backup");
    rival.send(&format!("done {session}"));
    rival.expect(json!({"event": "refused", "session": session, "reason": "not-backup"}));
    backup.send(&format!("claim {session} other ex")).expect_refusal("other", "not-held");
}

#[test]
fn release_takes_the_inherited_hold_first() {
    let Cluster { primary, backup, server, .. } = &mut Cluster::start(UNLIMITED, LONG_LEASE);
    backup.acquire("disk", "nl");
    server.fence(primary);
    backup.expect_failure_of(primary);
    assert_eq!(backup.claim(primary, "disk"), backup.claim(primary, "disk"));

    backup.release("disk settled");
    server.await_rows("locks disk", json!([{"holders": [{"mode": "nl"}], "marks": []}]));
    backup.release("disk");
}

#[test]
fn a_waiting_claim_can_be_cancelled_and_does_not_hold_up_a_close() {
    let Cluster { primary, backup, .. } = &mut Cluster::start(UNLIMITED, LONG_LEASE);
    let session = &primary.session;
    let claim = format!("claim {session} disk ex");
    backup.send(&claim).send("cancel disk").expect_refusal("disk", "cancelled");

    backup.send(&claim).send(&format!("done {session}"));
    let cancelled = json!([
        {"event": "refused", "lock": "disk", "reason": "cancelled"},
        {"event": "refused", "session": session, "reason": "cancelled"},
    ]);
    assert_fits(&backup.process.finish().succeeds().rows(), cancelled);
}

#[test]
fn a_backup_that_joins_late_is_told_and_can_be_a_script() {
    let server = Server::start(UNLIMITED);
    let primary = server.script("--json --node 1", "backup 2\nacquire disk pw\nabandon\n");
    let events = primary.fails(1, "abandoned").rows();
    let expected = json!([
        {"event": "ready"},
        {"event": "backup-set", "backup": 2, "write_through": false},
        {"event": "granted"},
        {"event": "lost"},
    ]);
    assert_fits(&events, expected);

    let session = events[0]["session"].as_str().unwrap();
    let script = format!("claim {session} disk ex\nrelease disk settled\ndone {session}\n");
    let expected = json!([
        {"event": "ready"},
        {"event": "node-failed", "node": 1, "session": session},
        {"event": "granted", "mode": "pw", "inherited": true, "unverified": false},
        {"event": "released"},
        {"event": "done"},
    ]);
    assert_fits(&server.script("--json --node 2", script).succeeds().rows(), expected);
    server.await_status(json!({"open_recoveries": 0, "marks": 0, "locks": 0}));
}
