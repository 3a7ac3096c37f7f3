//! `Config::space`.

use heirlock::{Client, Error};
use heirlock_harness::{Process, heirlock};

use crate::support::{EX, LOCK, config, server};

#[test]
fn one_node_holds_one_lock_in_each_space() {
    let server = server();
    Process::run(heirlock("space create blue --server").arg(server.url())).succeeds();
    let join = |space| Client::connect(config(&server).node(1).space(space)).unwrap();
    let (ours, theirs) = (join("default"), join("blue"));
    assert_ne!(ours.cluster(), theirs.cluster());
    let _both = [&ours, &theirs].map(|client| client.lock(LOCK, EX).wait().unwrap());
}

#[test]
fn a_name_that_is_unknown_or_no_name_is_an_error() {
    let server = server();
    for (name, words) in
        [("blue", "there is no space `blue`"), ("Blue", "no name"), ("", "no name")]
    {
        let outcome = Client::connect(config(&server).space(name)).map(drop);
        assert!(matches!(&outcome, Err(Error::Config(it)) if it.contains(words)), "{outcome:?}");
    }
}
