//! Finding the active server over RDMA.

use heirlock_harness::{Etcd, assert_fits};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn a_standby_points_at_the_active_servers_rdma_listener_and_then_takes_over() {
    let etcd = Etcd::start();
    let (mut active, standby) = (etcd.server(""), etcd.server(""));
    assert!(active.url.starts_with("rdma://"), "use scripts/test-rdma");
    let status = standby.await_roles(&["standby", "active"]);
    assert_fits(&status["servers"][1], json!({"url": active.url}));
    let mut holder = standby.shell("");
    let grant = holder.acquire("disk", "ex");
    active.process.end_with(Signal::TERM).succeeds();
    assert_eq!(holder.acquire("disk", "ex"), grant);
    standby.await_status(json!({"locks": 1, "grace": false}));
}
