//! Time limits on joining and ending, and a join that is called off.

use std::net::TcpListener;
use std::time::Duration;

use heirlock::{Client, Config, Error, Refusal};

use crate::support::*;

const BRIEFLY: Duration = Duration::from_millis(20);

#[track_caller]
fn assert_times_out<T: std::fmt::Debug>(outcome: Result<T, Error>) {
    assert!(matches!(outcome, Err(Error::Refused(Refusal::Timeout))), "{outcome:?}");
}

#[test]
fn with_no_server_closing_and_abandoning_end_at_their_limits() {
    let (server, [client]) = server_and_clients();
    drop(server);
    assert_times_out(client.close().timeout(BRIEFLY).finish());
    assert_times_out(client.abandon().timeout(BRIEFLY).finish());
    assert!(matches!(client.close().timeout(PATIENCE).wait(), Err(Error::Lost)));
}

#[test]
fn a_close_that_has_timed_out_goes_on() {
    let (_server, [client]) = server_and_clients();
    let guard = take(&client, LOCK, EX);
    assert_times_out(client.close().timeout(BRIEFLY).wait());
    drop(guard);
    assert!(matches!(client.next_notice().timeout(PATIENCE).wait(), Err(Error::Closed)));
}

#[test]
fn the_limit_on_joining_covers_the_wait_for_an_earlier_life() {
    let server = server();
    let first = Client::connect(config(&server).node(1)).unwrap();
    assert_times_out(Client::builder(config(&server).node(1)).start().timeout(BRIEFLY).finish());
    let other = Client::builder(config(&server)).start().timeout(PATIENCE).finish().unwrap();
    assert_eq!(other.cluster(), first.cluster());
    assert_ne!(other.cluster(), client(&self::server()).cluster());
}

#[test]
fn the_limit_on_joining_outlasts_the_default_but_not_a_connect_timeout() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = Config::new(silent.local_addr().unwrap().to_string());
    let join = |config| Client::builder(config).start().timeout(Duration::from_millis(5500));
    assert_times_out(join(config.clone()).finish());
    let outcome = join(config.connect_timeout(BRIEFLY)).finish();
    assert!(matches!(outcome, Err(Error::Unreachable(_))), "{outcome:?}");
}

#[test]
fn a_join_that_is_called_off_leaves_no_thread() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let config =
        Config::new(silent.local_addr().unwrap().to_string()).connect_timeout(Duration::MAX);
    let (joining, threads) = Client::builder(config).on_flush(|_| Ok(())).start_with_threads();
    drop(joining.waiting());
    assert_eq!(threads.into_iter().map(|thread| thread.join().unwrap()).count(), 2);
}

#[test]
fn a_join_that_is_called_off_too_late_frees_the_node() {
    let server = server();
    let mut joining = Client::builder(config(&server).node(1)).start();
    let rival = || Client::builder(config(&server).node(1)).start().timeout(PATIENCE / 4).finish();
    // The answer is never taken, although it has come.
    if let Some(woken) = joining.until_woken() {
        woken.unwrap().close().wait().unwrap();
    }
    drop(joining);
    rival().unwrap();
}
