//! etcd keeps every put until it is compacted, so servers must put little.

use base64::prelude::*;
use heirlock_harness::Etcd;
use serde_json::json;

/// The revision, and the keys that were put after an earlier one.
fn put_since(etcd: &Etcd, earlier: u64) -> (u64, Vec<String>) {
    let found = &etcd.control("get --prefix /heirlock/ --write-out json").rows()[0];
    let keys = found["kvs"].as_array().unwrap().iter();
    let keys = keys.filter(|it| it["mod_revision"].as_u64() > Some(earlier));
    let name = |key: &str| String::from_utf8(BASE64_STANDARD.decode(key).unwrap()).unwrap();
    let keys = keys.map(|it| name(it["key"].as_str().unwrap()).replace("/heirlock/", ""));
    (found["header"]["revision"].as_u64().unwrap(), keys.collect())
}

#[test]
fn a_run_puts_no_part_that_has_a_lasting_node() {
    let etcd = Etcd::start();
    let (active, _standby) = (etcd.server(""), etcd.server(""));
    active.await_status(json!({"standbys": [{"state": "cold"}]}));
    let _nodes = [1, 2, 3].map(|node| active.shell(&format!("--node {node}")));
    let (before, _) = put_since(&etcd, 0);
    active.run("run disk --lease 60s -- true").succeeds();
    let (after, keys) = put_since(&etcd, before);
    assert_eq!(after - before, 2, "one write to join, and one to close");
    let [counters, its_part, serial] = &keys[..] else { panic!("{keys:?}") };
    assert!(
        counters == "record/00" && **its_part >= *"record/32" && serial == "serial",
        "{keys:?}"
    );
}
