//! Scrapes and probes, served by hyper on one thread: one `GET` or `HEAD` to a connection.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::tcp::OwnedReadHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{self, JoinHandle};
use tokio::time::{Instant, sleep};

use crate::doorbell::Doorbell;
use crate::model::limits::{HANDSHAKE_TIMEOUT, HTTP_REQUEST_BYTES_MAX, SCRAPERS_MAX};
use crate::server::threads::Threads;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// More than there are connections, since an answer under way outlives one that is closed.
const ANSWERS_MAX: usize = 2 * SCRAPERS_MAX;

pub struct Response(StatusCode, String);

impl Response {
    pub fn ok(body: impl Into<String>) -> Self {
        Self(StatusCode::OK, body.into())
    }

    pub fn not_found(body: String) -> Self {
        Self(StatusCode::NOT_FOUND, body)
    }

    pub fn unavailable(body: &str) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, body.into())
    }
}

/// `answer` may wait for a stuck thread, so it runs on the runtime's blocking pool.
pub fn spawn(
    listener: std::net::TcpListener,
    threads: &mut Threads,
    answer: impl Fn(&str) -> Response + Send + Sync + 'static,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_name("metrics")
        .build()?;
    let doorbell = Doorbell::new()?;
    #[allow(deprecated, reason = "`AsyncFd::new` is sound for an owner of its descriptor")]
    let (serving, stop) = {
        let _context = runtime.enter();
        (serve(listener, answer)?, AsyncFd::new(doorbell.clone())?)
    };
    threads.spawn("metrics", Some(doorbell), move |_| {
        runtime.spawn(serving);
        let stopped = runtime.block_on(stop.readable()).map(drop);
        runtime.shutdown_background();
        stopped
    })
}

/// The same on the caller's runtime.
pub fn serve(
    listener: std::net::TcpListener,
    answer: impl Fn(&str) -> Response + Send + Sync + 'static,
) -> io::Result<impl Future<Output = ()>> {
    listener.set_nonblocking(true)?;
    let service = Service { answer: Arc::new(answer), slots: Semaphore::new(ANSWERS_MAX).into() };
    Ok(service.accept(TcpListener::from_std(listener)?))
}

#[derive(Clone)]
struct Service {
    answer: Arc<dyn Fn(&str) -> Response + Send + Sync>,
    slots: Arc<Semaphore>,
}

impl Service {
    async fn accept(self, listener: TcpListener) {
        let mut open = VecDeque::<(JoinHandle<()>, Arc<AtomicBool>)>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            open.retain(|(task, _)| !task.is_finished());
            if open.len() >= SCRAPERS_MAX {
                let idle = open.iter().position(|(_, has_asked)| !has_asked.load(Relaxed));
                open.remove(idle.unwrap_or(0)).inspect(|(task, _)| task.abort());
            }
            let has_asked = Arc::<AtomicBool>::default();
            open.push_back((task::spawn(self.clone().serve(stream, has_asked.clone())), has_asked));
            // A request is read before the connections behind it in the backlog can push it out.
            task::yield_now().await;
        }
    }

    async fn serve(self, stream: TcpStream, has_asked: Arc<AtomicBool>) {
        let service = service_fn(|request| {
            has_asked.store(true, Relaxed);
            self.respond(request.map(drop))
        });
        let mut http = http1::Builder::new();
        http.keep_alive(false).half_close(true).title_case_headers(true).auto_date_header(false);
        let (reader, writer) = stream.into_split();
        let stream = TokioIo::new(tokio::io::join(Capped { reader, bytes_read: 0 }, writer));
        let mut connection = pin!(http.serve_connection(stream, service));
        // Only progress wakes the connection, so each waking ends a silence.
        let mut silence = pin!(sleep(HANDSHAKE_TIMEOUT));
        poll_fn(|context| {
            if silence.is_elapsed() || connection.as_mut().poll(context).is_ready() {
                return Poll::Ready(());
            }
            silence.as_mut().reset(Instant::now() + HANDSHAKE_TIMEOUT);
            silence.as_mut().poll(context)
        })
        .await;
    }

    async fn respond(&self, request: Request<()>) -> io::Result<hyper::Response<String>> {
        let Response(status, body) = if let Method::GET | Method::HEAD = *request.method() {
            let (slot, answer) = (self.slots.clone().acquire_owned().await, self.answer.clone());
            task::spawn_blocking(move || {
                let _slot = slot;
                answer(request.uri().path())
            })
            .await?
        } else {
            Response(StatusCode::NOT_IMPLEMENTED, String::new())
        };
        hyper::Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
            .body(body)
            .map_err(io::Error::other)
    }
}

/// Ends a head that is too long or cut short with a byte that cannot be parsed, which gets the
/// documented status 400. Under its own limit, hyper would answer 431.
struct Capped {
    reader: OwnedReadHalf,
    bytes_read: usize,
}

impl AsyncRead for Capped {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let mut bytes = [0; HTTP_REQUEST_BYTES_MAX];
        let room = buffer.remaining().min(HTTP_REQUEST_BYTES_MAX - self.bytes_read);
        let mut read = ReadBuf::new(&mut bytes[..room]);
        if room > 0 {
            ready!(Pin::new(&mut self.reader).poll_read(context, &mut read))?;
        }
        self.bytes_read += read.filled().len();
        let bytes = if read.filled().is_empty() { b"\0\r\n\r\n" } else { read.filled() };
        buffer.put_slice(&bytes[..bytes.len().min(buffer.remaining())]);
        Poll::Ready(Ok(()))
    }
}
