//! What the commands that keep running have in common.

use std::io::{self, ErrorKind, Write};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::Context;
use heirlock::Keys;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// A killed process keeps its port until the kernel has cancelled its io_uring accept.
const BIND_TIMEOUT: Duration = Duration::from_secs(1);

/// Finishes on SIGTERM or SIGINT, and reads the keys again on SIGHUP. Call it before announcing
/// anything, so that no signal finds the default handler.
pub fn stop_signal(keys: Option<Keys>) -> io::Result<impl Future<Output = ()>> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    let (sender, stop) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        while signals.forever().next() == Some(SIGHUP) {
            match keys.as_ref().map(Keys::reload) {
                Some(Ok(())) => tracing::info!("read the key file again"),
                Some(Err(error)) => tracing::error!(%error, "keeping the old keys"),
                None => tracing::info!("there is no key file to read again"),
            }
        }
        sender.send(())
    })?;
    Ok(async { _ = stop.await })
}

/// The usual soft limit of 1,024 is for programs that use `select`, and is a few hundred sessions.
pub fn allow_all_descriptors() -> io::Result<()> {
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?)
}

/// Binds and announces a listener. One that is not `guarded` must be on loopback.
pub fn listen(
    scheme: &str,
    address: &str,
    flag: &str,
    guarded: bool,
) -> anyhow::Result<TcpListener> {
    let address = address.strip_prefix(&format!("{scheme}://")).unwrap_or(address);
    let give_up_at = Instant::now() + BIND_TIMEOUT;
    let bound = loop {
        match TcpListener::bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < give_up_at => {
                std::thread::sleep(Duration::from_millis(5));
            }
            bound => break bound,
        }
    };
    let listener =
        bound.with_context(|| format!("cannot listen on {address:?}; choose another {flag}"))?;
    if !guarded && !listener.local_addr()?.ip().to_canonical().is_loopback() {
        let remedy = if scheme == "nbd" { "NBD has no keys, so" } else { "name a --key-file, or" };
        let refusal = format!(
            "anyone who can reach {flag} {address} can read or write the volume; {remedy} pass --insecure to accept that"
        );
        return Err(heirlock::Error::Config(refusal).into());
    }
    announce(&format!("{scheme}://{}", listener.local_addr()?));
    Ok(listener)
}

/// Metrics tell nothing that needs a key.
pub fn listen_for_metrics(address: Option<&str>) -> anyhow::Result<Option<TcpListener>> {
    address.map(|address| listen("http", address, "--metrics-listen", true)).transpose()
}

pub fn announce(url: &str) {
    // One whose output nobody reads still serves.
    let _ = writeln!(io::stdout(), "listening on {url}");
}

pub fn notify_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd; check NOTIFY_SOCKET");
    }
}
