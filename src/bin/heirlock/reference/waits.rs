//! What a store or a node is waiting for, so that no long wait goes unsaid.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use heirlock::internals::metrics::Page;

/// A wait of this length is logged, and again as often while it lasts.
pub const LONG_WAIT: Duration = Duration::from_secs(5);

/// A label in the metrics, and what the log says of it.
pub type Cause = (&'static str, &'static str);

pub struct Waits {
    causes: &'static [Cause],
    /// Since when, and the stripe if it is about one.
    open: RefCell<BTreeMap<Key, (Instant, Option<u64>)>>,
    begun: Cell<u64>,
}

/// By cause, and then oldest first.
type Key = (&'static str, u64);

struct Wait<'a>(&'a Waits, Key);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.open.borrow_mut().remove(&self.1);
    }
}

impl Waits {
    pub fn new(causes: &'static [Cause]) -> Self {
        Self { causes, open: RefCell::default(), begun: Cell::new(0) }
    }

    /// Work that is over at once costs nothing here.
    pub async fn during<T>(
        &self,
        cause: Cause,
        stripe: Option<u64>,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = pin!(work);
        if let Poll::Ready(outcome) = poll_fn(|it| Poll::Ready(work.as_mut().poll(it))).await {
            return outcome;
        }
        let wait = Wait(self, (cause.0, self.begun.replace(self.begun.get() + 1)));
        self.open.borrow_mut().insert(wait.1, (Instant::now(), stripe));
        work.await
    }

    /// How long the oldest has lasted, and its stripe.
    pub fn longest(&self, (label, _): Cause) -> Option<(Duration, Option<u64>)> {
        let open = self.open.borrow();
        let (_, &(since, stripe)) = open.range((label, 0)..=(label, u64::MAX)).next()?;
        Some((since.elapsed(), stripe))
    }

    pub fn is_long(&self, cause: Cause) -> bool {
        self.longest(cause).is_some_and(|it| it.0 >= LONG_WAIT)
    }

    pub async fn log_long_ones(&self) {
        loop {
            tokio::time::sleep(LONG_WAIT / 5).await;
            let mut has_logged = false;
            for &cause in self.causes {
                if let Some((waited, stripe)) = self.longest(cause).filter(|it| it.0 >= LONG_WAIT) {
                    tracing::warn!(
                        seconds = waited.as_secs(),
                        stripe,
                        "has waited long for {}",
                        cause.1
                    );
                    has_logged = true;
                }
            }
            tokio::time::sleep(LONG_WAIT * has_logged.into()).await;
        }
    }

    pub fn describe(&self, name: &str, page: &mut Page) {
        page.family(name, "How long the oldest wait for each thing has lasted.");
        for &cause in self.causes {
            let seconds = self.longest(cause).map_or(0.0, |it| it.0.as_secs_f64());
            page.sample(name, &format!("{{for=\"{}\"}}", cause.0), seconds);
        }
    }
}
