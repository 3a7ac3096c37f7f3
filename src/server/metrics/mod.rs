//! Metrics, health and readiness over HTTP. Each request asks the threads afresh, so they pay
//! nothing between scrapes, and an answer shows that they all still turn.

mod exposition;
mod http;

use std::io;
use std::net::TcpListener;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::shard_thread::Delivery;
use super::threads::{ControlMail, Mailbox, Threads};
use crate::dispatch::{ControlStats, ShardStats, ToServer};
pub use exposition::Page;
pub use http::{Response, serve};

/// A thread that has not answered by then counts as stuck.
const PATIENCE: Duration = Duration::from_secs(2);
const PATHS: &str = "/metrics, /healthz, /readyz and /activez";

pub struct Monitor {
    pub control: Mailbox<ControlMail>,
    pub shards: Vec<Mailbox<Delivery>>,
}

impl Monitor {
    pub fn spawn(self, listener: TcpListener, threads: &mut Threads) -> io::Result<()> {
        http::spawn(listener, threads, move |path| self.answer(path))
    }

    fn answer(&self, path: &str) -> Response {
        let judge: fn(&ControlStats, &[ShardStats]) -> Response = match path {
            "/metrics" => |control, shards| Response::ok(exposition::render(control, shards)),
            "/healthz" => |_, _| Response::ok("healthy\n"),
            "/readyz" => |control, _| readiness(control),
            "/activez" => |control, _| match control.default.roster {
                Some(_) => Response::ok("active\n"),
                None => Response::unavailable("standby\n"),
            },
            _ => return Response::not_found(format!("there are {PATHS}\n")),
        };
        match self.ask_everyone(path == "/metrics") {
            Some((control, shards)) => judge(&control, &shards),
            None => Response::unavailable("a thread of the server does not answer\n"),
        }
    }

    fn ask_everyone(&self, is_scrape: bool) -> Option<(ControlStats, Vec<ShardStats>)> {
        let give_up_at = Instant::now() + PATIENCE;
        let left = || give_up_at.saturating_duration_since(Instant::now());
        let ((to_control, control), (to_shards, shards)) = (mpsc::channel(), mpsc::channel());
        self.control.tell_server(ToServer::Examine(to_control));
        let examine = || Delivery::Examine(to_shards.clone(), is_scrape);
        self.shards.iter().for_each(|shard| shard.send([examine()]));
        let shards = self.shards.iter().map(|_| shards.recv_timeout(left()).ok());
        let mut shards: Vec<_> = shards.collect::<Option<_>>()?;
        shards.sort_by_key(|shard| shard.default.row.shard);
        Some((control.recv_timeout(left()).ok()?, shards))
    }
}

/// Whether the server can do the job that it has, so that the next one may be restarted. It goes by
/// `default` alone, or one tenant's grace would take the server away from all.
fn readiness(control: &ControlStats) -> Response {
    if let Some(trouble) = control.default.trouble {
        return Response::unavailable(&format!("a standby that {trouble}\n"));
    }
    match control.default.roster.as_ref().map(|roster| &roster.status) {
        _ if control.is_rdma_down => Response::unavailable("no RDMA device has its address\n"),
        None if control.default.is_untried => {
            Response::unavailable("a standby that has yet to try its key\n")
        }
        None => Response::ok("ready to take over\n"),
        Some(status) if status.record_error.is_some() => {
            Response::unavailable("the record cannot be written\n")
        }
        Some(status) if status.grace => Response::unavailable("in grace\n"),
        Some(_) => Response::ok("ready\n"),
    }
}
