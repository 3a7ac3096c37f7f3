//! `heirlock top`, and "why is my request stuck?".

use heirlock_harness::{Server, assert_fits};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn a_stuck_request_is_explained() {
    let mut server = Server::start("--recovery-period 10m");
    let [mut primary, mut first, mut second] =
        ["--node 1 --backup 2", "--node 3", "--node 4"].map(|it| server.shell(it));
    primary.acquire("7", "ex");
    first.acquire("8", "ex");
    second.send("acquire 8 ex").send("acquire 7 pr");
    first.send("acquire 7 pr");
    server.fence(&mut primary);
    server.await_status(json!({"waiters": 3}));

    let sample = &server.rows("top --interval 100ms")[0];
    let contended =
        json!([{"waiter_count": 2, "blocked_by": primary.session}, {"holders": [{"node": 3}]}]);
    assert_fits(
        sample,
        json!({"contended": contended, "recoveries": [{"node": 1}], "shards": [{}, {}]}),
    );
    assert_eq!(sample["shards"][0]["rates"]["grants_per_sec"], 0.0);
    let says = |server: &Server, words, phrase| {
        let text = server.run(words).succeeds().lines.join("\n");
        assert!(text.contains(phrase), "{text}");
    };
    says(&server, "top --interval 100ms", "a recovery");
    says(&server, "locks 7", "node 1 failed, and node 2 goes first");
    says(&server, "locks 8", "recalled for ex");

    first.kill();
    server.process.end_with(Signal::KILL);
    server.restart("");
    server.await_waiters("8", &[4]);
    says(&server, "locks 8", "blocked  by the grace");
}
