//! The metrics and probes of a store or a node. Its own thread answers, which shows that it turns.

use std::cell::{Cell, OnceCell};
use std::net::TcpListener;
use std::rc::Rc;

use heirlock::internals::metrics::{Page, Response, serve};
use tokio::sync::{mpsc, oneshot};

pub trait Monitored: 'static {
    fn describe(&self, page: &mut Page);
    /// Why it cannot do its job now, if it cannot.
    fn trouble(&self) -> Option<&'static str>;
}

#[derive(Default)]
pub struct Counter(Cell<u64>);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.set(self.0.get() + count as u64);
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

/// Until it has its subject, it says that it is alive and not ready.
#[derive(Default)]
pub struct Monitor(OnceCell<Rc<dyn Monitored>>);

impl Monitor {
    pub fn watch(&self, subject: Rc<dyn Monitored>) {
        assert!(self.0.set(subject).is_ok(), "a process has one subject");
    }
}

pub fn start(listener: Option<TcpListener>) -> std::io::Result<Rc<Monitor>> {
    let monitor = Rc::<Monitor>::default();
    let Some(listener) = listener else { return Ok(monitor) };
    let (sender, mut requests) = mpsc::channel::<(String, oneshot::Sender<Response>)>(1);
    tokio_uring::spawn(serve(listener, move |path| {
        let (reply, answer) = oneshot::channel();
        let _ = sender.blocking_send((path.into(), reply));
        answer.blocking_recv().unwrap_or_else(|_| Response::unavailable("it is stopping\n"))
    })?);
    let asked = monitor.clone();
    tokio_uring::spawn(async move {
        while let Some((path, reply)) = requests.recv().await {
            let _ = reply.send(answer(&path, asked.0.get().map(|it| &**it)));
        }
    });
    Ok(monitor)
}

fn answer(path: &str, subject: Option<&dyn Monitored>) -> Response {
    match (path, subject.map_or(Some("waiting for the store"), |it| it.trouble())) {
        ("/metrics", _) => {
            let mut page = Page::default();
            subject.inspect(|it| it.describe(&mut page));
            Response::ok(page.into_text())
        }
        ("/healthz", _) => Response::ok("healthy\n"),
        ("/readyz", None) => Response::ok("ready\n"),
        ("/readyz", Some(trouble)) => Response::unavailable(&format!("{trouble}\n")),
        _ => Response::not_found("there are /metrics, /healthz and /readyz\n".into()),
    }
}
