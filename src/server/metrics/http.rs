//! As much of an HTTP server as scrapes and probes need: one `GET` to a connection.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::doorbell::Doorbell;
use crate::model::limits::{HANDSHAKE_TIMEOUT, HTTP_REQUEST_BYTES_MAX, SCRAPERS_MAX};
use crate::server::threads::Threads;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const THREAD_RETRY: Duration = Duration::from_millis(2);

pub struct Response {
    status: &'static str,
    body: String,
}

impl Response {
    pub fn ok(body: impl Into<String>) -> Self {
        Self { status: "200 OK", body: body.into() }
    }

    pub fn not_found(body: String) -> Self {
        Self { status: "404 Not Found", body }
    }

    pub fn unavailable(body: &str) -> Self {
        Self { status: "503 Service Unavailable", body: body.into() }
    }
}

/// Each connection gets a thread, so that a slow one holds up no other.
pub fn spawn(
    listener: TcpListener,
    threads: &mut Threads,
    answer: impl Fn(&str) -> Response + Send + Sync + 'static,
) -> io::Result<()> {
    let (doorbell, mut poll) = (Doorbell::new()?, Poll::new()?);
    for descriptor in [doorbell.as_raw_fd(), listener.as_raw_fd()] {
        poll.registry().register(&mut SourceFd(&descriptor), Token(0), Interest::READABLE)?;
    }
    threads.spawn("metrics", Some(doorbell), move |stop| {
        let (answer, mut events) = (Arc::new(answer), Events::with_capacity(2));
        let mut open = VecDeque::<Weak<TcpStream>>::new();
        while !stop.is_due() {
            // Threads whose connections have made way may not have ended yet. Newcomers wait in the
            // listener's backlog until they have.
            if Arc::strong_count(&answer) > 2 * SCRAPERS_MAX {
                std::thread::sleep(THREAD_RETRY);
                continue;
            }
            match listener.accept() {
                Ok((stream, _)) => {
                    open.retain(|stream| stream.strong_count() > 0);
                    if open.len() >= SCRAPERS_MAX {
                        hang_up(open.pop_front());
                    }
                    let (stream, answer) = (Arc::new(stream), answer.clone());
                    open.push_back(Arc::downgrade(&stream));
                    // If this fails the connection ends, which is all that could be done.
                    let _ = std::thread::Builder::new().spawn(move || serve(&stream, &*answer));
                }
                Err(error) => {
                    let retry = (error.kind() != ErrorKind::WouldBlock).then_some(ACCEPT_RETRY);
                    let _interrupted = poll.poll(&mut events, retry);
                }
            }
        }
        hang_up(open);
        Ok(())
    })
}

fn hang_up(streams: impl IntoIterator<Item = Weak<TcpStream>>) {
    for stream in streams.into_iter().filter_map(|stream| stream.upgrade()) {
        let _ = stream.shutdown(Shutdown::Both);
    }
}

fn serve(mut stream: &TcpStream, answer: &impl Fn(&str) -> Response) -> io::Result<()> {
    stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    stream.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
    let (mut head, mut filled) = ([0; HTTP_REQUEST_BYTES_MAX], 0);
    let refusal = |status| Response { status, body: String::new() };
    let (Response { status, body }, wants_body) = loop {
        let count = stream.read(&mut head[filled..])?;
        filled += count;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match (request.parse(&head[..filled]), request.method, request.path) {
            (Ok(httparse::Status::Partial), ..) if count > 0 => {}
            (Ok(httparse::Status::Complete(_)), Some(method @ ("GET" | "HEAD")), Some(target)) => {
                let path = target.split_once('?').map_or(target, |(path, _)| path);
                break (answer(path), method == "GET");
            }
            (Ok(httparse::Status::Complete(_)), ..) => {
                break (refusal("501 Not Implemented"), true);
            }
            _ => break (refusal("400 Bad Request"), true),
        }
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all([head.as_str(), if wants_body { &body } else { "" }].concat().as_bytes())
}
