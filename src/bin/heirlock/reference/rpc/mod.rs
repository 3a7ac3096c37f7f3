//! Calls to the store and to a backup: many in flight on one connection, answered in any order.

mod caller;
mod handshake;
mod message;

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use heirlock::Keys;
use heirlock::internals::auth::Denial;
use tokio::sync::Semaphore;

use super::net::{Reader, Writer};
pub use caller::Caller;
pub use message::{Answer, Call};

/// Calls that a caller waits for on one connection. Further ones wait their turn.
const IN_FLIGHT_MAX: usize = 512;

/// Answers a connection's calls. Each begins in its order, and goes on in a task if it must wait.
pub async fn serve<F>(
    mut reader: Reader,
    writer: Rc<Writer>,
    keys: Option<Keys>,
    answer: impl Fn(Call) -> F,
) -> io::Result<()>
where
    F: Future<Output = Answer> + 'static,
{
    if let Some(keys) = keys {
        handshake::challenge(&mut reader, &writer, &keys).await?;
    }
    writer.in_handshake.set(false);
    // More than a caller uses, so that its pings are read however slow the answers are.
    let slots = Arc::new(Semaphore::new(2 * IN_FLIGHT_MAX));
    loop {
        writer.room().await;
        let (number, mut answer) = match Call::receive(&mut reader).await? {
            (number, Call::Greet) => {
                Answer::refusal(Denial::Unguarded).send(number, &writer);
                return Ok(());
            }
            (number, Call::Ping) => {
                Answer::DONE.send(number, &writer);
                continue;
            }
            (number, call) => (number, Box::pin(answer(call))),
        };
        if let Some(answer) = answer.as_mut().now_or_never() {
            answer.send(number, &writer);
            continue;
        }
        let (slot, writer) = (slots.clone().acquire_owned().await, writer.clone());
        tokio_uring::spawn(async move {
            answer.await.send(number, &writer);
            drop(slot);
        });
    }
}
