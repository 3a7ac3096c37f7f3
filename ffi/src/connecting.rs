//! Joining, which dropping its future calls off.

use heirlock::internals::forks::Process;
use heirlock::internals::signals::Blocked;
use heirlock::{ClientBuilder, Error, Refusal};

use crate::failure::{Outcome, explained};
use crate::options::{TimeLimits, within};
use crate::session::{Session, Threads};

const TOO_SLOW: &str = "cannot join within `connect_limit_ms`; check that `heirlock serve` runs \
                        there, and that no other process is this node";

/// A session that is called off or too slow takes up to a second to close. Nobody waits for that:
/// it has no locks, so its threads call neither the flush hook nor the invalidation hook.
pub async fn connect(builder: ClientBuilder, limits: TimeLimits) -> Outcome<Session> {
    let process = Process::this()?;
    let (joining, threads) = {
        let _signals = Blocked::all();
        let (client, threads) = builder.start_with_threads();
        (within(client, limits.connect), threads)
    };
    let answer = joining.await;
    let is_late = matches!(answer, Err(Error::Refused(Refusal::Timeout)));
    let threads = Threads(if is_late { Vec::new() } else { threads });
    let client = explained(answer, Refusal::Timeout, TOO_SLOW)?;
    Ok(Session { client, limits, process, _threads: threads })
}
