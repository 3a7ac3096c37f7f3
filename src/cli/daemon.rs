//! What the commands that keep running have in common.

use std::io::{self, ErrorKind, Write};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::Context;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// A killed process keeps its port until the kernel has cancelled its io_uring accept.
const PORT_PATIENCE: Duration = Duration::from_secs(1);

/// Finishes on SIGTERM or SIGINT. Call it before announcing anything, so that no signal finds the
/// default handler.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut signals, (sender, stop)) =
        (Signals::new([SIGTERM, SIGINT])?, tokio::sync::oneshot::channel());
    std::thread::Builder::new()
        .name("signals".into())
        .spawn(move || sender.send(signals.forever().next()))?;
    Ok(async { _ = stop.await })
}

/// Binds and announces a listener that has no way to check who connects.
pub fn listen(
    scheme: &str,
    address: &str,
    flag: &str,
    insecure: bool,
) -> anyhow::Result<TcpListener> {
    let address = address.strip_prefix(&format!("{scheme}://")).unwrap_or(address);
    let give_up_at = Instant::now() + PORT_PATIENCE;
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
    if !insecure && !listener.local_addr()?.ip().to_canonical().is_loopback() {
        let refusal = format!(
            "anyone who can reach {flag} {address} can read or write the volume; pass --insecure to accept that"
        );
        return Err(heirlock::Error::Config(refusal).into());
    }
    announce(&format!("{scheme}://{}", listener.local_addr()?));
    Ok(listener)
}

pub fn announce(url: &str) {
    // One whose output nobody reads still serves.
    let _ = writeln!(io::stdout(), "listening on {url}");
}
