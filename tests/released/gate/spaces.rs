//! A release that knows no spaces must not put anyone who names one in `default`.

use heirlock_harness::{Listeners, Process, Server, assert_fits};
use rustix::process::Signal;
use serde_json::json;

use crate::keys::Keys;
use crate::{released, today};

#[test]
fn a_client_of_a_space_is_refused_and_leaves_no_session() {
    if Process::run(&mut released().command("--help")).lines.concat().contains("--space") {
        return;
    }
    for keys in [Keys::none(), Keys::released()] {
        let key = keys.cluster();
        let mut server = Server::start_with(&released(), Listeners::fresh(), &key);
        server.client = today();
        for (words, status) in
            [("shell", 1), ("run a -- true", 75), ("status", 1), ("space list", 1)]
        {
            server.run(&format!("--space blue {key} {words}")).fails(status, "has no spaces");
        }
        assert_fits(&server.rows(&format!("status {key}")), json!([{"sessions": 0}]));
        let log = server.process.end_with(Signal::TERM).succeeds().stderr;
        assert!(!log.contains("joined"), "{log}");
    }
}
